// The devices that a test program runs the shared suites on. Each program defines its own list.
#pragma once

#include <gtest/gtest.h>

#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "flatshard/backend.h"

namespace flatshard::test {

struct DeviceSetup {
  bool reproducible = false;  // Gradients must be summed in rank order.
  std::optional<Mesh> mesh = {};
};

struct TestDevice {
  std::string name;
  // Every rank calls it together, each on a thread of its own.
  std::function<std::unique_ptr<Backend>(ProcessGroup& group, const DeviceSetup& setup)> make;
  std::string why_skipped = {};  // Empty if it can run here.
  bool shared_memory = true;     // Whether its ranks are told that they may share memory.
  int max_ranks = 8;             // In one process. Tests leave out larger groups.
};

// For the kernels' suite, and for the suites that run several ranks.
std::vector<TestDevice> kernel_devices();
std::vector<TestDevice> runtime_devices();

class DeviceTest : public testing::TestWithParam<TestDevice> {
 protected:
  void SetUp() override {
    if (!GetParam().why_skipped.empty()) GTEST_SKIP() << GetParam().why_skipped;
  }
};

// NOLINTNEXTLINE(readability-identifier-naming): GoogleTest looks for this name.
inline void PrintTo(const TestDevice& device, std::ostream* out) { *out << device.name; }

}  // namespace flatshard::test

#define RUN_ON_DEVICES(suite, devices)                              \
  INSTANTIATE_TEST_SUITE_P(On, suite, testing::ValuesIn(devices()), \
                           testing::PrintToStringParamName())

// Tests that run on several ranks of a device.
#pragma once

#include "flatshard/runtime.h"
#include "support/devices.h"

namespace flatshard::test {

// What a rank's back end was asked to do, and a wait for it to ignore.
struct Spy {
  std::string ignored_event;
  std::vector<std::string> calls;  // Such as "gather a" and "reduce b".
};

struct Ranks {
  // NOLINTNEXTLINE(google-explicit-constructor): a number of ranks is the usual case.
  Ranks(int count) : hosts(count) {}
  Ranks(std::vector<int> host_of_each, int replica_count)
      : hosts(std::move(host_of_each)), replicas(replica_count) {}

  std::vector<int> hosts;
  int replicas = 1;
};

class RuntimeTest : public DeviceTest {
 protected:
  // Runs `body` on each rank. Does nothing if the device cannot have so many in one process.
  void on_ranks(const Ranks& ranks, const std::function<void(Backend&, Spy&)>& body,
                bool reproducible = false) const;
};

// For tests that mean nothing on one rank.
class ShardedTest : public RuntimeTest {
 protected:
  void SetUp() override {
    RuntimeTest::SetUp();
    if (GetParam().max_ranks < 8) GTEST_SKIP() << "this device cannot run ranks as threads";
  }
};

}  // namespace flatshard::test

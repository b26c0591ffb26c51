#include "support/devices.h"

#include "flatshard/cpu.h"

namespace flatshard::test {
namespace {

TestDevice cpu_device(std::string name, const CpuOptions& options) {
  return {std::move(name), [options](ProcessGroup& group, const DeviceSetup& setup) {
            CpuOptions own = options;
            own.mesh = setup.mesh;
            return make_cpu_backend(group, own);
          }};
}

}  // namespace

std::vector<TestDevice> kernel_devices() {
  std::vector<TestDevice> devices;
  for (const auto set :
       {InstructionSet::kPortable, InstructionSet::kAvx2, InstructionSet::kAvx512}) {
    devices.push_back(cpu_device(std::string(name_of(set)), {.instruction_set = set}));
    if (!is_supported(set)) devices.back().why_skipped = "this CPU lacks the instructions";
  }
  devices.push_back(cpu_device("three_threads", {.threads = 3}));
#ifdef __SANITIZE_THREAD__
  devices.back().why_skipped = "ThreadSanitizer cannot see OpenMP's barriers";
#endif
  return devices;
}

std::vector<TestDevice> runtime_devices() {
  std::vector devices{cpu_device("shared_memory", {}), cpu_device("messages", {})};
  devices.back().shared_memory = false;
  return devices;
}

}  // namespace flatshard::test

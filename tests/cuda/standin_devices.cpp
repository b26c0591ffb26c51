// The shared suites' devices, for the programs that link the stand-ins.
#include "cuda/standin_backend.h"
#include "support/devices.h"

namespace flatshard::test {

std::vector<TestDevice> kernel_devices() {
  return {{"standin", [](ProcessGroup& group, const DeviceSetup& setup) {
             // Nodes that are only pretended share the same GPUs.
             return standin_backend(
                 group,
                 {.device = group.rank(), .reproducible = setup.reproducible, .mesh = setup.mesh});
           }}};
}

std::vector<TestDevice> runtime_devices() { return kernel_devices(); }

}  // namespace flatshard::test

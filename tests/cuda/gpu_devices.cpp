// The shared suites' devices, for the program that loads the real library.
#include "flatshard/cuda.h"
#include "support/devices.h"

namespace flatshard::test {

// Threads that share a process can deadlock in the real NCCL, so several ranks need mpirun.
std::vector<TestDevice> kernel_devices() {
  return {{.name = "gpu",
           .make =
               [](ProcessGroup& group, const DeviceSetup& setup) {
                 return make_cuda_backend(group,
                                          {.reproducible = setup.reproducible, .mesh = setup.mesh});
               },
           .why_skipped = gpu_is_visible() ? "" : "this host has no NVIDIA GPU",
           .max_ranks = 1}};
}

std::vector<TestDevice> runtime_devices() { return kernel_devices(); }

}  // namespace flatshard::test

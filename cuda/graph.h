#pragma once

#include <functional>
#include <memory>

#include "cuda/stream.h"
#include "cuda/watchdog.h"

namespace flatshard::cuda {

// Backend::capture.
std::unique_ptr<Graph> capture_graph(Gpu& gpu, CudaStream& origin,
                                     const std::function<void()>& work);

}  // namespace flatshard::cuda

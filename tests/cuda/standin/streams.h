// Streams are threads, so that a missing wait is a real race. The default stream is the caller.
#pragma once

#include <cuda_runtime.h>

#include <functional>

namespace flatshard::standin {

int current_device();

// Queues work, or adds it to the stream's capture. The stream's device must be current.
cudaError_t submit(cudaStream_t stream, std::function<void()> work);

// Spoils this thread's capture, if it has one, and returns the error for that.
cudaError_t forbid_in_capture();

bool is_capturing(cudaStream_t stream);

// Whether the event was last recorded in the capture that `stream` is in, or both are in none.
bool same_capture(cudaEvent_t event, cudaStream_t stream);

}  // namespace flatshard::standin

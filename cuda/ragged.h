// Attention on packed documents, by way of cuDNN's ragged batches.
#pragma once

#include <string>

#include "cuda/fused_attention.h"

namespace flatshard::cuda {

// Why cuDNN is not to be given this on a GPU of that major architecture, or empty.
std::string ragged_refusal(int major, const op::Attention& op, bool deterministic);

// `graph` was made from an operation of the same shape. Forward has no gradients.
void run_ragged(cudnnHandle_t handle, const FusedAttention& graph, const Queue& queue,
                const op::AttentionBackward& op);

}  // namespace flatshard::cuda

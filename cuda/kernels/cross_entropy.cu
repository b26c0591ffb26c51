#include <cfloat>

#include "cuda/kernels/operations.h"
#include "cuda/kernels/packs.cuh"
#include "cuda/kernels/threads.cuh"

namespace flatshard::cuda {
namespace {

// Large blocks keep few rows in flight, so that the second pass finds its row in the cache.
constexpr int kMostThreads = 1024;

// The sum of exp(logit - top) over some logits, of which `top` is the largest.
struct Softmax {
  float top = -FLT_MAX;
  float total = 0;
};

__device__ Softmax merge_lanes(Softmax part) {
  const float top = warp_max(part.top);
  return {top, warp_sum(part.total * expf(part.top - top))};
}

__device__ Softmax merge_threads(Softmax part) {
  __shared__ float2 of_warps[kMostThreads / kWarp];  // NOLINT(modernize-avoid-c-arrays)
  part = merge_lanes(part);
  if (lane() == 0) of_warps[warp()] = {part.top, part.total};
  __syncthreads();
  const bool exists = lane() < static_cast<int>(blockDim.x) / kWarp;
  return merge_lanes(exists ? Softmax{of_warps[lane()].x, of_warps[lane()].y} : Softmax{});
}

// A block takes a row: one pass for the softmax's terms, and one to write the gradient.
template <class T, int N>
__global__ void __launch_bounds__(kMostThreads) cross_entropy(op::CrossEntropy op) {
  const int64_t vocab = op.logits.cols;
  const int64_t first = int64_t{threadIdx.x} * N;
  const int64_t step = int64_t{blockDim.x} * N;
  const int64_t target = row<int32_t>(op.targets)[blockIdx.x];
  T* logits = row<T>(op.logits, blockIdx.x);
  float& loss = row<float>(op.losses)[blockIdx.x];
  if (target < 0) {
    if (threadIdx.x == 0) loss = 0;
    for (int64_t i = first; op.backward && i < vocab; i += step) store(logits + i, Pack<N>{});
    return;
  }

  const float chosen = load<1>(logits + target)[0];  // Before the barrier, while it is there.
  Softmax own;
#pragma unroll 4
  for (int64_t i = first; i < vocab; i += step) {
    const Pack<N> x = load<N>(logits + i);
    float top = own.top;
    for (const float value : x.values) top = fmaxf(top, value);
    float sum = 0;
    for (const float value : x.values) sum += exp_for<T>(value - top);
    own = {top, own.total * exp_for<T>(own.top - top) + sum};
  }
  const Softmax all = merge_threads(own);
  if (threadIdx.x == 0) loss = logf(all.total) + (all.top - chosen);
  if (!op.backward) return;

  const float divisor =
      op.divisor.data != nullptr ? static_cast<float>(*row<double>(op.divisor)) : 1;
  const float scale = op.scale / divisor / all.total;
  for (int64_t i = first; i < vocab; i += step) {
    const Pack<N> x = load<N>(logits + i);
    const int64_t hit = target - i;
    store(logits + i, make_pack<N>([&](int j) {
            return (exp_for<T>(x[j] - all.top) - (j == hit ? all.total : 0)) * scale;
          }));
  }
}

}  // namespace

void run(const Queue& queue, const op::CrossEntropy& op) {
  with_packs(op.logits.dtype, op.logits.cols, {op.logits}, [&]<class T, int N>() {
    const unsigned warps = blocks_for(op.logits.cols / N, int64_t{4} * kWarp, kMostThreads / kWarp);
    launch(cross_entropy<T, N>, {blocks_for(op.logits.rows, 1), warps * kWarp}, queue.stream, op);
  });
}

}  // namespace flatshard::cuda

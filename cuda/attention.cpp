#include "cuda/attention.h"

#include "core/fail.h"
#include "core/log.h"
#include "cuda/kernels/operations.h"
#include "cuda/ragged.h"

namespace flatshard::cuda {
namespace {

// Up to this version, backward copies lengths from the host's stack unless they fill its tiles.
constexpr size_t kLastCudnnThatPads = 91500;
constexpr int64_t kCudnnTile = 128;

bool aligned_for_cudnn(const op::AttentionBackward& op) {
  for (const Tensor& tensor : operands(op)) {
    if (reinterpret_cast<uintptr_t>(tensor.data) % 16 != 0) return false;
    if (tensor.dtype == DType::kBF16 && tensor.stride % 8 != 0) return false;
  }
  return true;
}

// cuDNN goes on to list each engine that it has tried, as CUDNN_LOGLEVEL_DBG=2 also does.
std::string first_line(const std::string& text) { return text.substr(0, text.find('\n')); }

}  // namespace

Attentions::Attentions(const Gpu& gpu, bool deterministic)
    : gpu_(gpu), deterministic_(deterministic) {
  cudnnHandle_t handle = nullptr;
  check(cudnnCreate(&handle), "cudnnCreate");
  handle_.reset(handle);
}

void Attentions::run(const Queue& queue, const op::Attention& op) {
  if (!run_fused(queue, {{}, {}, {}, {}, op})) run_plain(queue, op, Documents::kAll);
}

void Attentions::run(const Queue& queue, const op::AttentionBackward& op) {
  if (!run_fused(queue, op)) run_plain(queue, op, Documents::kAll);
}

bool Attentions::run_fused(const Queue& queue, const op::AttentionBackward& op) {
  const op::Attention& f = op.forward;
  if (f.q.dtype != DType::kBF16) return decline("cuDNN's needs --dtype bf16");
  if (f.head_dim % 8 != 0) return decline("cuDNN's needs a head size that is a multiple of 8");
  const bool packed = static_cast<bool>(f.positions);
  if (packed) {
    if (f.seq_len < kLongDocument) return false;  // cuDNN would get no document.
    const std::string refusal = ragged_refusal(gpu_.index, f, deterministic_);
    if (!refusal.empty()) return decline(refusal);
  } else if (!aligned_for_cudnn(op)) {
    return decline("cuDNN's needs rows that are aligned to 16 bytes");
  }

  Key key{f.q.rows, f.seq_len, f.head_dim, f.window, packed ? 1 : 0};
  for (size_t next = 5; const Tensor& tensor : operands(op)) {
    key.at(next++) = tensor.cols;
    key.at(next++) = tensor.stride;
  }
  if (gpu_.capture != nullptr && !graphs_.contains(key)) {
    fail(
        "attention cannot be planned during a capture; run the same work once before capturing it");
  }
  const FusedAttention& graph =
      graphs_.try_emplace(key, handle_.get(), op, deterministic_).first->second;
  if (!graph.refusal().empty()) return decline(first_line(graph.refusal()));
  if (packed) {
    run_ragged(handle_.get(), graph, queue, op);
    return true;
  }
  if (gpu_.capture != nullptr && op.d_out && f.seq_len % kCudnnTile != 0 &&
      cudnnGetVersion() <= kLastCudnnThatPads) {
    fail("with cuDNN 9.15.0 or older, --cuda-graph needs a --seq-len that is a multiple of {}",
         kCudnnTile);
  }
  graph.run(handle_.get(), queue.stream, queue.workspace.reserve(graph.workspace_bytes()), op);
  return true;
}

bool Attentions::decline(const std::string& reason) {
  if (announced_.insert(reason).second && gpu_.announces) {
    logger().warn("attention runs in a plain kernel, many times slower than a fused one: {}",
                  reason);
  }
  return false;
}

}  // namespace flatshard::cuda

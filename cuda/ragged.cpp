// Note [Packed documents]
//
// cuDNN reads the lengths of a ragged batch from device memory, but its graph fixes their number,
// and a micro-batch may hold as many documents as tokens. So it gets only the long ones, of which
// there are at most T / kLongDocument, and slots of length 0 for the rest of that number. The
// plain kernel then fills in the short ones, at under kLongDocument keys a query. Which is which
// is settled on the device, so the host queues the same work for any data.
//
// cuDNN gets dense copies of strided operands. Its backward sizes buffers by the gradients'
// strides, which for a packed QKV are several times too large, and this way each gradient shares
// the offsets of its operand, as in NVIDIA's own use of it. The statistics must lie by token.
#include "cuda/ragged.h"

#include "core/arithmetic.h"
#include "cuda/kernels/operations.h"

namespace flatshard::cuda {
namespace {

constexpr size_t kFirstCudnnForRagged = 90600;

// Cuts a workspace into aligned parts. With none, it only adds up their sizes.
class Parts {
 public:
  explicit Parts(void* workspace) : first_(static_cast<std::byte*>(workspace)) {}

  template <class T>
  T* take(int64_t count) {
    std::byte* part = first_ != nullptr ? first_ + bytes_ : nullptr;
    bytes_ += round_up(count * static_cast<int64_t>(sizeof(T)), 256);
    return reinterpret_cast<T*>(part);
  }
  int64_t bytes() const { return bytes_; }

 private:
  std::byte* first_;
  int64_t bytes_ = 0;
};

// What cuDNN is given.
struct Staged {
  Staged(Parts& parts, const op::AttentionBackward& original, int64_t cudnn_bytes)
      : op(original), workspace(parts.take<std::byte>(cudnn_bytes)) {
    op::Attention& f = op.forward;
    table.slots = f.q.rows / kLongDocument;
    table.lengths = parts.take<int32_t>(table.slots);
    for (int64_t** offsets : {&table.q_offsets, &table.kv_offsets, &table.lse_offsets}) {
      *offsets = parts.take<int64_t>(table.slots + 1);
    }
    f.lse.data = parts.take<float>(f.lse.size());
    for (Tensor* one : {&f.q, &f.k, &f.v, &f.out, &op.d_out, &op.d_q, &op.d_k, &op.d_v}) {
      if (!*one || (one->contiguous() && reinterpret_cast<uintptr_t>(one->data) % 16 == 0))
        continue;
      *one = Tensor::matrix(parts.take<BFloat16>(one->size()), one->dtype, one->rows, one->cols);
    }
  }

  op::AttentionBackward op;
  void* workspace;
  DocumentTable table;
};

}  // namespace

// In these cases cuDNN has no ragged batches, or reserves workspace for a sequence in every slot.
std::string ragged_refusal(int major, const op::Attention& op, bool deterministic) {
  if (major != 9 && major != 10) return "with --doc-mask, cuDNN's needs an sm_90 or sm_100 GPU";
  if (cudnnGetVersion() < kFirstCudnnForRagged) return "--doc-mask needs cuDNN 9.6 or later";
  if (op.head_dim % 16 != 0) {
    return "with --doc-mask, cuDNN's needs a head size that is a multiple of 16";
  }
  if (deterministic) return "cuDNN's cannot take --doc-mask together with --reproducible";
  return "";
}

void run_ragged(cudnnHandle_t handle, const FusedAttention& graph, const Queue& queue,
                const op::AttentionBackward& op) {
  Parts measured(nullptr);
  static_cast<void>(Staged(measured, op, graph.workspace_bytes()));
  Parts parts(queue.workspace.reserve(measured.bytes()));
  const Staged staged(parts, op, graph.workspace_bytes());
  const op::Attention& f = op.forward;
  const op::Attention& dense = staged.op.forward;
  const auto copy = [&](Tensor to, Tensor from) {
    if (to.data != from.data) run(queue, op::Convert{to, from});
  };

  list_long_documents(queue.stream, f, staged.table);
  copy(dense.q, f.q);
  copy(dense.k, f.k);
  copy(dense.v, f.v);
  if (op.d_out) {
    copy(dense.out, f.out);
    copy(staged.op.d_out, op.d_out);
    transpose_lse(queue.stream, f, dense.lse.row<float>(), false);
  }
  graph.run(handle, queue.stream, staged.workspace, staged.op, staged.table);
  // The short documents' rows are copied too, unset as they are, and then overwritten.
  if (op.d_out) {
    copy(op.d_q, staged.op.d_q);
    copy(op.d_k, staged.op.d_k);
    copy(op.d_v, staged.op.d_v);
    run_plain(queue, op, Documents::kShort);
  } else {
    copy(f.out, dense.out);
    transpose_lse(queue.stream, f, dense.lse.row<float>(), true);
    run_plain(queue, f, Documents::kShort);
  }
}

}  // namespace flatshard::cuda

// The one list of kernels. Each back end implements `run` for every operation, and the blocks and
// the optimizer are written once against it.
//
// An operation is a struct of views, outputs first, copied when it is launched. Shapes: T tokens,
// C width, V vocabulary, H heads, D head size. Tensors whose dtype is not given share the compute
// dtype, fp32 or bf16; arithmetic is fp32. Rows may be strided. Outputs overlap no input unless
// stated. Results depend on the inputs alone, never on timing. An operation owns nothing: its
// memory must stay alive until its stream has run it.
#pragma once

#include <cstdint>
#include <variant>

#include "flatshard/exact_sum.h"
#include "flatshard/tensor.h"

namespace flatshard {

class Stream;

namespace op {

// out (M, N) = scale a (M, K) b (K, N) + addend_scale addend + bias. With bf16 inputs, `out` may
// be fp32.
struct Matmul {
  Tensor out;
  Tensor a;  // Stored as (K, M) if transposed.
  Tensor b;  // Stored as (N, K) if transposed.
  bool transpose_a = false;
  bool transpose_b = false;
  Tensor addend = {};  // Optional, like `out`, and may be `out`.
  Tensor bias = {};    // Optional, (N), like `out`.
  float scale = 1;     // 1 if there is a bias.
  float addend_scale = 1;
};

// out (N, fp32) becomes, or grows by, the sum of the rows of x (T, N).
struct ColumnSum {
  Tensor out;
  Tensor x;
  bool accumulate = false;
};

// out = x, or out + x, between any two of fp32 and bf16.
struct Convert {
  Tensor out;
  Tensor x;
  bool accumulate = false;
};

// out (N, fp32 or bf16) = ((out + first) + second) + ... for the rows of terms (R, N, bf16), from 0
// instead of `out` unless `accumulate`. It is for a few long rows, and rounds only its result.
struct AddTerms {
  Tensor out;
  Tensor terms;
  bool accumulate = false;
};

// out (T, C) = table (V, C) at tokens (T, int32), which the caller has checked against V.
struct Embedding {
  Tensor out;
  Tensor table;
  Tensor tokens;
};

// d_table (V, C, fp32) grows by each row of d_out (T, C) at its token, except `padding_token`.
struct EmbeddingBackward {
  Tensor d_table;
  Tensor d_out;
  Tensor tokens;
  int32_t padding_token = -1;
};

// Normalises each run of W columns of x (T, G W), and scales it by weight (W).
// With a residual, `sum` = x + residual is rounded to its dtype, stored and normalised instead.
struct RmsNorm {
  Tensor out;
  Tensor rstd;  // (T, G), fp32.
  Tensor x;
  Tensor weight;
  float eps = 0;
  Tensor sum = {};  // May be `x`.
  Tensor residual = {};
};

// `x` is what was normalised. d_x, which may be d_out or d_residual, includes d_residual if given.
struct RmsNormBackward {
  Tensor d_x;
  Tensor d_weight;  // (W), fp32: overwritten, or added to with `accumulate`.
  Tensor d_out;
  Tensor x;
  Tensor rstd;
  Tensor weight;
  bool accumulate = false;
  Tensor d_residual = {};
};

// Rotates element i with i + D/2 in each head of x (T, H D), in place. Row t takes row t mod S of
// table (S, D, fp32), which holds D/2 cosines and then D/2 sines. The inverse is the backward.
struct Rope {
  Tensor x;
  Tensor table;
  bool inverse = false;
  Tensor positions = {};  // Optional, (T, int32): the row of `table` to take instead, below S.
};

// Causal attention within each sequence of `seq_len` rows, scaled by 1/sqrt(D).
// Query q sees key k where q - window < k <= q. Head h reads key head h / (H / KV).
struct Attention {
  Tensor out;  // (T, H D)
  Tensor lse;  // (sequences H, seq_len), fp32, contiguous: each query's log-sum-exp.
  Tensor q;    // (T, H D)
  Tensor k;    // (T, KV D)
  Tensor v;    // (T, KV D)
  int64_t seq_len = 0;
  int64_t head_dim = 0;
  int64_t window = 0;  // 0 for none.
  // Optional, (T, int32): each row's place in its document, before which it then sees nothing.
  // The caller sees to it that each is 0 or one above the last, and 0 where a sequence starts.
  Tensor positions = {};
};

struct AttentionBackward {
  Tensor d_q;
  Tensor d_k;
  Tensor d_v;
  Tensor d_out;
  Attention forward;  // As it ran. All of it is read.
};

// out (T, F) = silu(gate) up, where gate_up (T, 2 F) holds the two side by side.
struct SwiGlu {
  Tensor out;
  Tensor gate_up;
};

struct SwiGluBackward {
  Tensor d_gate_up;  // May be `gate_up`.
  Tensor d_out;
  Tensor gate_up;
};

// losses (T, fp32) of logits (T, V) at targets (T, int32). A negative target has no loss and no
// gradient. With `backward`, logits are replaced by `scale` times the gradient of their loss.
struct CrossEntropy {
  Tensor losses;
  Tensor logits;
  Tensor targets;
  bool backward = false;
  float scale = 1;
  Tensor divisor = {};  // Optional, (1, fp64): divides `scale`.
};

// total (an ExactSum as fp64 values) grows by the sum of the vector x, or of its squares.
// Each block of kBlock elements is summed in fp32, in one fixed order and as if padded with zeros,
// and the blocks exactly. So the result is the same however x is cut between blocks.
struct Sum {
  static constexpr int64_t kBlock = 128;

  Tensor total;
  Tensor x;
  bool squares = false;
  // Optional, (1, fp64). For each block whose sum is not finite, it rises to at least `position`
  // plus the index in x of the block's last element that is NaN, infinite or 2^60 or more in size.
  Tensor last_bad = {};
  int64_t position = 0;
};

// out (1, fp64) = value. Unlike a copy, it needs no host memory to outlive the call.
struct Assign {
  Tensor out;
  double value = 0;
};

// total (1, fp64) grows by `sign` times the device's clock, in milliseconds from a fixed moment.
struct Clock {
  Tensor total;
  double sign = 1;
};

// What AdamW derives once a step. It lives in device memory, so that the host waits for nothing.
struct AdamWState {
  double step = 0;        // Updates made so far.
  double lr = 0;          // Set by the host.
  double grad_norm = 0;   // Before clipping.
  double skip = 0;        // 1 if the norm is not finite: no weight or moment changes.
  double grad_scale = 0;  // The clip factor.
  double step_size = 0;   // lr / (1 - beta1^step)
  double v_scale = 0;     // 1 / sqrt(1 - beta2^step)
  double last_bad = 0;    // For op::Sum. The kernels of AdamW leave it alone.
};

// Advances state (an AdamWState as fp64 values) from the gradients' sum of squares (an
// ExactSum).
struct AdamWPrepare {
  Tensor state;
  Tensor sum_of_squares;
  double beta1 = 0;
  double beta2 = 0;
  double clip = 0;  // 0 for none.
};

// One pass over fp32 vectors: clips, decays and updates as torch's AdamW, and casts.
struct AdamW {
  Tensor master;
  Tensor m;
  Tensor v;
  Tensor cast;  // Optional, bf16: receives the new `master`.
  Tensor gradient;
  Tensor state;
  double beta1 = 0;
  double beta2 = 0;
  double eps = 0;
  double weight_decay = 0;
};

// Muon's first half, on vectors. The momentum (fp32) moves 1 - beta of the way to the clipped
// gradient (fp32). `direction` (bf16) is the result, or with `nesterov` that moved as far again.
// A skipped step leaves the momentum alone, and has a direction of 0.
struct MuonMomentum {
  Tensor direction;
  Tensor momentum;
  Tensor gradient;
  Tensor state;  // An AdamWState.
  double beta = 0;
  bool nesterov = false;
};

// out = x / max(norm, eps) for bf16 vectors. The norm is the root of an ExactSum, and the divisor
// is rounded to bf16, as torch's is.
struct Normalize {
  Tensor out;  // May be `x`.
  Tensor x;
  Tensor sum_of_squares;
  float eps = 0;
};

// Muon's second half: master (fp32) = (1 - lr weight_decay) master - lr scale direction (bf16).
struct MuonUpdate {
  Tensor master;
  Tensor cast;  // Optional, bf16: receives the new `master`.
  Tensor direction;
  Tensor state;  // An AdamWState, for the rate and the skip.
  double scale = 1;
  double weight_decay = 0;
};

}  // namespace op

using Operation = std::variant<op::Matmul, op::ColumnSum, op::Convert, op::AddTerms, op::Embedding,
                               op::EmbeddingBackward, op::RmsNorm, op::RmsNormBackward, op::Rope,
                               op::Attention, op::AttentionBackward, op::SwiGlu, op::SwiGluBackward,
                               op::CrossEntropy, op::Sum, op::Assign, op::Clock, op::AdamWPrepare,
                               op::AdamW, op::MuonMomentum, op::Normalize, op::MuonUpdate>;

// Owned by its back end, and called by one thread at a time.
class Kernels {
 public:
  virtual ~Kernels() = default;

  // Throws at once if shapes or dtypes do not agree, and otherwise queues the operation.
  void launch(Stream& stream, const Operation& operation);

 private:
  virtual void run(Stream& stream, const Operation& operation) = 0;
};

}  // namespace flatshard

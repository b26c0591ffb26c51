// A case for every operation, in each of the forms that the blocks and the optimizer launch.
#include <cxxabi.h>

#include <algorithm>
#include <cstdlib>
#include <typeinfo>
#include <utility>

#include "doctor/bench.h"

namespace flatshard::doctor {
namespace {

constexpr DType kF32 = DType::kF32;
constexpr DType kBF16 = DType::kBF16;
constexpr DType kF64 = DType::kF64;
constexpr int64_t kHeads = 4;
constexpr int64_t kKvHeads = 2;

// A new operation stops the build here until it has a case below.
template <class Op>
void exercise(Bench&) = delete;

Tensor activation(Bench& b, const char* name) {
  return b.random(name, b.extent.tokens(), b.extent.width);
}

// Few different ones, so that most repeat, and from both ends of the vocabulary.
Tensor tokens(Bench& b, const char* name, bool with_negative = false) {
  Values ids(b.extent.tokens());
  for (int64_t i = 0; i < std::ssize(ids); ++i) {
    const int64_t id = i * 5 % 7 * (b.extent.vocab - 1) / 6;
    ids[i] = static_cast<double>(id);
  }
  if (with_negative) ids[1] = -1;
  return b.given(name, DType::kI32, ids);
}

// Of documents with these lengths in turn, cut at each sequence's end. None unless it is packed.
Tensor positions(Bench& b, const std::vector<int64_t>& lengths) {
  if (!b.extent.packed) return {};
  Values values(b.extent.tokens());
  for (int64_t t = 0, start = 0, document = 0; t < std::ssize(values); ++t) {
    if (t > 0 && (t % b.extent.seq_len == 0 || t - start == lengths[document])) {
      start = t;
      document = (document + 1) % std::ssize(lengths);
    }
    values[t] = static_cast<double>(t - start);
  }
  return b.given("positions", DType::kI32, values);
}

// Its digits depend on the order of the sum within a block, so only its total is compared.
Tensor exact_sum(Bench& b, const char* name, float start) {
  ExactSum sum;
  sum.add(start);
  return b.given(name, kF64, {sum.values.begin(), sum.values.end()}, [](const Values& digits) {
    ExactSum result;
    std::ranges::copy(digits, result.values.begin());
    return Values{result.total()};
  });
}

Tensor adamw_state(Bench& b, const op::AdamWState& state) {
  const auto fields = std::bit_cast<std::array<double, sizeof state / sizeof(double)>>(state);
  return b.given("state", kF64, {fields.begin(), fields.end()});
}

template <>
void exercise<op::Matmul>(Bench& b) {
  const int64_t t = b.extent.tokens();
  const int64_t c = b.extent.width;
  const int64_t n = 3 * b.extent.head_dim + b.extent.gap;
  const Tensor x = activation(b, "x");
  const Tensor w = b.dense("w", n, c, b.dtype);
  const Tensor d_y = b.random("d_y", t, n);
  const Tensor bias = b.random("bias", 1, n, b.dtype, -20, 20);
  const Tensor addend = b.random("addend", t, n, b.dtype, -20, 20);
  b.launch(op::Matmul{b.random("x w'", t, n), x, w, false, true});
  b.launch(op::Matmul{b.random("x w' + bias", t, n), x, w, false, true, {}, bias});
  b.launch(op::Matmul{b.random("x w' + addend + bias", t, n), x, w, false, true, addend, bias});
  b.launch(op::Matmul{activation(b, "d_y w"), d_y, w});
  b.launch(op::Matmul{b.dense("d_y' x", n, c, kF32), d_y, x, true});
  const Tensor d_w = b.dense("d_w + d_y' x", n, c, kF32);
  b.launch(op::Matmul{d_w, d_y, x, true, false, d_w});
  b.launch(op::Matmul{b.random("2 x w' - 3 addend", t, n), x, w, false, true, addend, {}, 2, -3});
}

template <>
void exercise<op::ColumnSum>(Bench& b) {
  const Tensor x = activation(b, "x");
  b.launch(op::ColumnSum{b.random("out", 1, x.cols, kF32), x});
  b.launch(op::ColumnSum{b.random("accumulated out", 1, x.cols, kF32), x, true});
}

template <>
void exercise<op::Convert>(Bench& b) {
  const Tensor x = activation(b, "x");
  const Tensor wide = b.random("fp32 x", x.rows, x.cols, kF32);
  b.launch(op::Convert{activation(b, "out"), wide});
  b.launch(op::Convert{activation(b, "accumulated out"), x, true});
  b.launch(op::Convert{b.random("fp32 out", x.rows, x.cols, kF32), x, true});
}

template <>
void exercise<op::AddTerms>(Bench& b) {
  const Tensor terms = b.random("terms", 3, b.extent.width, DType::kBF16);
  b.launch(op::AddTerms{b.random("out", 1, terms.cols), terms});
  b.launch(op::AddTerms{b.random("fp32 out", 1, terms.cols, kF32), terms, true});
}

template <>
void exercise<op::Embedding>(Bench& b) {
  const Tensor table = b.random("table", std::min<int64_t>(b.extent.vocab, 300), b.extent.width);
  Values ids(b.extent.tokens());
  for (int64_t i = 0; i < std::ssize(ids); ++i) ids[i] = static_cast<double>(i * 11 % table.rows);
  b.launch(op::Embedding{activation(b, "out"), table, b.given("tokens", DType::kI32, ids)});
}

template <>
void exercise<op::EmbeddingBackward>(Bench& b) {
  const int64_t width = std::min(b.extent.width, (1 << 20) / b.extent.vocab / 8 * 8);
  const Tensor d_table = b.random("d_table", b.extent.vocab, width, kF32);
  const Tensor d_out = b.random("d_out", b.extent.tokens(), width);
  b.launch(op::EmbeddingBackward{d_table, d_out, tokens(b, "tokens"), 0});
}

template <>
void exercise<op::RmsNorm>(Bench& b) {
  const Tensor x = activation(b, "x");
  const Tensor weight = b.random("weight", 1, x.cols);
  const Tensor rstd = b.random("rstd", x.rows, 1, kF32);
  b.launch(op::RmsNorm{activation(b, "out"), rstd, x, weight, 0.1F});

  const Tensor sum = activation(b, "sum");
  const Tensor sum_rstd = b.random("the sum's rstd", x.rows, 1, kF32);
  b.launch(op::RmsNorm{activation(b, "the sum's out"), sum_rstd, sum, weight, 0.1F, sum, x});

  const Tensor heads = b.random("heads", x.rows, kHeads * b.extent.head_dim);
  b.launch(op::RmsNorm{b.random("the heads' out", x.rows, heads.cols),
                       b.random("the heads' rstd", x.rows, kHeads, kF32), heads,
                       b.random("the heads' weight", 1, b.extent.head_dim), 0.1F});
}

template <>
void exercise<op::RmsNormBackward>(Bench& b) {
  for (const int64_t groups : {int64_t{1}, kHeads}) {
    const int64_t t = b.extent.tokens();
    const int64_t w = groups == 1 ? b.extent.width : b.extent.head_dim;
    const Tensor d_x = b.random("d_x", t, groups * w);
    b.launch(op::RmsNormBackward{.d_x = d_x,
                                 .d_weight = b.random("d_weight", 1, w, kF32),
                                 .d_out = groups == 1 ? activation(b, "d_out") : d_x,
                                 .x = b.random("x", t, groups * w),
                                 .rstd = b.random("rstd", t, groups, kF32, 0.5, 1.5),
                                 .weight = b.random("weight", 1, w),
                                 .accumulate = groups > 1,
                                 .d_residual = groups == 1 ? d_x : Tensor{}});
  }
}

template <>
void exercise<op::Rope>(Bench& b) {
  const Tensor table = b.dense("table", b.extent.seq_len, b.extent.head_dim, kF32);
  const int64_t cols = kHeads * b.extent.head_dim;
  const Tensor places = positions(b, {1, 66, 5});
  b.launch(op::Rope{b.random("x", b.extent.tokens(), cols), table, false, places});
  b.launch(op::Rope{b.random("the inverse's x", b.extent.tokens(), cols), table, true, places});
}

// Side by side in one tensor, with no gaps, as a layer has them and as fused kernels want them.
std::array<Tensor, 3> packed_qkv(Bench& b, const char* name) {
  const int64_t q = kHeads * b.extent.head_dim;
  const int64_t kv = kKvHeads * b.extent.head_dim;
  const Tensor all = b.dense(name, b.extent.tokens(), q + 2 * kv, b.dtype);
  return {all.slice_cols(0, q), all.slice_cols(q, kv), all.slice_cols(q + kv, kv)};
}

// The ragged extent's heads are too small for a fused kernel, and a run would be warned of a
// slowness that is not its own.
std::vector<op::Attention> launch_attentions(Bench& b) {
  std::vector<op::Attention> launched;
  if (b.extent.head_dim % 8 != 0) return launched;
  b.allow_inner_rounding();
  const auto [q, k, v] = packed_qkv(b, "q, k, v");
  // A back end may treat long and short documents apart: here are both, and then only short ones.
  const Tensor mixed = positions(b, {1, 66, 5, 64, 130});
  std::vector<std::pair<int64_t, Tensor>> masks{{0, mixed}, {b.extent.seq_len / 3, mixed}};
  if (b.extent.packed) masks.emplace_back(0, positions(b, {3}));
  for (const auto& [window, places] : masks) {
    const Tensor out = b.dense(window == 0 ? "out" : "the window's out", q.rows, q.cols, b.dtype);
    const Tensor lse = b.dense("lse", b.extent.sequences * kHeads, b.extent.seq_len, kF32);
    launched.push_back({out, lse, q, k, v, b.extent.seq_len, b.extent.head_dim, window, places});
    b.launch(launched.back());
  }
  return launched;
}

template <>
void exercise<op::Attention>(Bench& b) {
  launch_attentions(b);
}

template <>
void exercise<op::AttentionBackward>(Bench& b) {
  for (const op::Attention& forward : launch_attentions(b)) {
    const auto [d_q, d_k, d_v] = packed_qkv(b, "d_q, d_k, d_v");
    const Tensor d_out = b.dense("d_out", d_q.rows, d_q.cols, b.dtype);
    b.launch(op::AttentionBackward{d_q, d_k, d_v, d_out, forward});
  }
}

template <>
void exercise<op::SwiGlu>(Bench& b) {
  const Tensor out = activation(b, "out");
  b.launch(op::SwiGlu{out, b.random("gate_up", out.rows, 2 * out.cols, b.dtype, -6, 6)});
}

template <>
void exercise<op::SwiGluBackward>(Bench& b) {
  const Tensor d_out = activation(b, "d_out");
  const Tensor gate_up = b.random("d_gate_up", d_out.rows, 2 * d_out.cols, b.dtype, -6, 6);
  b.launch(op::SwiGluBackward{gate_up, d_out, gate_up});
}

template <>
void exercise<op::CrossEntropy>(Bench& b) {
  const int64_t rows = std::min<int64_t>(b.extent.tokens(), 32);
  const Tensor targets = tokens(b, "targets", true).slice_cols(0, rows);
  const Tensor divisor = b.extent.packed ? b.given("divisor", kF64, {3}) : Tensor{};
  for (const bool backward : {false, true}) {
    const Tensor logits = b.random("logits", rows, b.extent.vocab, b.dtype, -8, 8);
    b.launch(op::CrossEntropy{b.random("losses", 1, rows, kF32), logits, targets, backward, 0.5F,
                              divisor});
  }
}

template <>
void exercise<op::Sum>(Bench& b) {
  const Tensor x = b.random("x", 1, b.extent.tokens() * b.extent.width, kF32, -1, 2);
  b.launch(op::Sum{exact_sum(b, "total", 100), x});
  b.launch(op::Sum{exact_sum(b, "total of squares", 100), x, true});
  b.launch(op::Sum{exact_sum(b, "total of bf16 squares", 100), b.random("bf16 x", 1, x.cols, kBF16),
                   true});

  Values overflowing(300, 1);
  overflowing[200] = 0x1p100;
  const Tensor unread = b.given("infinite total", kF64, Values(ExactSum::kSize),
                                [](const Values&) { return Values{}; });
  b.launch(op::Sum{unread, b.given("overflowing x", kF32, overflowing), true,
                   b.given("last_bad", kF64, {0}), 7});
}

template <>
void exercise<op::Assign>(Bench& b) {
  b.launch(op::Assign{b.given("out", kF64, {1}), 0.3});
}

template <>
void exercise<op::Clock>(Bench& b) {
  const Tensor total = b.given("the time of a 2 ms pause", kF64, {0}, [](const Values& ms) {
    return Values{ms[0] > 1 && ms[0] < 1e5 ? 1.0 : 0.0};
  });
  b.launch(op::Clock{total, -1});
  b.stream().delay(std::chrono::milliseconds(2));
  b.launch(op::Clock{total, 1});
}

template <>
void exercise<op::AdamWPrepare>(Bench& b) {
  for (const double clip : {0.0, 1.5}) {
    const Tensor state = adamw_state(b, {.step = 2, .lr = 0.5});
    b.launch(op::AdamWPrepare{state, exact_sum(b, "sum_of_squares", 9), 0.9, 0.95, clip});
  }
}

// With a rate so high that the update is as large as the weights.
template <>
void exercise<op::AdamW>(Bench& b) {
  const int64_t count = b.extent.seq_len * b.extent.width;
  for (const double skip : {0, 1}) {
    const op::AdamWState state{
        .step = 3, .lr = 0.5, .skip = skip, .grad_scale = 0.7, .step_size = 1.8, .v_scale = 2.6};
    b.launch(op::AdamW{.master = b.random("master", 1, count, kF32),
                       .m = b.random("m", 1, count, kF32),
                       .v = b.random("v", 1, count, kF32, 0.1, 2),
                       .cast = b.dtype == kF32 || skip != 0 ? Tensor{} : b.random("cast", 1, count),
                       .gradient = b.random("gradient", 1, count, kF32),
                       .state = adamw_state(b, state),
                       .beta1 = 0.9,
                       .beta2 = 0.95,
                       .eps = 0.01,
                       .weight_decay = 0.2});
  }
}

template <>
void exercise<op::MuonMomentum>(Bench& b) {
  const int64_t count = b.extent.seq_len * b.extent.width;
  for (const auto& [skip, nesterov] : {std::pair{0.0, false}, {0.0, true}, {1.0, true}}) {
    b.launch(op::MuonMomentum{.direction = b.random("direction", 1, count, kBF16),
                              .momentum = b.random("momentum", 1, count, kF32),
                              .gradient = b.random("gradient", 1, count, kF32),
                              .state = adamw_state(b, {.skip = skip, .grad_scale = 0.7}),
                              .beta = 0.6,
                              .nesterov = nesterov});
  }
}

template <>
void exercise<op::Normalize>(Bench& b) {
  const Tensor x = b.random("x", 1, b.extent.seq_len * b.extent.width, kBF16);
  const Tensor squares = exact_sum(b, "sum_of_squares", 7);
  b.launch(op::Normalize{b.random("out", 1, x.cols, kBF16), x, squares, 1});
  b.launch(op::Normalize{x, x, squares, 5});
}

template <>
void exercise<op::MuonUpdate>(Bench& b) {
  const int64_t count = b.extent.seq_len * b.extent.width;
  for (const double skip : {0, 1}) {
    b.launch(op::MuonUpdate{.master = b.random("master", 1, count, kF32),
                            .cast = b.dtype == kF32 ? Tensor{} : b.random("cast", 1, count),
                            .direction = b.random("direction", 1, count, kBF16),
                            .state = adamw_state(b, {.lr = 0.5, .skip = skip}),
                            .scale = 1.7,
                            .weight_decay = 0.2});
  }
}

std::string short_name(const std::type_info& type) {
  const std::unique_ptr<char, void (*)(void*)> full(
      abi::__cxa_demangle(type.name(), nullptr, nullptr, nullptr), std::free);
  const std::string_view name = full ? full.get() : type.name();
  return std::string(name.substr(name.rfind(':') + 1));
}

template <class... Ops>
std::vector<KernelCase> cases_of(const std::variant<Ops...>& /*any*/) {
  return {{short_name(typeid(Ops)), &exercise<Ops>}...};
}

}  // namespace

std::vector<KernelCase> kernel_cases() { return cases_of(Operation{}); }

}  // namespace flatshard::doctor

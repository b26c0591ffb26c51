// Conversion, RoPE and SwiGLU: each output depends on one or two inputs of its row.
#include "cuda/kernels/operations.h"
#include "cuda/kernels/packs.cuh"
#include "cuda/kernels/threads.cuh"

namespace flatshard::cuda {
namespace {

template <class To, class From, int N>
__global__ void convert(op::Convert op) {
  for_each_pack<N>(op.x.rows, op.x.cols, [&](int64_t t, int64_t i) {
    To* out = row<To>(op.out, t) + i;
    const Pack<N> x = load<N>(row<From>(op.x, t) + i);
    store(out, op.accumulate ? load<N>(out) + x : x);
  });
}

template <class To, class From>
void convert_as(cudaStream_t stream, const op::Convert& op) {
  const bool wide = fits_packs(8, {op.out, op.x});
  launch(wide ? convert<To, From, 8> : convert<To, From, 1>,
         matrix_grid(op.x.rows, op.x.cols / (wide ? 8 : 1)), stream, op);
}

// Columns here count pairs, so a head is `half` wide.
template <class T, int N>
__global__ void rope(op::Rope op) {
  const int64_t half = op.table.cols / 2;
  const float direction = op.inverse ? -1 : 1;
  for_each_pack<N>(op.x.rows, op.x.cols / 2, [&](int64_t t, int64_t pair) {
    const int64_t i = pair % half;
    const int64_t position =
        op.positions.data != nullptr ? row<int32_t>(op.positions)[t] : t % op.table.rows;
    const float* angles = row<float>(op.table, position) + i;
    T* x = row<T>(op.x, t) + 2 * pair - i;
    const Pack<N> cos = load<N>(angles);
    const Pack<N> sin = load<N>(angles + half);
    const Pack<N> a = load<N>(x);
    const Pack<N> b = load<N>(x + half);
    store(x, make_pack<N>([&](int j) { return a[j] * cos[j] - direction * b[j] * sin[j]; }));
    store(x + half, make_pack<N>([&](int j) { return b[j] * cos[j] + direction * a[j] * sin[j]; }));
  });
}

template <class T>
__device__ float sigmoid(float x) {
  const float below = 1 + exp_for<T>(-x);
  return std::is_same_v<T, Bf16> ? __fdividef(1, below) : 1 / below;
}

template <class T, int N>
__global__ void swiglu(op::SwiGlu op) {
  for_each_pack<N>(op.out.rows, op.out.cols, [&](int64_t t, int64_t i) {
    const T* in = row<T>(op.gate_up, t) + i;
    const Pack<N> gate = load<N>(in);
    const Pack<N> up = load<N>(in + op.out.cols);
    store(row<T>(op.out, t) + i,
          make_pack<N>([&](int j) { return gate[j] * sigmoid<T>(gate[j]) * up[j]; }));
  });
}

template <class T, int N>
__global__ void swiglu_backward(op::SwiGluBackward op) {
  const int64_t width = op.d_out.cols;
  for_each_pack<N>(op.d_out.rows, width, [&](int64_t t, int64_t i) {
    const T* in = row<T>(op.gate_up, t) + i;
    const Pack<N> gate = load<N>(in);
    const Pack<N> up = load<N>(in + width);
    const Pack<N> d_out = load<N>(row<T>(op.d_out, t) + i);
    const Pack<N> s = make_pack<N>([&](int j) { return sigmoid<T>(gate[j]); });
    T* d_in = row<T>(op.d_gate_up, t) + i;
    store(d_in, make_pack<N>(
                    [&](int j) { return d_out[j] * s[j] * up[j] * (1 + gate[j] * (1 - s[j])); }));
    store(d_in + width, make_pack<N>([&](int j) { return d_out[j] * s[j] * gate[j]; }));
  });
}

}  // namespace

void run(const Queue& queue, const op::Convert& op) {
  const bool from_bf16 = op.x.dtype == DType::kBF16;
  if (op.out.dtype == DType::kBF16) {
    (from_bf16 ? convert_as<Bf16, Bf16> : convert_as<Bf16, float>)(queue.stream, op);
  } else {
    (from_bf16 ? convert_as<float, Bf16> : convert_as<float, float>)(queue.stream, op);
  }
}

void run(const Queue& queue, const op::Rope& op) {
  with_packs(op.x.dtype, op.table.cols / 2, {op.x, op.table}, [&]<class T, int N>() {
    launch(rope<T, N>, matrix_grid(op.x.rows, op.x.cols / 2 / N), queue.stream, op);
  });
}

void run(const Queue& queue, const op::SwiGlu& op) {
  with_packs(op.out.dtype, op.out.cols, {op.out, op.gate_up}, [&]<class T, int N>() {
    launch(swiglu<T, N>, matrix_grid(op.out.rows, op.out.cols / N), queue.stream, op);
  });
}

void run(const Queue& queue, const op::SwiGluBackward& op) {
  const Tensor& d_out = op.d_out;
  with_packs(d_out.dtype, d_out.cols, {d_out, op.gate_up, op.d_gate_up}, [&]<class T, int N>() {
    launch(swiglu_backward<T, N>, matrix_grid(d_out.rows, d_out.cols / N), queue.stream, op);
  });
}

}  // namespace flatshard::cuda

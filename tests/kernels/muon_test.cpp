// The operations that Muon is made of.
#include <cmath>
#include <cstring>

#include "kernels/kernel_test.h"

namespace flatshard::test {
namespace {

constexpr DType kHalf = DType::kBF16;

Matrix state_of(const op::AdamWState& fields) {
  Matrix state(1, sizeof fields / sizeof(double));
  std::memcpy(state.values.data(), &fields, sizeof fields);
  return state;
}

TEST_P(KernelTest, MuonMomentum) {
  constexpr double kBeta = 0.8;
  constexpr double kClip = 0.6;
  for (const auto& [size, nesterov] : {std::pair{1, true}, {203, false}, {66001, true}}) {
    const Matrix g = random(1, size, kF32);
    Matrix m = random(1, size, kF32);
    const op::MuonMomentum op{blank(1, size, kHalf),
                              put(m, kF32),
                              put(g, kF32),
                              put(state_of({.grad_scale = kClip}), DType::kF64),
                              kBeta,
                              nesterov};
    run(op);
    Matrix direction(1, size);
    for (int64_t i = 0; i < size; ++i) {
      m(0, i) = std::lerp(kClip * g(0, i), m(0, i), kBeta);
      direction(0, i) = nesterov ? std::lerp(kClip * g(0, i), m(0, i), kBeta) : m(0, i);
    }
    EXPECT_TRUE(holds(op.momentum, m));
    EXPECT_TRUE(holds(op.direction, direction));
  }
}

TEST_P(KernelTest, MuonUpdate) {
  for (const int64_t size : {1, 203, 66001}) {
    Matrix w = random(1, size, kF32);
    const Matrix direction = random(1, size, kHalf);
    const op::MuonUpdate op{put(w, kF32),
                            blank(1, size, kHalf),
                            put(direction, kHalf),
                            put(state_of({.lr = 0.1}), DType::kF64),
                            1.7,
                            0.3};
    run(op);
    for (int64_t i = 0; i < size; ++i) w(0, i) -= 0.1 * (0.3 * w(0, i) + 1.7 * direction(0, i));
    EXPECT_TRUE(holds(op.master, w, 5e-7));
    Matrix cast = get(op.master);
    for (double& value : cast.values) value = rounded(value, kHalf);
    EXPECT_TRUE(holds(op.cast, cast, 0));
  }
}

TEST_P(KernelTest, MuonChangesNothingInASkippedStep) {
  const Matrix w = random(1, 9, kF32);
  const Tensor state = put(state_of({.lr = 1, .skip = 1, .grad_scale = 1}), DType::kF64);
  const Tensor direction = blank(1, 9, kHalf);
  const Tensor momentum = put(w, kF32);
  const Tensor master = put(w, kF32);
  run(op::MuonUpdate{master, {}, direction, state, 1, 0.1});
  run(op::MuonMomentum{direction, momentum, blank(1, 9, kF32), state, 0.9, true});
  EXPECT_TRUE(holds(master, w, 0));
  EXPECT_TRUE(holds(momentum, w, 0));
  EXPECT_EQ(get(direction).values, Matrix(1, 9).values);
}

TEST_P(KernelTest, SumAndNormalizeGiveANormOfOneUnlessItIsBelowEps) {
  for (const auto& [size, eps] : {std::pair{1, 1e-7F}, {203, 100.0F}, {66001, 1e-7F}}) {
    Matrix expected = random(1, size, kHalf);
    const Tensor x = put(expected, kHalf);
    const Tensor out = blank(1, size, kHalf);
    const Tensor squares = put(Matrix(1, ExactSum::kSize), DType::kF64);
    run(op::Sum{squares, x, true});
    run(op::Normalize{out, x, squares, eps});
    run(op::Normalize{x, x, squares, eps});
    double norm = 0;
    for (const double value : expected.values) norm = std::hypot(norm, value);
    const double divisor = rounded(std::max<double>(norm, eps), kHalf);
    for (double& value : expected.values) value = rounded(value / divisor, kHalf);
    EXPECT_TRUE(holds(out, expected, 0));
    EXPECT_TRUE(holds(x, expected, 0));
  }
}

// One matrix is all three operands, as in Newton-Schulz.
TEST_P(KernelTest, MatmulScalesTheProductAndTheAddend) {
  for (const DType dtype : kComputeTypes) {
    for (const auto& [scale, addend_scale] : {std::pair{2.5F, -4.75F}, {1, 3.5F}, {0, 0.5F}}) {
      const int64_t n = pick(1, 70);
      const Matrix a = random(n, n, dtype);
      const Tensor x = put(a, dtype);
      const Tensor out = blank(n, n, dtype);
      run(op::Matmul{out, x, x, false, false, x, {}, scale, addend_scale});
      Matrix expected(n, n);
      for (int64_t i = 0; i < n; ++i) {
        for (int64_t j = 0; j < n; ++j) {
          expected(i, j) = addend_scale * a(i, j);
          for (int64_t k = 0; k < n; ++k) expected(i, j) += scale * a(i, k) * a(k, j);
        }
      }
      EXPECT_TRUE(holds(out, expected));
    }
  }
}

}  // namespace
}  // namespace flatshard::test

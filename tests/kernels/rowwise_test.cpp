// Kernels that work on each row alone. The backward references are central differences of the
// forward ones, so they share no formula with the kernels.
#include <algorithm>
#include <cmath>

#include "kernels/kernel_test.h"

namespace flatshard::test {
namespace {

using Row = std::vector<double>;
using RowFunction = std::function<Row(const Row&)>;

Row row_of(const Matrix& m, int64_t r) {
  return {m.values.begin() + r * m.cols, m.values.begin() + (r + 1) * m.cols};
}

Matrix stack(int64_t rows, const std::function<Row(int64_t)>& make_row) {
  Matrix result;
  for (; result.rows < rows; ++result.rows) {
    const Row row = make_row(result.rows);
    result.cols = std::ssize(row);
    result.values.insert(result.values.end(), row.begin(), row.end());
  }
  return result;
}

// Of the dot product of d_out with f(x).
Row gradient(const RowFunction& f, Row x, const Row& d_out) {
  constexpr double kStep = 1e-5;
  Row result(x.size());
  for (size_t i = 0; i < x.size(); ++i) {
    const double center = x[i];
    for (const double side : {-1, 1}) {
      x[i] = center + side * kStep;
      const Row y = f(x);
      for (size_t j = 0; j < y.size(); ++j) result[i] += side * y[j] * d_out[j] / (2 * kStep);
    }
    x[i] = center;
  }
  return result;
}

constexpr float kNormEps = 0.01F;

double inverse_rms(const double* x, size_t width) {
  double squares = 0;
  for (size_t i = 0; i < width; ++i) squares += x[i] * x[i];
  return 1 / std::sqrt(squares / static_cast<double>(width) + kNormEps);
}

Row rms_norm(Row x, const Row& weight) {
  for (size_t first = 0; first < x.size(); first += weight.size()) {
    const double factor = inverse_rms(&x[first], weight.size());
    for (size_t i = 0; i < weight.size(); ++i) x[first + i] *= factor * weight[i];
  }
  return x;
}

struct NormShape {
  int64_t rows;
  int64_t groups;
  int64_t width;
};

TEST_P(KernelTest, RmsNorm) {
  for (const auto& [rows, groups, width] :
       {NormShape{1, 1, 1}, {5, 1, 37}, {9, 3, 6}, {4, 2, 64}, {3, 1, 8200}}) {
    for (int trial = 0; trial < 4; ++trial) {
      const DType dtype = kComputeTypes.at(trial % 2);
      Matrix x = random(rows, groups * width, dtype);
      const Matrix weight = random(1, width, dtype);
      op::RmsNorm norm{blank(rows, x.cols, dtype), blank(rows, groups, kF32), put(x, dtype),
                       put(weight, dtype), kNormEps};
      if (trial >= 2) {
        const Matrix residual = random(rows, x.cols, dtype);
        norm.residual = put(residual, dtype);
        norm.sum = rows % 2 == 0 ? blank(rows, x.cols, dtype) : norm.x;
        for (size_t i = 0; i < x.values.size(); ++i) {
          x.values[i] = rounded(x.values[i] + residual.values[i], dtype);
        }
      }
      run(norm);
      EXPECT_TRUE(holds(norm.sum ? norm.sum : norm.x, x, 0));
      EXPECT_TRUE(holds(
          norm.out, stack(rows, [&](int64_t r) { return rms_norm(row_of(x, r), weight.values); })));
      EXPECT_TRUE(holds(norm.rstd, Matrix(rows, groups, [&, size = width](int64_t r, int64_t g) {
                          return inverse_rms(&x(r, g * size), size);
                        })));
    }
  }
}

TEST_P(KernelTest, RmsNormBackward) {
  for (const auto& [rows, groups, width] :
       {NormShape{1, 1, 2}, {70, 1, 19}, {9, 3, 6}, {2, 1, 136}}) {
    for (int trial = 0; trial < 4; ++trial) {
      const DType dtype = kComputeTypes.at(trial % 2);
      const bool adds = trial >= 2;
      const Matrix x = random(rows, groups * width, dtype);
      const Matrix weight = random(1, width, dtype);
      const Matrix d_out = random(rows, x.cols, dtype);
      Matrix d_x = adds ? random(rows, x.cols, dtype) : Matrix(rows, x.cols);
      Matrix d_weight = adds ? random(1, width, kF32) : Matrix(1, width);

      const op::RmsNorm norm{blank(rows, x.cols, dtype), blank(rows, groups, kF32), put(x, dtype),
                             put(weight, dtype), kNormEps};
      const Tensor given = put(d_out, dtype);
      const Tensor residual = adds ? put(d_x, dtype) : Tensor{};
      const op::RmsNormBackward backward{adds ? residual : given,
                                         adds ? put(d_weight, kF32) : blank(1, width, kF32),
                                         given,
                                         norm.x,
                                         norm.rstd,
                                         norm.weight,
                                         adds,
                                         residual};
      run(norm);
      run(backward);
      for (int64_t r = 0; r < rows; ++r) {
        const Row in = row_of(x, r);
        const Row by_x = gradient([&](const Row& v) { return rms_norm(v, weight.values); }, in,
                                  row_of(d_out, r));
        const Row by_weight = gradient([&](const Row& w) { return rms_norm(in, w); }, weight.values,
                                       row_of(d_out, r));
        for (int64_t c = 0; c < x.cols; ++c) d_x(r, c) += by_x[c];
        for (int64_t c = 0; c < width; ++c) d_weight(0, c) += by_weight[c];
      }
      EXPECT_TRUE(holds(backward.d_x, d_x));
      EXPECT_TRUE(holds(backward.d_weight, d_weight));
    }
  }
}

TEST_P(KernelTest, Rope) {
  for (const DType dtype : kComputeTypes) {
    for (const int64_t half : {1, 9, 32}) {
      const int64_t length = 5;
      const Matrix table = random(length, 2 * half, kF32);
      const Matrix x = random(2 * length, 6 * half, dtype);
      const auto rotate = [&](int64_t t, const Row& in) {
        Row out(in.size());
        for (int64_t c = 0; c < x.cols; ++c) {
          const double partner = c / half % 2 == 0 ? -in[c + half] : in[c - half];
          out[c] =
              in[c] * table(t % length, c % half) + partner * table(t % length, half + c % half);
        }
        return out;
      };
      for (const bool inverse : {false, true}) {
        const Tensor turned = put(x, dtype);
        run(op::Rope{turned, put(table, kF32), inverse});
        EXPECT_TRUE(holds(turned, stack(x.rows, [&](int64_t t) {
                            if (!inverse) return rotate(t, row_of(x, t));
                            return gradient([&](const Row& in) { return rotate(t, in); },
                                            Row(x.cols), row_of(x, t));
                          })));
      }
    }
  }
}

TEST_P(KernelTest, RopeAtGivenPositions) {
  const Matrix table = random(9, 16, kF32);
  const Matrix positions(1, 7, [&](int64_t, int64_t) { return static_cast<double>(pick(0, 8)); });
  for (const DType dtype : kComputeTypes) {
    const Matrix x = random(7, 16, dtype);
    const Tensor turned = put(x, dtype);
    run(op::Rope{turned, put(table, kF32), false, put(positions, DType::kI32)});
    EXPECT_TRUE(holds(turned, Matrix(7, 16, [&](int64_t t, int64_t c) {
                        const auto at = static_cast<int64_t>(positions(0, t));
                        const double partner = c < 8 ? -x(t, c + 8) : x(t, c - 8);
                        return x(t, c) * table(at, c % 8) + partner * table(at, 8 + c % 8);
                      })));
  }
}

Row swiglu(const Row& in) {
  Row out(in.size() / 2);
  for (size_t i = 0; i < out.size(); ++i)
    out[i] = in[i] / (1 + std::exp(-in[i])) * in[out.size() + i];
  return out;
}

TEST_P(KernelTest, SwiGlu) {
  for (const DType dtype : kComputeTypes) {
    for (const int64_t width : {1, 43, 72}) {
      Matrix in = random(7, 2 * width, dtype, 3);
      in(0, 0) = -120;  // Where a plain exponential overflows.
      in(1, 0) = 120;
      const Matrix d_out = random(7, width, dtype);
      const Tensor gate_up = put(in, dtype);
      const Tensor out = blank(7, width, dtype);
      run(op::SwiGlu{out, gate_up});
      EXPECT_TRUE(holds(out, stack(7, [&](int64_t r) { return swiglu(row_of(in, r)); })));
      run(op::SwiGluBackward{gate_up, put(d_out, dtype), gate_up});
      EXPECT_TRUE(holds(gate_up, stack(7, [&](int64_t r) {
                          return gradient(swiglu, row_of(in, r), row_of(d_out, r));
                        })));
    }
  }
}

TEST_P(KernelTest, CrossEntropy) {
  for (const DType dtype : kComputeTypes) {
    for (const int64_t vocab : {2, 211, 1024, 5003}) {
      const int64_t rows = 6;
      const float scale = 0.37F;
      Matrix x = random(rows, vocab, dtype, 4);
      for (int64_t c = 0; c < vocab; ++c) {  // Far from zero on both sides.
        x(0, c) = rounded(x(0, c) + 200, dtype);
        x(1, c) = rounded(x(1, c) - 200, dtype);
      }
      Matrix targets(1, rows,
                     [&](int64_t, int64_t) { return static_cast<double>(pick(0, vocab - 1)); });
      targets(0, 2) = -1;
      targets(0, 3) = static_cast<double>(vocab - 1);
      Matrix losses(1, rows);
      Matrix d_x(rows, vocab);
      for (const int64_t r : {0, 1, 3, 4, 5}) {
        const auto target = static_cast<int64_t>(targets(0, r));
        double total = 0;
        for (int64_t c = 0; c < vocab; ++c) total += std::exp(x(r, c));
        losses(0, r) = std::log(total) - x(r, target);
        for (int64_t c = 0; c < vocab; ++c) {
          d_x(r, c) = scale * (std::exp(x(r, c)) / total - (c == target ? 1 : 0));
        }
      }
      for (const bool backward : {false, true}) {
        const op::CrossEntropy loss{blank(1, rows, kF32), put(x, dtype), put(targets, DType::kI32),
                                    backward, scale};
        run(loss);
        EXPECT_TRUE(holds(loss.losses, losses));
        EXPECT_TRUE(holds(loss.logits, backward ? d_x : x));
      }
      const op::CrossEntropy divided{blank(1, rows, kF32),
                                     put(x, dtype),
                                     put(targets, DType::kI32),
                                     true,
                                     4 * scale,
                                     put(Matrix(1, 1, 4), DType::kF64)};
      run(divided);
      EXPECT_TRUE(holds(divided.losses, losses));
      EXPECT_TRUE(holds(divided.logits, d_x));
    }
  }
}

TEST_P(KernelTest, ANanLogitGivesANanLoss) {
  Matrix x = random(1, 50, kF32);
  x(0, 31) = std::nan("");
  const Tensor losses = blank(1, 1, kF32);
  run(op::CrossEntropy{losses, put(x, kF32), put(Matrix(1, 1, 4), DType::kI32)});
  EXPECT_TRUE(std::isnan(get(losses)(0, 0)));
}

}  // namespace
}  // namespace flatshard::test

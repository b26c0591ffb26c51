#include "doctor/reference.h"

#include <algorithm>
#include <numeric>

#include "core/fail.h"
#include "doctor/host_link.h"
#include "flatshard/cpu.h"

namespace flatshard::doctor {
namespace {

double at(Tensor tensor, int64_t row, int64_t col) {
  return tensor ? load(tensor.data, tensor.dtype, row * tensor.stride + col) : 0;
}

Values packed(Tensor tensor, bool transpose) {
  Values values(tensor.size());
  for (int64_t row = 0; row < tensor.rows; ++row) {
    for (int64_t col = 0; col < tensor.cols; ++col) {
      values[transpose ? col * tensor.rows + row : row * tensor.cols + col] = at(tensor, row, col);
    }
  }
  return values;
}

}  // namespace

std::unique_ptr<Backend> make_reference() {
  static const std::unique_ptr<ProcessGroup> alone = lone_rank();
  return make_cpu_backend(*alone, {.instruction_set = InstructionSet::kPortable});
}

void plain_matmul(const op::Matmul& op) {
  const Values a = packed(op.a, op.transpose_a);   // (M, K)
  const Values b = packed(op.b, !op.transpose_b);  // (N, K)
  const int64_t k = op.transpose_a ? op.a.rows : op.a.cols;
  for (int64_t row = 0; row < op.out.rows; ++row) {
    const double* left = a.data() + row * k;
    for (int64_t col = 0; col < op.out.cols; ++col) {
      const double added = op.addend_scale * at(op.addend, row, col) + at(op.bias, 0, col);
      const double product = std::transform_reduce(left, left + k, b.data() + col * k, 0.0);
      store(op.out.data, op.out.dtype, row * op.out.stride + col, op.scale * product + added);
    }
  }
}

}  // namespace flatshard::doctor

// Where parameters lie in flat buffers, and the views that follow from it.
#include <algorithm>
#include <utility>

#include "core/arithmetic.h"
#include "core/fail.h"
#include "flatshard/runtime.h"

namespace flatshard {
namespace {

constexpr int64_t kMaxElements = int64_t{1} << 48;

int64_t row_length(const ParamSpec& param) { return param.shape.empty() ? 1 : param.shape.back(); }

void check_param(const ParamSpec& param, const ParamSpec* previous) {
  if (param.dtype == DType::kI32 || (param.dtype == DType::kF64 && param.has_master)) {
    fail("parameter {} is {}, but must be fp32 or bf16", param.name, name_of(param.dtype));
  }
  if (!param.stacked) return;
  if (previous == nullptr || previous->dtype != param.dtype ||
      previous->trainable != param.trainable || previous->group != param.group ||
      previous->has_master != param.has_master || previous->shape.size() != param.shape.size() ||
      (param.shape.size() > 1 && row_length(*previous) != row_length(param))) {
    fail(
        "parameter {} is stacked, so it must follow one with the same dtype, row length and "
        "`trainable`",
        param.name);
  }
}

}  // namespace

int64_t ParamSpec::size() const {
  int64_t product = 1;
  for (const int64_t extent : shape) {
    if (extent < 0 || __builtin_mul_overflow(product, extent, &product) || product > kMaxElements) {
      fail("parameter {} has a negative or absurd dimension, {}", name, extent);
    }
  }
  return product;
}

UnitLayout::UnitLayout(UnitSpec unit_spec, int shards, int replicas) : spec(std::move(unit_spec)) {
  const ParamSpec* previous = nullptr;
  for (const ParamSpec& param : spec.params) {
    check_param(param, std::exchange(previous, &param));
    auto buffer = std::ranges::find_if(buffers, [&](const FlatBuffer& candidate) {
      return candidate.dtype == param.dtype && candidate.trainable == param.trainable &&
             candidate.has_master == param.has_master && candidate.group == param.group;
    });
    if (buffer == buffers.end()) {
      buffer =
          buffers.insert(buffer, {param.dtype, param.trainable, param.has_master, param.group});
    }
    const int64_t offset = param.stacked ? buffer->size : round_up(buffer->size, kAlignment);
    placements.push_back({static_cast<int>(buffer - buffers.begin()), offset});
    buffer->size = offset + param.size();
  }
  if (buffers.empty()) fail("unit {} has no parameters", spec.name);
  for (FlatBuffer& buffer : buffers) {
    buffer.shard_size =
        round_up(std::max<int64_t>(1, ceil_div(buffer.size, shards)), kAlignment * replicas);
    buffer.size = buffer.shard_size * shards;
    buffer.weight_offset = weight_bytes;
    buffer.gradient_offset = gradient_bytes;
    weight_bytes += buffer.size * size_of(buffer.dtype);
    if (buffer.trainable) gradient_bytes += buffer.size * size_of(DType::kF32);
  }
}

ShardRange UnitLayout::shard_range(int param, int shard) const {
  const auto [buffer, offset] = placements.at(param);
  const int64_t shard_size = buffers[buffer].shard_size;
  const int64_t start = shard * shard_size - offset;  // Of the shard, in the parameter's terms.
  const int64_t size = spec.params[param].size();
  const int64_t first = std::clamp<int64_t>(start, 0, size);
  const int64_t count = std::clamp<int64_t>(start + shard_size, 0, size) - first;
  return {buffer, first, count, count > 0 ? first - start : 0};
}

Tensor ParamViews::stacked(int first, int count) const {
  if (layout_ == nullptr) fail("these views are empty: the hook was not asked for weights");
  const auto& params = layout_->spec.params;
  if (first < 0 || count < 1 || first + count > std::ssize(params)) {
    fail("unit {} has no parameter number {}", layout_->spec.name, first + count - 1);
  }
  const ParamSpec& param = params[first];
  const bool gradients = content_ == Content::kGradients;
  if (*base_ == nullptr) {
    fail("{} was used outside the hooks of its unit, or while a nested unit has its slot",
         param.name);
  }
  if (gradients && !param.trainable) fail("{} is frozen and has no gradient", param.name);
  int64_t size = param.size();
  for (int i = first + 1; i < first + count; ++i) {
    if (!params[i].stacked) fail("{} was not declared as stacked", params[i].name);
    size += params[i].size();
  }
  const Placement& place = layout_->placements[first];
  const FlatBuffer& buffer = layout_->buffers[place.buffer];
  const DType dtype = gradients ? DType::kF32 : buffer.dtype;
  std::byte* data = *base_ + (gradients ? buffer.gradient_offset : buffer.weight_offset) +
                    place.offset * size_of(dtype);
  if (param.shape.size() < 2 || size == 0) return Tensor::vector(data, dtype, size);
  return Tensor::matrix(data, dtype, size / row_length(param), row_length(param));
}

}  // namespace flatshard

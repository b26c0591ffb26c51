#include <cstddef>

#include "core/fail.h"
#include "flatshard/optimizer.h"

namespace flatshard {

AdamW::AdamW(Runtime& runtime, const AdamWOptions& options)
    : runtime_(runtime),
      options_(options),
      store_(runtime.backend()),
      state_(store_.make(MemoryKind::kOptimizer, DType::kF64, 1,
                         sizeof(op::AdamWState) / sizeof(double))),
      sum_of_squares_(store_.make(MemoryKind::kOptimizer, DType::kF64, 1, ExactSum::kSize)),
      runs_(runtime.unit_count()),
      moments_(runtime.unit_count()) {
  for (UnitId unit = 0; unit < runtime.unit_count(); ++unit) {
    const auto& buffers = runtime.layout(unit).buffers;
    moments_[unit].resize(buffers.size());
    for (int buffer = 0; buffer < std::ssize(buffers); ++buffer) {
      if (buffers[buffer].trainable) add_runs(unit, buffer);
    }
  }
}

AdamW::~AdamW() { runtime_.drain(); }

// Neighbours that decay alike share a launch. Padding is in none: its weights stay zero, and what
// the slots leave in its gradients is never read.
void AdamW::add_runs(UnitId unit, int buffer) {
  struct Range {
    int64_t offset;
    int64_t count;
    bool decays;
  };
  std::vector<Range> runs;
  const UnitLayout& layout = runtime_.layout(unit);
  for (int param = 0; param < std::ssize(layout.spec.params); ++param) {
    const ShardRange range = layout.shard_range(param, runtime_.backend().mesh().shards.index);
    if (range.buffer != buffer || range.count == 0) continue;
    const bool decays = layout.spec.params[param].shape.size() >= 2;
    if (runs.empty() || runs.back().decays != decays ||
        runs.back().offset + runs.back().count != range.offset) {
      runs.push_back({range.offset, 0, decays});
    }
    runs.back().count += range.count;
    param_starts_[next_position_ + range.offset] = &layout.spec.params[param];
  }

  const Shard shard = runtime_.shard(unit, buffer);
  const Tensor m = store_.make(MemoryKind::kOptimizer, DType::kF32, 1, shard.master.cols);
  const Tensor v = store_.make(MemoryKind::kOptimizer, DType::kF32, 1, shard.master.cols);
  moments_[unit][buffer] = {m, v};
  for (const Range& run : runs) {
    const auto part = [&](Tensor whole) {
      return whole ? whole.slice_cols(run.offset, run.count) : whole;
    };
    const op::AdamW update{.master = part(shard.master),
                           .m = part(m),
                           .v = part(v),
                           .cast = part(shard.cast),
                           .gradient = part(shard.gradient),
                           .state = state_,
                           .beta1 = options_.beta1,
                           .beta2 = options_.beta2,
                           .eps = options_.eps,
                           .weight_decay = run.decays ? options_.weight_decay : 0};
    runs_[unit].push_back({update, next_position_ + run.offset});
  }
  next_position_ += shard.master.cols;
}

const ParamSpec* AdamW::culprit(const op::AdamWState& state) const {
  const auto after = param_starts_.upper_bound(static_cast<int64_t>(state.last_bad));
  return after == param_starts_.begin() ? nullptr : std::prev(after)->second;
}

Tensor AdamW::state_field(size_t offset) const {
  return state_.slice_cols(static_cast<int64_t>(offset / sizeof(double)), 1);
}

void AdamW::set_updates(int64_t count) {
  runtime_.launch(
      op::Assign{state_field(offsetof(op::AdamWState, step)), static_cast<double>(count)});
}

void AdamW::set_lr(double lr) {
  runtime_.launch(op::Assign{state_field(offsetof(op::AdamWState, lr)), lr});
}

void AdamW::step() {
  if (std::ssize(runs_) != runtime_.unit_count()) {
    fail("unit {} was added after the optimizer was made",
         runtime_.layout(static_cast<UnitId>(runs_.size())).spec.name);
  }
  runtime_.begin_update();
  const Tensor last_bad = state_field(offsetof(op::AdamWState, last_bad));
  for (const Tensor sum : {sum_of_squares_, last_bad})
    runtime_.compute().fill(sum.data, 0, sum.bytes());
  for (UnitId unit = 0; unit < runtime_.unit_count(); ++unit) {
    if (!runtime_.has_gradient(unit)) continue;
    for (const Run& run : runs_[unit]) {
      runtime_.launch(op::Sum{sum_of_squares_, run.update.gradient, true, last_bad, run.position});
    }
  }
  runtime_.sum_over_shards(sum_of_squares_, "the gradient norm");
  runtime_.launch(
      op::AdamWPrepare{state_, sum_of_squares_, options_.beta1, options_.beta2, options_.clip});
  for (UnitId unit = 0; unit < runtime_.unit_count(); ++unit) {
    if (!runtime_.has_gradient(unit)) continue;
    for (const Run& run : runs_[unit]) runtime_.launch(run.update);
    runtime_.end_update(unit);
  }
  runtime_.clear_gradients();
}

}  // namespace flatshard

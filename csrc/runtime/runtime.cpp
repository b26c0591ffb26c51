// Units, the hooks and updates.
#include "flatshard/runtime.h"

#include <algorithm>
#include <utility>

#include "runtime/state.h"

namespace flatshard {

Runtime::Runtime(Backend& backend, const RuntimeOptions& options)
    : state_(std::make_unique<State>(backend, options)) {}

Runtime::~Runtime() = default;

UnitId Runtime::add_unit(UnitSpec spec) {
  State& s = *state_;
  const Mesh& mesh = s.backend.mesh();
  const DType on_wire = spec.reduce_dtype.value_or(s.options.reduce_dtype);
  if (on_wire != DType::kF32 && on_wire != DType::kBF16) {
    fail("the gradients of {} cannot travel as {}, only as fp32 or bf16", spec.name,
         name_of(on_wire));
  }
  spec.reduce_dtype = on_wire;
  RuntimeUnit unit{unit_count(),
                   UnitLayout(std::move(spec), mesh.shards.size(), mesh.replicas.size())};
  const UnitLayout& layout = unit.layout;
  for (const ParamSpec& param : layout.spec.params) {
    if (!s.param_names.insert(param.name).second) fail("two parameters are named {}", param.name);
  }
  unit.updated = s.backend.make_event("shard updated");
  if (s.replicated) unit.summed = s.backend.make_event("shard summed");
  unit.kept = layout.spec.keep_weights || mesh.shards.size() == 1;
  s.wire.add_unit(layout);

  // A shard lies inside the whole wherever the unit has a whole of its own.
  std::byte* weights = nullptr;
  std::byte* gradients = nullptr;
  if (unit.kept) {
    weights =
        s.weight_slots.add_private(layout.weight_bytes, MemoryKind::kWholeWeights).memory.get();
  } else {
    s.weight_slots.add_pooled(layout.weight_bytes);
  }
  if (s.alone && layout.gradient_bytes > 0) {
    gradients =
        s.gradient_slots.add_private(layout.gradient_bytes, MemoryKind::kGradients).memory.get();
  } else if (s.options.keep_gradients && layout.gradient_bytes > 0) {
    s.gradient_slots.add_private(layout.gradient_bytes, MemoryKind::kWholeGradients);
  } else {
    s.gradient_slots.add_pooled(layout.gradient_bytes);
  }
  for (const FlatBuffer& buffer : layout.buffers) {
    const auto place = [&](std::byte* whole, int64_t offset, DType dtype, MemoryKind kind) {
      if (whole == nullptr) return s.store.make(kind, dtype, 1, buffer.shard_size);
      return Tensor::vector(whole + offset, dtype, buffer.size)
          .slice_cols(mesh.shards.index * buffer.shard_size, buffer.shard_size);
    };
    Shard& shard = unit.shards.emplace_back();
    if (buffer.dtype != DType::kF32) {
      shard.cast = place(weights, buffer.weight_offset, buffer.dtype, MemoryKind::kComputeShards);
    }
    if (buffer.has_master || !shard.cast) {
      shard.master = place(shard.cast ? nullptr : weights, buffer.weight_offset, DType::kF32,
                           MemoryKind::kMasters);
    }
    if (buffer.trainable) {
      shard.gradient =
          place(gradients, buffer.gradient_offset, DType::kF32, MemoryKind::kGradients);
    }
  }
  return s.units.emplace_back(std::move(unit)).id;
}

void Runtime::reserve_slots() {
  state_->weight_slots.reserve();
  state_->gradient_slots.reserve();
  state_->wire.reserve();
}

int Runtime::unit_count() const { return static_cast<int>(state_->units.size()); }
const UnitLayout& Runtime::layout(UnitId unit) const { return state_->unit(unit).layout; }
Shard Runtime::shard(UnitId unit, int buffer) const { return state_->unit(unit).shards.at(buffer); }
Backend& Runtime::backend() const { return state_->backend; }
const RuntimeOptions& Runtime::options() const { return state_->options; }
Stream& Runtime::compute() const { return *state_->compute; }
bool Runtime::has_gradient(UnitId unit) const { return state_->unit(unit).has_gradient; }
Tensor Runtime::exposed_ms() const { return state_->exposed_ms; }

void Runtime::move_compute_to(Stream& stream) {
  State& s = *state_;
  if (&stream == s.compute) return;
  s.compute_moved->record(*s.compute);
  s.compute_moved->block(stream);
  s.compute = &stream;
}

void Runtime::launch(const Operation& operation) const {
  state_->backend.kernels().launch(*state_->compute, operation);
}

ParamViews Runtime::before_forward(UnitId id, Pass pass) {
  State& s = *state_;
  RuntimeUnit& unit = s.unit(id);
  const ParamViews weights = s.hold_weights(unit, false);
  ++unit.open_forwards;
  if (pass == Pass::kTraining) ++unit.awaited_backwards;
  s.prefetch();
  s.delays.maybe(*s.compute);
  s.compute->begin_range("forward", unit.name());
  return weights;
}

void Runtime::after_forward(UnitId id) {
  State& s = *state_;
  RuntimeUnit& unit = s.unit(id);
  if (unit.open_forwards == 0) fail("after_forward of {} has no before_forward", unit.name());
  --unit.open_forwards;
  s.compute->end_range("forward", unit.name());
  s.release_weights(unit);
  s.prefetch();
}

BackwardViews Runtime::before_backward(UnitId id, Needs needs) {
  State& s = *state_;
  RuntimeUnit& unit = s.unit(id);
  BackwardViews views{{}, {unit.layout, ParamViews::Content::kGradients, unit.gradients}};
  if (needs != Needs::kGradientsOnly) views.weights = s.hold_weights(unit, true);
  views.accumulate = unit.unreduced != nullptr || (s.alone && unit.has_gradient);
  if (needs != Needs::kWeightsOnly && unit.unreduced == nullptr && unit.layout.gradient_bytes > 0) {
    s.take_gradient_slot(unit);
  }
  unit.gradients = unit.unreduced;
  unit.open_backwards.push_back(needs);
  s.prefetch();
  s.delays.maybe(*s.compute);
  s.compute->begin_range("backward", unit.name());
  return views;
}

void Runtime::after_backward(UnitId id) {
  State& s = *state_;
  RuntimeUnit& unit = s.unit(id);
  if (unit.open_backwards.empty()) fail("after_backward of {} has no before_backward", unit.name());
  s.compute->end_range("backward", unit.name());
  if (unit.open_backwards.back() != Needs::kGradientsOnly) s.release_weights(unit);
  unit.open_backwards.pop_back();
  unit.awaited_backwards = std::max(0, unit.awaited_backwards - 1);
  s.prefetch();  // First, because collectives run in order and compute needs weights sooner.
  if (!unit.open_backwards.empty()) return;
  unit.gradients = nullptr;
  if (unit.awaited_backwards == 0) s.finish_gradients(unit, s.in_last_pass);
}

void Runtime::begin_update() {
  State& s = *state_;
  for (RuntimeUnit& unit : s.units) {
    if (!unit.open_backwards.empty())
      fail("an update began inside the backward of {}", unit.name());
    unit.awaited_backwards = 0;
    s.finish_gradients(unit, true);
  }
  s.in_last_pass = false;
  s.order.start_step();
  if (s.alone) return;
  s.all_gathered->record(*s.gathers);
  s.all_reduced->record(*s.reductions);
  if (s.replicated) s.all_summed->record(*s.replica_sums);
  s.exposed([&] {
    s.all_gathered->block(*s.compute);
    s.all_reduced->block(*s.compute);
    if (s.replicated) s.all_summed->block(*s.compute);
  });
}

void Runtime::end_update(UnitId id) {
  State& s = *state_;
  RuntimeUnit& unit = s.unit(id);
  if (s.alone) return;
  unit.updated->record(*s.compute);
  s.delays.maybe(*s.compute);
  Slot* slot = s.weight_slots.home(id);
  if (slot == nullptr || slot->content != id) return;
  slot->content = kNoUnit;
  // Its gather follows "shard updated", and so all the work that has read the old weights.
  if (!slot->holders.empty()) s.give_slot_to_last_holder(*slot);
}

void Runtime::clear_gradients() {
  for (RuntimeUnit& unit : state_->units) unit.has_gradient = false;
}

void Runtime::all_reduce(Tensor values, const char* label) {
  State& s = *state_;
  sum_over_shards(values, label);
  if (!s.replicated) return;
  s.exposed([&] { s.backend.replica_communicator().all_reduce(*s.compute, values, label); });
}

void Runtime::sum_over_shards(Tensor values, const char* label) {
  State& s = *state_;
  if (!s.alone) s.exposed([&] { s.backend.communicator().all_reduce(*s.compute, values, label); });
}

void Runtime::synchronize() {
  for (Stream* stream : state_->streams()) stream->synchronize();
}

void Runtime::drain() noexcept {
  for (Stream* stream : state_->streams()) {
    try {
      stream->synchronize();
    } catch (const std::exception&) {
      continue;  // It has stopped, and the next `synchronize` says why.
    }
  }
}

}  // namespace flatshard

// Getting whole weights into their slots in time. See Note [Waits].
#include <algorithm>
#include <utility>

#include "runtime/state.h"

namespace flatshard {

ParamViews Runtime::State::hold_weights(Unit& unit, bool backward) {
  order.note({unit.id, backward});
  give_slot_to_last_holder(weight_slots.hold(unit.id));
  return {unit.layout, ParamViews::Content::kWeights, unit.weights};
}

void Runtime::State::release_weights(Unit& unit) {
  Slot& slot = weight_slots.release(unit.id);
  if (!slot.holders.empty()) return give_slot_to_last_holder(slot);
  unit.weights = nullptr;
  if (options.poison_slots && !unit.kept) {
    compute->fill(slot.memory.get(), kNanByte, slot.bytes);
    slot.content = kNoUnit;
  }
  if (!alone) slot.drained->record(*compute);
}

// Makes the slot hold that unit's weights as far as the compute stream is concerned.
void Runtime::State::give_slot_to_last_holder(Slot& slot) {
  Unit& unit = units[slot.holders.back()];
  if (slot.content != unit.id && !alone) {
    if (slot.content != kNoUnit && units[slot.content].weights != nullptr) {  // Displaced.
      units[slot.content].weights = nullptr;
      slot.drained->record(*compute);
    }
    gather(unit, slot);
  }
  if (!alone && !std::exchange(slot.compute_has_waited, true)) {
    exposed([&] { slot.filled->block(*compute); });
  }
  unit.weights = slot.memory.get();
}

void Runtime::State::gather(Unit& unit, Slot& slot) {
  slot.drained->block(*gathers);
  unit.updated->block(*gathers);
  delays.maybe(*gathers);
  for (size_t b = 0; b < unit.shards.size(); ++b) {
    const FlatBuffer& buffer = unit.layout.buffers[b];
    const Shard& shard = unit.shards[b];
    backend.communicator().all_gather(
        *gathers,
        Tensor::vector(slot.memory.get() + buffer.weight_offset, buffer.dtype, buffer.size),
        shard.cast ? shard.cast : shard.master, unit.name());
  }
  slot.filled->record(*gathers);
  slot.content = unit.id;
  slot.compute_has_waited = false;
}

// Gathers in the order of need, up to the first unit whose home is held or is needed sooner.
void Runtime::State::prefetch() {
  if (alone) return;
  const auto upcoming = order.upcoming();
  for (auto visit = upcoming.begin(); visit != upcoming.end(); ++visit) {
    Slot& slot = *weight_slots.home(visit->unit);
    if (slot.content == visit->unit) continue;
    const auto same_home = [&](Visit sooner) { return weight_slots.home(sooner.unit) == &slot; };
    if (!slot.holders.empty() || std::any_of(upcoming.begin(), visit, same_home)) return;
    gather(units[visit->unit], slot);
  }
}

void Runtime::State::prefetch(Unit& unit) {
  Slot* slot = weight_slots.home(unit.id);
  if (alone || slot == nullptr || slot->content == unit.id || !slot->holders.empty()) return;
  for (const Visit visit : order.upcoming()) {
    if (visit.unit == unit.id) break;
    if (weight_slots.home(visit.unit) == slot) return;
  }
  gather(unit, *slot);
}

void Runtime::prefetch(UnitId unit) { state_->prefetch(state_->unit(unit)); }

void Runtime::gather_ahead(UnitId id) {
  RuntimeUnit& unit = state_->unit(id);
  const bool is_early = std::ranges::count(state_->order.upcoming(), id, &Visit::unit) > 0;
  if (unit.kept || is_early) state_->prefetch(unit);
}

UnitId Runtime::slot_user(UnitId unit) const {
  const Slot* slot = state_->weight_slots.home(state_->unit(unit).id);
  return slot == nullptr || slot->holders.empty() ? kNoUnit : slot->holders.back();
}

}  // namespace flatshard

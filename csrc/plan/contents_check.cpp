// Follows which entry last wrote each byte of the slots and of the shards that are sent.
#include <spdlog/fmt/fmt.h>

#include <algorithm>
#include <optional>
#include <set>

#include "plan/checker.h"

namespace flatshard::plan {
namespace {

constexpr int64_t kNobody = -1;

// The last writer of each byte of one allocation.
class Writers {
 public:
  void assign(const Region& region, int64_t writer) {
    for (int64_t row = 0; row < region.rows; ++row) {
      const int64_t start = region.start + row * region.stride;
      const int64_t end = start + region.row_bytes;
      const int64_t after = std::prev(runs_.upper_bound(end))->second;
      runs_.erase(runs_.lower_bound(start), runs_.upper_bound(end));
      runs_[start] = writer;
      runs_[end] = after;
    }
  }

  // The first of the region's writers that is not `sound`.
  template <class Sound>
  std::optional<int64_t> find_unsound(const Region& region, Sound sound) const {
    for (int64_t row = 0; row < region.rows && region.row_bytes > 0; ++row) {
      const int64_t start = region.start + row * region.stride;
      auto run = std::prev(runs_.upper_bound(start));
      for (; run != runs_.end() && run->first < start + region.row_bytes; ++run) {
        if (!sound(run->second)) return run->second;
      }
    }
    return std::nullopt;
  }

 private:
  std::map<int64_t, int64_t> runs_{{0, kNobody}};  // By the first byte of each.
};

class ContentsCheck {
 public:
  explicit ContentsCheck(const Record& record)
      : record_(record), writers_(record.allocations.size()) {
    for (const Entry& entry : record.entries) {
      if (entry.work.action != Action::kAllGather || entry.work.traffic.channel != 0) continue;
      homes_.emplace(entry.label, entry.accesses[0].region.allocation);
    }
  }

  void visit(int64_t index) {
    const Entry& entry = record_.entries[index];
    if (entry.work.action == Action::kReduceScatter && entry.work.traffic.channel == 0) {
      check_reduction(index, entry.label, entry.accesses[0].region);
    }
    const auto& hooks = record_.scopes[entry.scope];
    const bool reduces = !hooks.empty() && hooks.back().activity == "reduce";
    for (const Access& access : entry.accesses) {
      if (!access.reads() || entry.is_collective()) continue;
      const MemoryKind kind = kind_of(access);
      // Outside the hooks, the optimizer reads a shard that lies inside its whole weights.
      const bool kept = kind == MemoryKind::kWholeWeights && record_.ranks > 1 && !hooks.empty();
      if (kind == MemoryKind::kWeightSlots || kept) check_weights(index, access);
      if (kind != MemoryKind::kGradientSlots && kind != MemoryKind::kWholeGradients) continue;
      if (!reduces) {
        check_addend(index, access);
      } else if (entry.name == std::string_view("Convert")) {  // Later ones read what has arrived.
        check_reduction(index, hooks.back().unit, access.region);
      }
    }
    for (const Access& access : entry.accesses) {
      if (access.writes() && kind_of(access) != MemoryKind::kActivations) {
        writers_[access.region.allocation].assign(access.region, index);
      }
    }
  }

 private:
  MemoryKind kind_of(const Access& access) const {
    return record_.allocations[access.region.allocation].kind;
  }

  [[noreturn]] void refuse(int64_t index, const std::string& need, int64_t writer) const {
    throw ScheduleError(
        fmt::format("on rank {}, {} {}, but {}", record_.rank, record_.describe(index), need,
                    writer == kNobody ? "nothing has written there"
                                      : "the last to write there was " + record_.describe(writer)));
  }

  // They must be those of the innermost open unit that lives in this slot, gathered since the last
  // change to its shard.
  void check_weights(int64_t index, const Access& access) const {
    const auto& hooks = record_.scopes[record_.entries[index].scope];
    const auto user = std::find_if(hooks.rbegin(), hooks.rend(), [&](const Hook& hook) {
      return homes_.contains({hook.unit, access.region.allocation});
    });
    std::optional<int64_t> changed;
    const auto wrong = writers_[access.region.allocation].find_unsound(access.region, [&](auto at) {
      if (at == kNobody || user == hooks.rend()) return false;
      const Entry& gather = record_.entries[at];
      if (gather.work.action != Action::kAllGather || gather.label != user->unit) return false;
      const Region& shard = gather.accesses[1].region;
      changed = writers_[shard.allocation].find_unsound(shard, [&](auto by) { return by <= at; });
      return !changed;
    });
    if (!wrong) return;
    if (changed) {
      refuse(index,
             fmt::format("reads as `{}` a copy of a shard that must be current", access.operand),
             *changed);
    }
    refuse(index,
           user == hooks.rend()
               ? fmt::format("reads as `{}` a slot that no open hook has lent it", access.operand)
               : fmt::format("expects the weights of {} as `{}`", user->unit, access.operand),
           *wrong);
  }

  bool is_in_backward_of(int64_t index, const std::string& unit) const {
    if (index == kNobody) return false;
    const Entry& entry = record_.entries[index];
    return !entry.is_collective() && record_.streams[entry.stream] == "compute" &&
           std::ranges::any_of(record_.scopes[entry.scope], [&](const Hook& hook) {
             return hook.activity == "backward" && hook.unit == unit;
           });
  }

  void check_addend(int64_t index, const Access& access) const {
    const auto wrong = writers_[access.region.allocation].find_unsound(access.region, [&](auto at) {
      return std::ranges::any_of(
          record_.scopes[record_.entries[index].scope],
          [&](const Hook& hook) { return is_in_backward_of(at, hook.unit); });
    });
    if (!wrong) return;
    refuse(index, fmt::format("adds to its unit's gradients as `{}`", access.operand), *wrong);
  }

  void check_reduction(int64_t index, const std::string& name, const Region& read) const {
    const auto unit = record_.gradients.find(name);
    if (unit == record_.gradients.end()) return;  // A caller's own collective.
    for (const auto& [param, start, end] : unit->second) {
      const int64_t first = std::max(start, read.start);
      const int64_t bytes = std::min(end, read.end()) - first;  // None, in another flat buffer.
      const auto wrong = writers_[read.allocation].find_unsound(
          {read.allocation, first, bytes}, [&](auto at) { return is_in_backward_of(at, name); });
      if (wrong) refuse(index, "expects the gradient of " + param, *wrong);
    }
  }

  const Record& record_;
  std::vector<Writers> writers_;                 // By allocation.
  std::set<std::pair<std::string, int>> homes_;  // A unit, and an allocation.
};

}  // namespace

void check_contents(const Record& record) {
  ContentsCheck check(record);
  for (int64_t index = 0; index < std::ssize(record.entries); ++index) check.visit(index);
}

}  // namespace flatshard::plan

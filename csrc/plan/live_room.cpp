#include "plan/live_room.h"

#include <algorithm>
#include <numeric>

#include "core/fail.h"
#include "core/readable.h"

namespace flatshard::plan {
namespace {

constexpr int64_t kFinestStep = int64_t{64} << 10;

std::optional<int> first_rank_short_of(Backend& backend, int64_t bytes) {
  const auto first_to_fail = [&](const auto& work) -> std::optional<int> {
    std::string failed;
    try {
      work();
    } catch (const Error&) {
      failed = "failed";
    }
    const auto all = all_gather_text(backend.group(), failed);
    const auto first = std::ranges::find(all, "failed");
    return first == all.end() ? std::nullopt : std::optional<int>(first - all.begin());
  };
  Buffer trial;  // All hold theirs at the same time, since ranks may share their memory.
  auto rank = first_to_fail([&] { trial = backend.allocate(bytes, MemoryKind::kActivations); });
  if (!rank) rank = first_to_fail([&] { backend.check_memory(); });
  first_to_fail([&] { trial.reset(); });
  return rank;
}

}  // namespace

FoundRoom find_room(Backend& backend, int64_t limit) {
  FoundRoom found;
  int64_t too_much = limit;
  for (int64_t tried = limit;; tried = std::midpoint(found.bytes, too_much)) {
    if (const auto rank = first_rank_short_of(backend, tried)) {
      too_much = tried;
      found.tightest_rank = *rank;
    } else {
      found.bytes = tried;
    }
    if (too_much - found.bytes <= std::max(found.bytes / 256, kFinestStep)) return found;
  }
}

TrainOptions fit_to_device(Backend& backend, Device device, Job job) {
  ProcessGroup& group = backend.group();
  const bool automatic = std::exchange(job.options.recompute_auto, false);
  if (automatic) job.options.recompute = 0;
  Footprint need;
  agree(group, [&] { need = footprint_of(job, device); });
  // Ranks that were given other options must still try the same sizes, to be told so later.
  const int64_t mine = need.total();
  std::vector<int64_t> needs(group.size());
  group.all_gather(as_bytes(std::span(&mine, 1)), as_writable_bytes(std::span(needs)));
  const FoundRoom free = find_room(backend, std::ranges::max(needs));
  const Room room{device, free.bytes};
  agree(group, [&] {
    if (mine <= room.bytes) return;
    if (const auto found = automatic ? with_fewest_recomputed(job, room) : std::nullopt) {
      job = *found;
      return;
    }
    const int64_t sharers = device == Device::kCpu ? std::ssize(group.node_ranks()) : 1;
    fail(
        "{} does not fit in memory: it needs {} a rank{}, and rank {} has room for {} (needed: {}, "
        "{}workspace {}). {}",
        job.options.model, readable_bytes(mine),
        sharers > 1 ? fmt::format(", which is {} on this host", readable_bytes(mine * sharers))
                    : "",
        free.tightest_rank, readable_bytes(room.bytes), memory_by_kind(need.use),
        need.host > 0 ? fmt::format("checkpoints and batches {}, ", readable_bytes(need.host)) : "",
        readable_bytes(need.workspace), suggest_fit(job, room));
  });
  return job.options;
}

}  // namespace flatshard::plan

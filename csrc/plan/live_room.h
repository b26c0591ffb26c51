// How much memory a live device has, and the job fitted into it.
#pragma once

#include "plan/fit.h"

namespace flatshard::plan {

struct FoundRoom {
  int64_t bytes = 0;
  int tightest_rank = 0;
};
// The most, up to `limit`, that every rank can allocate at once, to within a 256th. Every rank
// calls it together. It tries, so the back end's `peak_bytes` means nothing afterwards.
FoundRoom find_room(Backend& backend, int64_t limit);

// The options with `--recompute auto` settled. Every rank calls it together, and gets a JobError
// if the job cannot fit.
TrainOptions fit_to_device(Backend& backend, Device device, Job job);

}  // namespace flatshard::plan

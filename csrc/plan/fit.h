// Whether a job fits in a rank's memory, and what to change if it does not.
#pragma once

#include <optional>
#include <string>

#include "plan/rehearsal.h"

namespace flatshard::plan {

struct Footprint {
  MemoryUse use;          // Exact.
  int64_t host = 0;       // That part of the host's buffers which takes from the same memory.
  int64_t workspace = 0;  // An allowance: the kernels' scratch, and the allocator's rounding.

  int64_t total() const { return use.peak_bytes + host + workspace; }
};

// `device` is not kAuto.
Footprint footprint_of(const Job& job, Device device);

// The memory that a footprint may take.
struct Room {
  Device device = Device::kCpu;
  int64_t bytes = 0;

  bool holds(const Job& job) const { return footprint_of(job, device).total() <= bytes; }
};

// The job with the fewest recomputed layers that fit, from `least` up.
std::optional<Job> with_fewest_recomputed(Job job, Room room, int64_t least = 0);

// A sentence that names the nearest setting that fits, for a job that does not.
std::string suggest_fit(const Job& job, Room room);

// "master weights 1.00 GiB, gradients ...", without the host's.
std::string memory_by_kind(const MemoryUse& use);

}  // namespace flatshard::plan

// Gives a record its times on some hardware.
#pragma once

#include "plan/hardware.h"
#include "plan/record.h"

namespace flatshard::plan {

struct Interval {
  double start = 0;  // Seconds.
  double end = 0;
};

// How long the work takes with the device to itself, while `node_ranks` ranks of its node do alike.
double seconds_for(const Work& work, const Hardware& hardware, int node_ranks);

// This rank's share of what a collective sends from its node to others.
double network_bytes_of(const Work& work, Device device);

// When each entry runs. All ranks are taken to keep in step, and the host to stay ahead of them.
std::vector<Interval> simulate(const Record& record, const Hardware& hardware);

}  // namespace flatshard::plan

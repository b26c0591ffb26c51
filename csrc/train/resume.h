// Finding the checkpoint to go on from, and making sure that it is this run's.
#pragma once

#include <memory>

#include "checkpoint/reader.h"
#include "checkpoint/store.h"
#include "step/recipe.h"
#include "train/inputs.h"

namespace flatshard {

RunIdentity identify_run(const TrainOptions& options, const Inputs& inputs, const BatchPlan& plan);

// Every rank calls it together. Throws unless all have found the same model, data and options.
void check_same_on_all_ranks(ProcessGroup& group, const RunIdentity& run,
                             const TrainOptions& options);

// Whether a score in the metrics, from the job that saved `before`, is of other data than today's.
bool has_other_eval_data(const RunIdentity& before, const RunIdentity& now);

// The newest whole checkpoint, or null if the run never finished one. Every rank calls it
// together. It throws if all are damaged or if the run is another, and then changes nothing on
// disk.
std::unique_ptr<CheckpointReader> find_checkpoint(ProcessGroup& group, const CheckpointStore& store,
                                                  const RunIdentity& run,
                                                  const std::vector<SavedTensor>& tensors,
                                                  int64_t last_step);

}  // namespace flatshard

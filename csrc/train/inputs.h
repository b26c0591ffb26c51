// Everything that a run reads, opened and checked before anything is allocated or written.
#pragma once

#include <optional>

#include "flatshard/train.h"
#include "io/model_reader.h"
#include "io/model_source.h"
#include "io/token_data.h"
#include "io/training_data.h"

namespace flatshard {

struct Inputs {
  static constexpr const char* kNoDocMask = "off";

  // Waits for no other rank. Each scans its share of the tokens.
  Inputs(const TrainOptions& options, int rank, int ranks);

  void warn(const TrainOptions& options) const;
  // Throws unless the model's folder, if it is to be loaded, has exactly these parameters.
  void check_weights(const Runtime& runtime) const;
  // From the model's folder, or from the seed. Waits for no other rank.
  void set_weights(Runtime& runtime, uint64_t seed) const;

  ModelSource model;
  std::optional<ModelReader> weights;
  TrainingData data;
  std::optional<TokenData> eval_data;
  std::string doc_mask = kNoDocMask;  // Where documents end. Checkpoints store it.

 private:
  void find_documents(const TrainOptions& options, int rank);

  int64_t tokens_without_eos_ = 0;  // If a look at so many found no --eos-token.
};

}  // namespace flatshard

// What a checkpoint says about itself. docs/checkpoints.md describes the format, which every later
// release must go on reading.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "flatshard/error.h"
#include "io/tensor_info.h"
#include "io/training_data.h"

namespace flatshard {

// The latest that is read. A checkpoint is written in the earliest version that can hold it.
inline constexpr int64_t kCheckpointVersion = 2;
inline constexpr const char* kManifestFile = "manifest.json";

// A checkpoint that is whole, but of a later format. It must not be passed over as damaged.
class NewerCheckpoint : public Error {
 public:
  using Error::Error;
};

// What a checkpoint holds of each parameter. A frozen one has only the first, AdamW's have the next
// two, and Muon's the last.
enum class StateKind : uint8_t { kWeight, kMean, kSquare, kMomentum };
std::string stored_name(StateKind kind, const std::string& parameter);
std::string shard_file_name(int64_t index);

// Element e, in row-major order, is in file number (offset + e) / shard_size.
struct SavedTensor {
  TensorInfo info;
  bool trainable = true;
  int64_t offset = 0;
  int64_t shard_size = 0;
  bool muon = false;  // Since version 2.
};

struct Position {
  int64_t step = 0;
  int64_t samples = 0;  // Consumed, which is all the state that the loader has.
  int64_t updates = 0;  // The steps that were not skipped.
  int64_t skipped_in_a_row = 0;
};

// What a run was started with, as text by name.
struct RunIdentity {
  std::string config_json;
  std::map<std::string, std::string> fixed;       // Cannot change when it resumes.
  std::map<std::string, std::string> adjustable;  // Can, and the change is announced.
  std::vector<DataFingerprint> data;
};

struct Manifest {
  static Manifest parse(const std::string& text, const std::string& origin);
  std::string to_json() const;

  Position position;
  RunIdentity run;
  std::vector<SavedTensor> tensors;
  int64_t files = 0;
};

}  // namespace flatshard

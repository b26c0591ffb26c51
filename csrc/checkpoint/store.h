// The folder `checkpoints/`. A checkpoint gets its name by a rename, once all of it is on disk,
// and loses it by a rename before any of it is deleted.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "checkpoint/manifest.h"

namespace flatshard {

// Inside a run's folder.
inline constexpr const char* kCheckpointsFolder = "checkpoints";
inline constexpr const char* kTokenizerFolder = "tokenizer";

class CheckpointStore {
 public:
  explicit CheckpointStore(std::filesystem::path folder) : folder_(std::move(folder)) {}

  const std::filesystem::path& folder() const { return folder_; }
  std::filesystem::path path_of(int64_t step) const;
  // Where a job writes a checkpoint. The ranks of a killed job may linger, so each job has its own.
  std::filesystem::path draft_of(int64_t step, const std::string& job) const;

  // Newest first.
  std::vector<int64_t> steps() const;
  // Whether a checkpoint was ever finished here, even if none is left.
  bool was_used() const;

  // Finishes a draft whose shard files, with these checksums, are on disk.
  void commit(const std::filesystem::path& draft, const Manifest& manifest,
              const std::vector<std::string>& checksums) const;
  void keep_newest(int64_t count) const;
  // Renames a damaged checkpoint, so that it is kept but no longer counts. Returns the new path.
  std::filesystem::path set_aside(int64_t step) const;
  // Removes what killed jobs were writing or deleting.
  void remove_drafts() const;

 private:
  std::filesystem::path folder_;
};

}  // namespace flatshard

// Reads any range of any parameter from a checkpoint, whatever number of ranks wrote it.
#pragma once

#include <filesystem>
#include <functional>
#include <map>
#include <span>

#include "checkpoint/manifest.h"
#include "io/safetensors.h"

namespace flatshard {

class CheckpointReader {
 public:
  // Reads the manifest, and checks it against its checksum.
  explicit CheckpointReader(std::filesystem::path folder);

  const std::filesystem::path& folder() const { return folder_; }
  const Manifest& manifest() const { return manifest_; }

  // Checks every `workers`-th shard file, starting with number `worker`, against its checksum.
  void verify(int64_t worker = 0, int64_t workers = 1,
              const std::function<void()>& advanced = {}) const;
  void read(StateKind kind, const std::string& parameter, int64_t first, std::span<float> values);

 private:
  void check(const std::string& name, const std::string& checksum) const;
  const StoredTensor& find(int64_t file, const std::string& name);

  std::filesystem::path folder_;
  std::string checksums_;
  Manifest manifest_;
  std::map<std::string, const SavedTensor*> tensors_;
  std::map<int64_t, std::map<std::string, StoredTensor>> headers_;  // Of the files used so far.
};

}  // namespace flatshard

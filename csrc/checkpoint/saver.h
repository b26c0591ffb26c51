// Writes checkpoints: each rank of the first replica its own file, and then rank 0 the manifest.
#pragma once

#include <future>
#include <optional>

#include "checkpoint/shard_image.h"
#include "checkpoint/store.h"

namespace flatshard {

// Every rank makes the same calls, except of `is_writing`. One checkpoint is under way at a time.
// A checkpoint that fails is removed, leaves the older ones as they were, and is a JobError.
class Saver {
 public:
  struct Options {
    int64_t keep = 2;
    // Keep a host copy of the shards, so that training goes on while it is written. Otherwise
    // `begin` writes the file itself, through a small buffer.
    bool overlap = false;
  };

  // Allocates, and waits for no other rank. The runtime and the optimizer outlive it.
  Saver(Runtime& runtime, const Optimizer& optimizer, CheckpointStore store, Options options);
  ~Saver();

  const ShardImage& image() const { return image_; }
  const CheckpointStore& store() const { return store_; }
  // Names this job's drafts, and commits the memory of the copy, which would slow the first save.
  void prepare(std::string job);

  // Between steps. When it returns, the next step may run.
  void begin(const RunIdentity& run, const Position& position);
  bool under_way() const { return manifest_.has_value(); }
  // Whether `finish` would have to wait for this rank.
  bool is_writing() const;
  // Makes the checkpoint under way whole and visible, and returns its step.
  int64_t finish();

 private:
  std::string write_file(const std::filesystem::path& path) const;

  Runtime& runtime_;
  ProcessGroup& group_;
  ShardImage image_;
  CheckpointStore store_;
  Options options_;
  std::string job_;
  Buffer memory_;
  std::span<std::byte> window_;
  std::optional<Manifest> manifest_;
  std::future<std::string> checksum_;
  std::future<void> pruning_;
};

}  // namespace flatshard

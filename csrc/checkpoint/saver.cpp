#include "checkpoint/saver.h"

#include <algorithm>
#include <chrono>
#include <utility>

#include "checkpoint/shard_file.h"
#include "core/arithmetic.h"
#include "core/fail.h"
#include "core/log.h"

namespace flatshard {
namespace {

namespace fs = std::filesystem;

constexpr int64_t kPiece = int64_t{8} << 20;

}  // namespace

Saver::Saver(Runtime& runtime, const Optimizer& optimizer, CheckpointStore store, Options options)
    : runtime_(runtime),
      group_(runtime.backend().group()),
      image_(runtime, optimizer),
      store_(std::move(store)),
      options_(options) {
  if (runtime.backend().mesh().replicas.index > 0) return;  // It writes no file.
  const int64_t size = options.overlap ? image_.size() : std::min(image_.size(), kPiece);
  memory_ = runtime.backend().allocate(size + ShardFile::kBlock, MemoryKind::kHost);
  const auto address = reinterpret_cast<intptr_t>(memory_.get());
  window_ = std::span(memory_.get() + (round_up(address, ShardFile::kBlock) - address), size);
}

Saver::~Saver() = default;  // The futures, which are its last members, wait for their threads.

void Saver::prepare(std::string job) {
  job_ = std::move(job);
  std::ranges::fill(window_, std::byte{});
}

void Saver::begin(const RunIdentity& run, const Position& position) {
  const Mesh& mesh = runtime_.backend().mesh();
  manifest_ = Manifest{position, run, image_.tensors(), mesh.shards.size()};
  const fs::path path = store_.draft_of(position.step, job_) / shard_file_name(mesh.shards.index);
  if (mesh.replicas.index > 0) {  // The first replica writes the same values.
    checksum_ = std::async(std::launch::deferred, [] { return std::string(); });
    checksum_.wait();
  } else if (options_.overlap) {
    image_.copy_out(0, window_);
    checksum_ = std::async(std::launch::async, [this, path] { return write_file(path); });
  } else {
    checksum_ = std::async(std::launch::deferred, [this, path] { return write_file(path); });
    checksum_.wait();
  }
}

std::string Saver::write_file(const fs::path& path) const {
  std::error_code ignored;  // Ranks race to create it, and the next line reports a real failure.
  fs::create_directory(path.parent_path(), ignored);
  ShardFile file(path);
  for (int64_t done = 0; done < image_.size(); done += kPiece) {
    const auto piece =
        window_.subspan(options_.overlap ? done : 0, std::min(kPiece, image_.size() - done));
    if (!options_.overlap) image_.copy_out(done, piece);
    file.append(piece);
    group_.note_progress();
  }
  return file.finish();
}

bool Saver::is_writing() const {
  return under_way() && checksum_.wait_for(std::chrono::seconds(0)) != std::future_status::ready;
}

int64_t Saver::finish() {
  const Manifest manifest = *std::exchange(manifest_, std::nullopt);
  const int64_t step = manifest.position.step;
  const fs::path draft = store_.draft_of(step, job_);
  if (pruning_.valid()) pruning_.get();
  try {
    std::string checksum;
    agree(group_, [&] { checksum = checksum_.get(); });
    const auto by_rank = all_gather_text(group_, checksum);
    std::vector<std::string> checksums;
    for (const int rank : runtime_.backend().mesh().shards.ranks)
      checksums.push_back(by_rank[rank]);
    agree(group_, [&] {
      if (group_.rank() == 0) store_.commit(draft, manifest, checksums);
    });
  } catch (const JobError& error) {
    if (group_.rank() == 0) store_.remove_drafts();
    agree(group_, [] {});  // Or the next draft could be removed with this one.
    throw JobError(fmt::format("the checkpoint of step {} was not saved: {}", step, error.what()));
  }
  if (group_.rank() != 0) return step;
  pruning_ = std::async(std::launch::async, [this] {  // Deleting large files can take seconds.
    try {
      store_.keep_newest(options_.keep);
    } catch (const std::exception& error) {
      logger().warn("an old checkpoint was not deleted: {}", error.what());
    }
  });
  return step;
}

}  // namespace flatshard

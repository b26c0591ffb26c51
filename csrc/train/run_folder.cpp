#include "train/run_folder.h"

#include <algorithm>
#include <cmath>
#include <random>

#include "checkpoint/shard_image.h"
#include "checkpoint/store.h"
#include "core/fail.h"
#include "core/log.h"
#include "core/readable.h"
#include "io/file.h"
#include "io/model_writer.h"

namespace flatshard {
namespace {

namespace fs = std::filesystem;

constexpr const char* kLockFile = "lock";
constexpr const char* kMetricsFile = "metrics.jsonl";
constexpr const char* kStopFile = "STOP";

// Renames `path` to `name` beside it, or to the first free name like it.
fs::path move_aside(const fs::path& path, const std::string& name) {
  fs::path target = path.parent_path() / name;
  for (int n = 2; fs::exists(target); ++n)
    target = path.parent_path() / fmt::format("{}.{}", name, n);
  fs::rename(path, target);
  return target;
}

// A run cleans up in its folder, so one that merely has a `checkpoints` must not pass for a run's.
bool holds_run(const fs::path& path) {
  const CheckpointStore store(path / kCheckpointsFolder);
  if (!fs::is_directory(store.folder())) return false;
  if (store.was_used() || !store.steps().empty() || RunLock::was_taken(path / kLockFile))
    return true;
  // All that a job leaves if it is killed while it takes the folder.
  return std::all_of(fs::directory_iterator(path), {}, [](const fs::directory_entry& entry) {
    const fs::path name = entry.path().filename();
    return (name == kCheckpointsFolder || name == kLockFile) && fs::is_empty(entry);
  });
}

}  // namespace

void RunFolder::check_usable(const fs::path& path) {
  std::error_code error;
  if (!fs::exists(path, error)) return;
  if (fs::is_directory(path, error) && (fs::is_empty(path, error) || holds_run(path))) return;
  fail("--out {} already exists, and is neither empty nor a run with its {}/; choose another",
       path.string(), kCheckpointsFolder);
}

RunFolder::RunFolder(fs::path path, ProcessGroup& group) : path_(std::move(path)), group_(group) {
  job_ = all_gather_text(group, fmt::format("{:08x}", std::random_device()())).front();
  try {
    agree(group, [&] {
      if (group.rank() == 0) claim();
    });
    agree(group, [&] {
      const fs::path lock = path_ / kLockFile;
      if (!fs::exists(lock) || File::open(lock).read_prefix(1000).find(job_) == std::string::npos) {
        fail(
            "--out {} is not the folder that rank 0 sees; all ranks use the checkpoints, so it "
            "must be on a shared file system",
            path_.string());
      }
    });
  } catch (const JobError&) {
    abandon();
    throw;
  }
}

RunFolder::~RunFolder() { abandon(); }

void RunFolder::claim() {
  check_usable(path_);
  std::error_code error;
  created_ = fs::create_directories(path_, error);
  if (!error) is_new_ = fs::create_directory(path_ / kCheckpointsFolder, error);
  if (error) fail("cannot create --out {}: {}", path_.string(), error.message());
  lock_.emplace(path_ / kLockFile, job_);
}

void RunFolder::abandon() noexcept {
  if (!lock_ || !is_new_ || metrics_) return;
  std::error_code error;  // Each of these goes only if it is empty.
  fs::remove(path_ / kLockFile, error);
  fs::remove(path_ / kCheckpointsFolder, error);
  if (created_) fs::remove(path_, error);
}

void RunFolder::check_room(int64_t bytes) const {
  std::error_code error;
  const fs::space_info space = fs::space(path_, error);
  // Some network file systems report no size at all.
  if (lock_ && !error && space.capacity > 0 && std::cmp_less(space.available, bytes)) {
    fail("--out {} has {} free, but a checkpoint and the trained model will take {}",
         path_.string(), readable_bytes(static_cast<int64_t>(space.available)),
         readable_bytes(bytes));
  }
}

bool RunFolder::has_model() const { return lock_ && fs::exists(model_path()); }

void RunFolder::begin(int64_t step, bool goes_on, const ModelSource& source) {
  if (!lock_) return;
  fs::remove_all(model_path() += ".partial");  // It can be made again from the checkpoint.
  if (goes_on && has_model()) {
    logger().info("the model that this run finished with before is now {}",
                  move_aside(model_path(), "model-earlier").string());
  }
  const fs::path metrics = path_ / kMetricsFile;
  if (step == 0 && fs::exists(metrics) && !fs::is_empty(metrics)) {
    logger().warn(
        "an earlier job in {} ended before its first checkpoint, so training starts "
        "again; its metrics are in {}",
        path_.string(), move_aside(metrics, "metrics-abandoned.jsonl").string());
  }
  if (step == 0) {
    fs::remove_all(path_ / kTokenizerFolder);
    if (source.folder) copy_tokenizer_files(*source.folder, path_ / kTokenizerFolder);
  }
  metrics_.emplace(metrics, step);
  sync_folder(path_);
}

bool RunFolder::has_stop_file() const {
  std::error_code error;
  return lock_ && fs::exists(path_ / kStopFile, error);
}

void RunFolder::remove_stop_file() const {
  std::error_code error;
  if (lock_) fs::remove(path_ / kStopFile, error);
}

void RunFolder::save_model(Runtime& runtime, const ModelSource& source) const {
  std::optional<ModelWriter> writer;
  agree(group_, [&] {
    if (!lock_) return;
    std::vector<TensorInfo> tensors;
    for (const SavedTensor& tensor : saved_tensors(runtime)) tensors.push_back(tensor.info);
    ModelSource kept = source;  // The folder that the run began from may be gone by now.
    kept.folder = path_ / kTokenizerFolder;
    writer.emplace(model_path(), kept, std::move(tensors));
  });
  collect_weights(runtime, [&](const ParamSpec& param, int64_t, std::span<float> values) {
    if (!std::ranges::all_of(values, [](float value) { return std::isfinite(value); })) {
      fail("training diverged: {} is not finite, so no model was written", param.name);
    }
    writer->append(values);
  });
  agree(group_, [&] {
    if (writer) writer->finish();
  });
}

}  // namespace flatshard

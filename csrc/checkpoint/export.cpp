#include "checkpoint/export.h"

#include <algorithm>
#include <cmath>
#include <memory>

#include "checkpoint/reader.h"
#include "checkpoint/store.h"
#include "core/fail.h"
#include "core/log.h"
#include "io/config_json.h"
#include "io/model_writer.h"

namespace flatshard {
namespace {

namespace fs = std::filesystem;

// Newest first.
std::vector<fs::path> candidates(const ExportOptions& options) {
  if (fs::exists(options.run / kManifestFile)) {
    if (options.step)
      fail("--step has no effect, since {} is one checkpoint", options.run.string());
    return {options.run};
  }
  if (!fs::is_directory(options.run / kCheckpointsFolder)) {
    fail("{} is neither a run, with {}/, nor a checkpoint, with {}", options.run.string(),
         kCheckpointsFolder, kManifestFile);
  }
  const CheckpointStore store(options.run / kCheckpointsFolder);
  std::vector<fs::path> paths;
  std::string steps;
  for (const int64_t step : store.steps()) {
    if (options.step.value_or(step) == step) paths.push_back(store.path_of(step));
    steps += fmt::format("{}{}", steps.empty() ? "" : ", ", step);
  }
  if (steps.empty()) fail("{} has no checkpoint yet", options.run.string());
  if (paths.empty()) {
    fail("{} has no checkpoint of step {}, only of {}", options.run.string(), *options.step, steps);
  }
  return paths;
}

std::unique_ptr<CheckpointReader> open_newest_whole(const std::vector<fs::path>& paths) {
  for (size_t i = 0;; ++i) {
    try {
      auto reader = std::make_unique<CheckpointReader>(paths[i]);
      reader->verify();
      return reader;
    } catch (const NewerCheckpoint&) {
      throw;
    } catch (const Error& error) {
      if (i + 1 == paths.size()) fail("there is no whole checkpoint to export: {}", error.what());
      logger().warn("passing over a damaged checkpoint: {}", error.what());
    }
  }
}

}  // namespace

void export_checkpoint(const ExportOptions& options) {
  if (options.run.empty()) fail("name the run to export: flatshard export RUN_DIR --to DIR");
  if (options.to.empty()) fail("--to is required: a new folder for the model");
  if (options.max_file_bytes < 1)
    fail("--max-file-bytes is {}, but must be at least 1", options.max_file_bytes);
  const auto reader = open_newest_whole(candidates(options));
  const Manifest& manifest = reader->manifest();
  ModelSource source{reader->folder(),
                     parse_config_json(manifest.run.config_json, reader->folder() / kManifestFile),
                     manifest.run.config_json,
                     {}};
  const fs::path tokenizer =
      fs::canonical(reader->folder()).parent_path().parent_path() / kTokenizerFolder;
  if (fs::is_directory(tokenizer)) source.folder = tokenizer;

  std::vector<TensorInfo> tensors;
  tensors.reserve(manifest.tensors.size());
  for (const SavedTensor& tensor : manifest.tensors) tensors.push_back(tensor.info);
  ModelWriter writer(options.to, source, tensors, options.max_file_bytes, options.dtype);
  std::vector<float> buffer(1 << 20);
  for (const TensorInfo& tensor : tensors) {
    for (int64_t done = 0; done < tensor.size(); done += std::ssize(buffer)) {
      const auto piece =
          std::span(buffer).first(std::min(std::ssize(buffer), tensor.size() - done));
      reader->read(StateKind::kWeight, tensor.name, done, piece);
      if (!std::ranges::all_of(piece, [](float value) { return std::isfinite(value); })) {
        fail("training had diverged by step {}: {} is not finite; export an earlier --step",
             manifest.position.step, tensor.name);
      }
      writer.append(piece);
    }
  }
  writer.finish();
  logger().info("step {} is in {}, in {}, {} tokenizer files", manifest.position.step,
                options.to.string(), name_of(options.dtype), source.folder ? "with" : "without");
}

}  // namespace flatshard

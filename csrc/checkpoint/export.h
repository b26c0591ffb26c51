// `flatshard export`: a checkpoint as a Hugging Face folder.
#pragma once

#include <filesystem>
#include <optional>

#include "flatshard/tensor.h"

namespace flatshard {

struct ExportOptions {
  std::filesystem::path run;  // A run's folder, or one checkpoint's.
  std::filesystem::path to;
  std::optional<int64_t> step;  // The newest whole one, unless given.
  DType dtype = DType::kF32;
  int64_t max_file_bytes = 5'000'000'000;
};

// On one process, in a few megabytes of memory.
void export_checkpoint(const ExportOptions& options);

}  // namespace flatshard

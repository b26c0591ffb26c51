#include "checkpoint/reader.h"

#include <algorithm>

#include "checkpoint/checksum.h"
#include "core/fail.h"
#include "io/file.h"

namespace flatshard {
namespace {

constexpr int64_t kMaxTextBytes = int64_t{64} << 20;

}  // namespace

CheckpointReader::CheckpointReader(std::filesystem::path folder)
    : folder_(std::move(folder)),
      checksums_(read_text_file(folder_ / kChecksumsFile, kMaxTextBytes)) {
  const std::string text = read_text_file(folder_ / kManifestFile, kMaxTextBytes);
  check(kManifestFile, checksum_of_text(text));
  manifest_ = Manifest::parse(text, folder_ / kManifestFile);
  for (const SavedTensor& tensor : manifest_.tensors) tensors_[tensor.info.name] = &tensor;
}

void CheckpointReader::check(const std::string& name, const std::string& checksum) const {
  if (checksums_.find(checksum_line(name, checksum)) != std::string::npos) return;
  fail("{} does not match its checksum in {}", (folder_ / name).string(), kChecksumsFile);
}

void CheckpointReader::verify(int64_t worker, int64_t workers,
                              const std::function<void()>& advanced) const {
  for (int64_t file = worker; file < manifest_.files; file += workers) {
    const std::string name = shard_file_name(file);
    list_safetensors(folder_ / name);  // It says so if the file is cut, and says it sooner.
    check(name, checksum_of_file(folder_ / name, advanced));
  }
}

const StoredTensor& CheckpointReader::find(int64_t file, const std::string& name) {
  auto& header = headers_[file];
  if (header.empty()) {
    for (StoredTensor& tensor : list_safetensors(folder_ / shard_file_name(file))) {
      header.emplace(tensor.info.name, tensor);
    }
  }
  const auto found = header.find(name);
  if (found == header.end()) fail("{} lacks {}", (folder_ / shard_file_name(file)).string(), name);
  return found->second;
}

void CheckpointReader::read(StateKind kind, const std::string& parameter, int64_t first,
                            std::span<float> values) {
  const auto found = tensors_.find(parameter);
  if (found == tensors_.end()) fail("{} has no parameter {}", folder_.string(), parameter);
  const SavedTensor& tensor = *found->second;
  for (int64_t at = tensor.offset + first; !values.empty();) {
    const int64_t file = at / tensor.shard_size;
    const int64_t piece_start = std::max(tensor.offset, file * tensor.shard_size);
    const int64_t count = std::min(std::ssize(values), (file + 1) * tensor.shard_size - at);
    find(file, stored_name(kind, parameter)).read(at - piece_start, values.first(count));
    values = values.subspan(count);
    at += count;
  }
}

}  // namespace flatshard

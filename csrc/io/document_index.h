// Where documents end, as the index beside a token file has it.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <span>

#include "io/file.h"

namespace flatshard {

// A plain value: the file is opened for each call, and only the entries needed are read. Both
// calls throw on ends that are out of order or beyond the tokens. Thread-safe.
struct DocumentIndex {
  // Megatron's entries are not counts of tokens, but numbers in a list of byte offsets.
  struct Sequences {
    int64_t offset = 0;  // Of that list in the file.
    int64_t count = 0;
    int64_t token_bytes = 0;
  };

  std::filesystem::path path;
  int64_t offset = 0;  // Of the first document's entry, an int64.
  int64_t documents = 0;
  int64_t tokens = 0;
  std::optional<Sequences> sequences = std::nullopt;

  // Sets ends[i] to whether token `first` + i is the last of a document, or of the file.
  void mark_ends(int64_t first, std::span<uint8_t> ends) const;
  // Of a bounded sample of the ends, so the same in both formats. Checkpoints store it.
  uint64_t hash() const;

 private:
  // The count of tokens up to a document's end, which must be at least `least`.
  int64_t end_of(const File& file, int64_t document, int64_t least) const;
};

}  // namespace flatshard

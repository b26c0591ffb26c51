#include "io/document_index.h"

#include <algorithm>

#include "core/fail.h"
#include "io/spread.h"

namespace flatshard {

int64_t DocumentIndex::end_of(const File& file, int64_t document, int64_t least) const {
  auto end = file.read_value<int64_t>(offset + 8 * document);
  if (sequences) {
    if (end < 0 || end > sequences->count) {
      fail("{} is damaged: document {} ends before sequence {}, but there are {}", path.string(),
           document, end, sequences->count);
    }
    end = end == sequences->count
              ? tokens
              : file.read_value<int64_t>(sequences->offset + 8 * end) / sequences->token_bytes;
  }
  if (end < least || end > tokens) {
    fail("{} is damaged: document {} ends at token {}, which is not between {} and {}",
         path.string(), document, end, least, tokens);
  }
  return end;
}

void DocumentIndex::mark_ends(int64_t first, std::span<uint8_t> ends) const {
  const File file = File::open(path);
  int64_t document = 0;  // The first that ends after `first` tokens.
  int64_t end = 0;       // Of the one before.
  for (int64_t beyond = documents; document < beyond;) {
    const int64_t middle = document + (beyond - document) / 2;
    if (const int64_t found = end_of(file, middle, end); found <= first) {
      document = middle + 1;
      end = found;
    } else {
      beyond = middle;
    }
  }
  std::ranges::fill(ends, 0);
  const int64_t last = first + std::ssize(ends);
  for (; document < documents; ++document) {
    end = end_of(file, document, end);
    if (end > last) break;
    if (end > first) ends[end - first - 1] = 1;
  }
  // An end that is too high hides those after it, unless the next is seen to be lower.
  if (document + 1 < documents) end_of(file, document + 1, end);
  if (last == tokens && !ends.empty()) ends.back() = 1;
}

// 64-bit FNV-1a, an end at a time.
uint64_t DocumentIndex::hash() const {
  const File file = File::open(path);
  uint64_t hash = 0xCBF29CE484222325 ^ static_cast<uint64_t>(documents);
  int64_t end = 0;
  for (const auto [first, count] : spread_blocks(documents, 8, 32)) {
    for (int64_t document = first; document < first + count; ++document) {
      end = end_of(file, document, end);
      hash = (hash ^ static_cast<uint64_t>(end)) * 0x100000001B3;
    }
  }
  return hash;
}

}  // namespace flatshard

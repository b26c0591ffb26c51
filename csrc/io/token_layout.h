// Where a file keeps its tokens: all that differs between the formats of training data.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "io/document_index.h"
#include "io/file.h"

namespace flatshard {

struct TokenLayout {
  std::string_view format;  // Its name in messages.
  int64_t offset = 0;       // Bytes before the first token.
  int64_t count = 0;
  int64_t width = 1;  // Bytes a token: 1, 2, 4 or 8.
  bool is_signed = false;
  bool big_endian = false;
  bool text = false;
  std::vector<std::string> warnings = {};
  std::optional<DocumentIndex> documents = std::nullopt;
};

// Tells the format by content and then by the files beside it, reading a bounded part of each.
// `token_bytes` is --token-dtype, which gives a raw file's width and must agree with any other's.
TokenLayout find_token_layout(const File& file, std::optional<int> token_bytes);

}  // namespace flatshard

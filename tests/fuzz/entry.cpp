// Compiled once for each target, whose name is FUZZ_TARGET.
#include <cstddef>
#include <cstdint>
#include <string_view>

#include "flatshard/error.h"

namespace flatshard::fuzz {
void FUZZ_TARGET(std::string_view input);
}

// A refusal is a right answer. Any other exception is a finding.
// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer looks for this name.
extern "C" int LLVMFuzzerTestOneInput(const uint8_t* data, size_t size) {
  try {
    flatshard::fuzz::FUZZ_TARGET({reinterpret_cast<const char*>(data), size});
  } catch (const flatshard::Error&) {
    return 0;
  }
  return 0;
}

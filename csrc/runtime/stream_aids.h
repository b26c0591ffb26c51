// What the runtime and Muon both do to their streams, beside the work itself.
#pragma once

#include <optional>

#include "flatshard/backend.h"
#include "flatshard/random.h"

namespace flatshard {

// Holds streams up at random, so that a missing wait changes the result. Without a seed, never.
class RandomDelays {
 public:
  RandomDelays(std::optional<uint64_t> seed, int rank, const char* purpose) {
    if (seed) random_.emplace(*seed + rank, purpose);
  }

  void maybe(Stream& stream) {
    if (!random_) return;
    const uint64_t drawn = random_->bits(++draws_);
    if (drawn % 4 == 0) stream.delay(std::chrono::microseconds(drawn / 4 % 4000));
  }

 private:
  std::optional<Random> random_;
  uint64_t draws_ = 0;
};

// `exposed_ms`, unless it is absent, grows by the time that `wait` holds the stream up.
template <class Wait>
void count_wait(Kernels& kernels, Stream& stream, Tensor exposed_ms, Wait wait) {
  if (exposed_ms) kernels.launch(stream, op::Clock{exposed_ms, -1});
  wait();
  if (exposed_ms) kernels.launch(stream, op::Clock{exposed_ms, +1});
}

}  // namespace flatshard

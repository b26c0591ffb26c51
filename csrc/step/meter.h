// Brings a step's figures from the device a step late, so that the host never holds it up.
#pragma once

#include <array>

#include "flatshard/optimizer.h"

namespace flatshard {

struct Reading {
  ExactSum loss_sum;
  double elapsed_ms = 0;  // Since the reading before, on the device's clock.
  double exposed_ms = 0;
  op::AdamWState optimizer;
};

class Meter {
 public:
  Meter(Runtime& runtime, const Optimizer& optimizer);

  // Where the model adds up its losses.
  Tensor loss_sum() const { return loss_sum_; }
  // Queues a reading, and starts the sums afresh. At most two may be outstanding.
  void take();
  // Waits for the oldest outstanding reading.
  Reading next();

 private:
  Runtime& runtime_;
  Tensor optimizer_state_;
  TensorStore store_;
  Tensor loss_sum_;
  Tensor clock_;
  Tensor host_;  // A Reading a row, with the clock's value for `elapsed_ms`.
  std::array<std::unique_ptr<Event>, 2> arrived_;
  int64_t taken_ = 0;
  int64_t read_ = 0;
  double last_clock_ = 0;
};

}  // namespace flatshard

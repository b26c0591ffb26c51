// Moves values of any dtype between the host and a device.
#pragma once

#include <span>
#include <vector>

#include "flatshard/backend.h"

namespace flatshard::doctor {

using Values = std::vector<double>;

// Tensors on a device, and the stream that works on them. Each transfer waits for the stream.
class HostLink {
 public:
  HostLink(Backend& backend, Stream& stream)
      : backend_(backend), stream_(stream), store_(backend) {}
  HostLink(const HostLink&) = delete;
  HostLink& operator=(const HostLink&) = delete;
  ~HostLink();

  Tensor make(DType dtype, int64_t rows, int64_t cols, MemoryKind kind = MemoryKind::kActivations) {
    return store_.make(kind, dtype, rows, cols);
  }
  // The tensor is contiguous.
  void write(Tensor tensor, std::span<const double> values);
  Values read(Tensor tensor);

 private:
  std::byte* staging(int64_t bytes);

  Backend& backend_;
  Stream& stream_;
  TensorStore store_;
  Buffer staging_;
};

// Element `index` of memory that the host may touch.
double load(const void* data, DType dtype, int64_t index);
void store(void* data, DType dtype, int64_t index, double value);

}  // namespace flatshard::doctor

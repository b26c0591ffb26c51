// The CPU back end, with a place to plant a fault in each kernel and each collective.
#pragma once

#include <functional>
#include <map>

#include "flatshard/cpu.h"

namespace flatshard::test {

class FaultyBackend final : public Backend, Kernels, Communicator {
 public:
  explicit FaultyBackend(ProcessGroup& group) : Backend(group), real_(make_cpu_backend(group)) {}

  // Gives the operations that run in the place of one.
  std::function<std::vector<Operation>(const Operation&)> rewrite = [](const Operation& operation) {
    return std::vector{operation};
  };
  // The collective of this name has the last element of its result overwritten.
  std::string spoiled_collective;

  std::string describe() const override { return "faulty " + real_->describe(); }
  std::unique_ptr<Stream> make_stream(StreamRole role) override { return real_->make_stream(role); }
  std::unique_ptr<Event> make_event(std::string_view name) override {
    return real_->make_event(name);
  }
  Kernels& kernels() override { return *this; }
  Communicator& communicator() override { return *this; }

 private:
  std::byte* obtain(int64_t bytes, MemoryKind kind) override {
    Buffer buffer = real_->allocate(bytes, kind);
    std::byte* data = buffer.get();
    buffers_.emplace(data, std::move(buffer));
    return data;
  }
  void release(std::byte* data, int64_t /*bytes*/, MemoryKind /*kind*/) noexcept override {
    buffers_.erase(data);
  }

  void run(Stream& stream, const Operation& operation) override {
    for (const Operation& each : rewrite(operation)) real_->kernels().launch(stream, each);
  }

  void all_gather(Stream& stream, Tensor whole, Tensor shard, const char* label) override {
    real_->communicator().all_gather(stream, whole, shard, label);
    spoil("all-gather", stream, whole);
  }
  void reduce_scatter(Stream& stream, Tensor shard, Tensor whole, bool accumulate,
                      const char* label) override {
    real_->communicator().reduce_scatter(stream, shard, whole, accumulate, label);
    spoil("reduce-scatter", stream, shard);
  }
  void exchange(Stream& stream, std::span<const Transfer> sends, std::span<const Transfer> receives,
                const char* label) override {
    real_->communicator().exchange(stream, sends, receives, label);
    spoil("exchange", stream, receives.back().rows);
  }
  void all_reduce(Stream& stream, Tensor values, const char* label) override {
    real_->communicator().all_reduce(stream, values, label);
    spoil("all-reduce", stream, values);
  }
  void spoil(std::string_view collective, Stream& stream, Tensor result) const {
    if (collective != spoiled_collective) return;
    const Tensor last = result.slice_flat(result.size() - 1, 1);
    stream.fill(last.data, 0x11, last.bytes());
  }

  std::unique_ptr<Backend> real_;
  std::map<std::byte*, Buffer> buffers_;
};

}  // namespace flatshard::test

#include "runtime/runtime_test.h"

#include <map>

#include "support/thread_group.h"

namespace flatshard::test {
namespace {

class IgnoredEvent final : public Event {
 public:
  void record(Stream& /*stream*/) override {}
  void block(Stream& /*stream*/) override {}
  void synchronize() override {}
};

class SpyingBackend final : public Backend, Communicator {
 public:
  SpyingBackend(Backend& real, Spy& spy)
      : Backend(real.group(), real.mesh()), real_(real), spy_(spy) {}

  std::string describe() const override { return real_.describe(); }
  std::unique_ptr<Stream> make_stream(StreamRole role) override { return real_.make_stream(role); }
  std::unique_ptr<Event> make_event(std::string_view name) override {
    return name == spy_.ignored_event ? std::make_unique<IgnoredEvent>() : real_.make_event(name);
  }
  Kernels& kernels() override { return real_.kernels(); }
  Communicator& communicator() override { return *this; }
  Communicator& replica_communicator() override { return real_.replica_communicator(); }

 private:
  std::byte* obtain(int64_t bytes, MemoryKind kind) override {
    Buffer buffer = real_.allocate(bytes, kind);
    std::byte* data = buffer.get();
    buffers_[data] = std::move(buffer);
    return data;
  }
  void release(std::byte* data, int64_t /*bytes*/, MemoryKind /*kind*/) noexcept override {
    buffers_.erase(data);
  }

  void all_gather(Stream& stream, Tensor whole, Tensor shard, const char* label) override {
    spy_.calls.push_back(std::string("gather ") + label);
    real_.communicator().all_gather(stream, whole, shard, label);
  }
  void reduce_scatter(Stream& stream, Tensor shard, Tensor whole, bool accumulate,
                      const char* label) override {
    spy_.calls.push_back(std::string("reduce ") + label);
    real_.communicator().reduce_scatter(stream, shard, whole, accumulate, label);
  }
  void exchange(Stream& stream, std::span<const Transfer> sends, std::span<const Transfer> receives,
                const char* label) override {
    real_.communicator().exchange(stream, sends, receives, label);
  }
  void all_reduce(Stream& stream, Tensor values, const char* label) override {
    real_.communicator().all_reduce(stream, values, label);
  }

  Backend& real_;
  Spy& spy_;
  std::map<std::byte*, Buffer> buffers_;
};

}  // namespace

void RuntimeTest::on_ranks(const Ranks& ranks, const std::function<void(Backend&, Spy&)>& body,
                           bool reproducible) const {
  const auto count = static_cast<int>(ranks.hosts.size());
  if (count > GetParam().max_ranks) return;
  run_ranks({count, GetParam().shared_memory, ranks.hosts}, [&](ProcessGroup& group) {
    const Mesh mesh = Mesh::by_node(ranks.hosts, group.rank(), ranks.replicas);
    const auto real = GetParam().make(group, {reproducible, mesh});
    Spy spy;
    SpyingBackend backend(*real, spy);
    body(backend, spy);
  });
}

RUN_ON_DEVICES(RuntimeTest, runtime_devices);
RUN_ON_DEVICES(ShardedTest, runtime_devices);

}  // namespace flatshard::test

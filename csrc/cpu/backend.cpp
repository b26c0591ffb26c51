#include <sched.h>

#include <array>

#include "core/fail.h"
#include "core/log.h"
#include "core/readable.h"
#include "cpu/communicator.h"
#include "cpu/matmul.h"
#include "flatshard/cpu.h"

namespace flatshard {
namespace cpu {
namespace {

// Null unless this build and this CPU both have the set.
const SimdKernels* simd_kernels(InstructionSet set) {
  if (set == InstructionSet::kPortable) return &portable::kKernels;
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return nullptr;
  if (set == InstructionSet::kAvx2) return &avx2::kKernels;
  if (__builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    return &avx512::kKernels;
  }
#endif
  return nullptr;
}

InstructionSet choose_set(const CpuOptions& options) {
  if (options.instruction_set) {
    if (is_supported(*options.instruction_set)) return *options.instruction_set;
    fail("this CPU cannot run the {} kernels", name_of(*options.instruction_set));
  }
  for (const auto set : {InstructionSet::kAvx512, InstructionSet::kAvx2}) {
    if (is_supported(set)) return set;
  }
  return InstructionSet::kPortable;
}

int checked_threads(int threads) {
  if (threads < 1) fail("--threads is {}, but must be at least 1", threads);
  cpu_set_t cores;
  if (sched_getaffinity(0, sizeof cores, &cores) == 0 && threads > CPU_COUNT(&cores)) {
    logger().warn(
        "--threads {} is more than the {} core(s) that this rank may use, which is slow; give it "
        "more with `mpirun --map-by slot:PE={}`",
        threads, CPU_COUNT(&cores), threads);
  }
  return threads;
}

class CpuBackend final : public Backend, Kernels {
 public:
  CpuBackend(ProcessGroup& group, const CpuOptions& options)
      : Backend(group, options.mesh),
        threads_(checked_threads(options.threads)),
        timeout_(options.timeout),
        set_(choose_set(options)),
        simd_(*simd_kernels(set_)),
        native_bf16_(set_ == InstructionSet::kAvx512 && has_bf16_matmul()),
        node_(Node::join(group, mesh().shards, fault_, options.timeout)),
        communicator_(group, {mesh().shards, 0, node_.get()}, fault_, simd_,
                      options.compare_calls) {
    if (mesh().replicas.size() == 1) return;
    // Replicas are meant to be on different nodes, so they always send messages.
    replicas_.emplace(group, CpuCommunicator::Route{mesh().replicas, 1, nullptr}, fault_, simd_,
                      options.compare_calls);
  }

  std::string describe() const override {
    const bool one_node = std::ssize(group().node_ranks()) == group().size() && !replicas_;
    const char* transport = group().size() == 1 ? ""
                            : !node_            ? ", messages"
                            : one_node          ? ", shared memory"
                                                : ", shared memory and messages";
    return fmt::format("cpu ({}{}, {} thread{}{})", name_of(set_), native_bf16_ ? " with bf16" : "",
                       threads_, threads_ == 1 ? "" : "s", transport);
  }

  void check_memory() const override {
    const int64_t ranks = std::ssize(group().node_ranks());
    const int64_t needed = memory_use().device_bytes;
    if (const int64_t available = available_memory(); needed > available / ranks) {
      fail("it needs {} a rank, which is {} on this host, where {} is available",
           readable_bytes(needed), readable_bytes(needed * ranks), readable_bytes(available));
    }
  }

  std::unique_ptr<Stream> make_stream(StreamRole role) override {
    return std::make_unique<ThreadStream>(fault_, name_of(role),
                                          role == StreamRole::kCompute ? threads_ : 1);
  }
  std::unique_ptr<Event> make_event(std::string_view /*name*/) override {
    return std::make_unique<ThreadEvent>(fault_);
  }
  Kernels& kernels() override { return *this; }
  Communicator& communicator() override { return communicator_; }
  Communicator& replica_communicator() override {
    return replicas_ ? *replicas_ : Backend::replica_communicator();
  }

  static CpuBackend& from(Backend& backend) {
    auto* own = dynamic_cast<CpuBackend*>(&backend);
    if (own == nullptr) fail("{} is not a CPU back end", backend.describe());
    return *own;
  }
  std::unique_ptr<Stream> borrow_thread(std::function<bool()> interrupted) {
    return std::make_unique<ThreadStream>(fault_, std::move(interrupted), timeout_);
  }
  void abandon() {
    fault_.raise(std::make_exception_ptr(Error("this rank has abandoned its collectives")));
    if (node_) node_->desert();
  }

 private:
  bool is_shared(MemoryKind kind) const { return node_ && is_collective_memory(kind); }

  std::byte* obtain(int64_t bytes, MemoryKind kind) override {
    std::byte* data = is_shared(kind) ? node_->heap().allocate(bytes) : map_private(bytes);
    if (data == nullptr) {
      fail("out of memory: cannot map {} for {}, on top of {}", readable_bytes(bytes),
           name_of(kind), readable_bytes(memory_use().device_bytes));
    }
    return data;
  }

  void release(std::byte* data, int64_t bytes, MemoryKind kind) noexcept override {
    if (is_shared(kind)) {
      node_->heap().release(data);
    } else {
      unmap_private(data, bytes);
    }
  }

  void run(Stream& stream, const Operation& operation) override {
    ThreadStream::from(stream).submit([this, operation] {
      if (const auto* product = std::get_if<op::Matmul>(&operation)) {
        matmul(*product, simd_, native_bf16_);
      } else {
        simd_.run(operation);
      }
    });
  }

  int threads_;
  Node::Seconds timeout_;
  InstructionSet set_;
  const SimdKernels& simd_;
  bool native_bf16_;
  Fault fault_;
  std::unique_ptr<Node> node_;
  CpuCommunicator communicator_;
  std::optional<CpuCommunicator> replicas_;
};

}  // namespace
}  // namespace cpu

std::string_view name_of(InstructionSet set) {
  constexpr std::array kNames{"portable", "avx2", "avx512"};
  return kNames.at(static_cast<size_t>(set));
}

bool is_supported(InstructionSet set) { return cpu::simd_kernels(set) != nullptr; }

std::unique_ptr<Backend> make_cpu_backend(ProcessGroup& group, const CpuOptions& options) {
  return std::make_unique<cpu::CpuBackend>(group, options);
}

std::unique_ptr<Stream> borrow_calling_thread(Backend& backend, std::function<bool()> interrupted) {
  return cpu::CpuBackend::from(backend).borrow_thread(std::move(interrupted));
}

void abandon_collectives(Backend& backend) { cpu::CpuBackend::from(backend).abandon(); }

}  // namespace flatshard

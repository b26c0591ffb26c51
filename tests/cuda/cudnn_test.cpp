// Our attention graphs in the real cuDNN. It plans for a GPU that is only described to it, which is
// how it compiles ahead of time: its own heuristics choose an engine, and nothing runs.
#include <dlfcn.h>
#include <gtest/gtest.h>

#include "core/fail.h"
#include "cuda/fused_attention.h"
#include "io/model_source.h"

namespace flatshard::test {
namespace {

struct Architecture {
  int sm;
  int multiprocessors;
  int shared_kib;
};

const Architecture* described = nullptr;
cudnnBackendDescriptor_t description = nullptr;
// The front end asks for a plan once it has an engine that supports the graph. Making one ends in
// loading kernels, which takes a GPU, so the requests are only counted.
int plans_asked_for = 0;

class RealCudnn : public testing::TestWithParam<Architecture> {
 protected:
  void SetUp() override {
    if (cudnnGetVersion() < 90800) GTEST_SKIP() << "cuDNN plans with no GPU only from 9.8";
    // Its engines want a driver to be loaded, for which the toolkit's stub will do.
    if (dlopen("libcuda.so.1", RTLD_NOW) == nullptr && dlopen(DRIVER_STUB, RTLD_NOW) == nullptr) {
      GTEST_SKIP() << "there is neither a driver nor the toolkit's stub of one";
    }
    described = &GetParam();
    const std::string json = fmt::format(
        R"({{"deviceVer": {}, "multiProcessorCount": {}, "maxSharedMemoryPerBlockOptin": {},
        "driverVer": {}, "cudaDeviceId": 0, "pciDeviceId": 0, "deviceName": "described",
        "totalGlobalMem": 85899345920, "l2CacheSize": 41943040, "warpSize": 32,
        "maxGridSize": [2147483647, 65535, 65535], "maxBlockSize": [1024, 1024, 64],
        "regsPerBlock": 65536, "maxRegistersPerSM": 65536, "maxSharedMemoryPerBlock": 49152,
        "reservedSharedMemoryPerBlock": 1024, "maxCtasPerSM": 32, "maxThreadsPerBlock": 1024,
        "maxThreadsPerSM": 2048, "isTccDriver": 0, "supportCoopLaunch": 1,
        "smClockRateKHz": 1400000, "memClockRateKHz": 1600000}})",
        10 * described->sm, described->multiprocessors, described->shared_kib << 10,
        CUDART_VERSION);
    cuda::check(cudnnBackendCreateDescriptor(CUDNN_BACKEND_DEVICEPROP_DESCRIPTOR, &description),
                "creating a description");
    cuda::check(cudnnBackendSetAttribute(description, CUDNN_ATTR_DEVICEPROP_JSON_REPRESENTATION,
                                         CUDNN_TYPE_CHAR, std::ssize(json), json.data()),
                "describing a GPU");
    cuda::check(cudnnBackendFinalize(description), "describing a GPU");
  }
  void TearDown() override { cudnnBackendDestroyDescriptor(description); }
};

INSTANTIATE_TEST_SUITE_P(On, RealCudnn,
                         testing::Values(Architecture{80, 108, 163}, Architecture{90, 132, 227},
                                         Architecture{100, 148, 227}),
                         [](const auto& each) { return "sm_" + std::to_string(each.param.sm); });

// As a layer lays them out. Planning looks at no address.
op::AttentionBackward attention_of(const ModelConfig& config, int64_t length) {
  static std::byte anywhere;
  const int64_t rows = 2 * length;
  const int64_t q = config.heads * config.head_dim;
  const int64_t kv = config.kv_heads * config.head_dim;
  const auto part = [&](int64_t cols, int64_t stride) {
    return Tensor{&anywhere, DType::kBF16, rows, cols, stride};
  };
  const int64_t qkv = q + 2 * kv;
  const int64_t qk = config.qk_norm ? q + kv : qkv;
  const op::Attention forward{
      part(q, q),      Tensor::matrix(&anywhere, DType::kF32, 2 * config.heads, length),
      part(q, qk),     part(kv, qk),
      part(kv, qkv),   length,
      config.head_dim, config.windows.empty() ? 0 : config.windows.back()};
  return {part(q, qkv), part(kv, qkv), part(kv, qkv), part(q, q), forward};
}

op::AttentionBackward forward_of(const op::AttentionBackward& op) {
  return {{}, {}, {}, {}, op.forward};
}

testing::AssertionResult has_engine(const op::AttentionBackward& op, bool deterministic = false) {
  plans_asked_for = 0;
  const cuda::FusedAttention graph(nullptr, op, deterministic);
  return testing::AssertionResult(plans_asked_for > 0) << graph.refusal();
}

TEST_P(RealCudnn, HasAnEngineForEveryPreset) {
  for (const std::string& preset : preset_names()) {
    for (const int64_t length : {1000, 8192}) {
      SCOPED_TRACE(fmt::format("{} at length {}", preset, length));
      const op::AttentionBackward backward = attention_of(resolve_model(preset).config, length);
      EXPECT_TRUE(has_engine(forward_of(backward)));
      EXPECT_TRUE(has_engine(backward));
      EXPECT_TRUE(has_engine(backward, true)) << "deterministic";
    }
  }
}

TEST_P(RealCudnn, HasAnEngineForPackedDocuments) {
  if (GetParam().sm < 90) GTEST_SKIP() << "packed documents go to the plain kernel";
  for (const std::string& preset : preset_names()) {
    for (const int64_t length : {1000, 8192}) {
      SCOPED_TRACE(fmt::format("{} at length {}", preset, length));
      op::AttentionBackward backward = attention_of(resolve_model(preset).config, length);
      backward.forward.positions = Tensor::vector(backward.d_q.data, DType::kI32, 2 * length);
      EXPECT_TRUE(has_engine(forward_of(backward)));
      EXPECT_TRUE(has_engine(backward));
    }
  }
}

TEST_P(RealCudnn, RefusesAHeadThatIsTooWide) {
  const ModelConfig wide{.family = "llama", .heads = 2, .kv_heads = 1, .head_dim = 264};
  EXPECT_FALSE(has_engine(attention_of(wide, 128)));
}

}  // namespace
}  // namespace flatshard::test

// NOLINTBEGIN(bugprone-reserved-identifier, readability-identifier-naming)
// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name)
extern "C" {
cudnnStatus_t __real_cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type,
                                                  cudnnBackendDescriptor_t* made);

// The linker sends calls here, so that the description takes the place of a handle.
cudnnStatus_t __wrap_cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type,
                                                  cudnnBackendDescriptor_t* made) {
  if (type == CUDNN_BACKEND_EXECUTION_PLAN_DESCRIPTOR) {
    ++flatshard::test::plans_asked_for;
    return CUDNN_STATUS_NOT_SUPPORTED;
  }
  const cudnnStatus_t status = __real_cudnnBackendCreateDescriptor(type, made);
  for (const auto& [taker, name] :
       {std::pair{CUDNN_BACKEND_ENGINEHEUR_DESCRIPTOR, CUDNN_ATTR_ENGINEHEUR_DEVICEPROP},
        {CUDNN_BACKEND_ENGINE_DESCRIPTOR, CUDNN_ATTR_ENGINE_DEVICEPROP}}) {
    if (status != CUDNN_STATUS_SUCCESS || type != taker) continue;
    return cudnnBackendSetAttribute(*made, name, CUDNN_TYPE_BACKEND_DESCRIPTOR, 1,
                                    static_cast<void*>(&flatshard::test::description));
  }
  return status;
}

// The front end asks the runtime instead.
cudaError_t cudaGetDevice(int* device) {
  *device = 0;
  return cudaSuccess;
}

cudaError_t cudaGetDeviceProperties(cudaDeviceProp* properties, int /*device*/) {
  *properties = {};
  properties->major = flatshard::test::described->sm / 10;
  return cudaSuccess;
}
}
// NOLINTEND(readability-inconsistent-declaration-parameter-name)
// NOLINTEND(bugprone-reserved-identifier, readability-identifier-naming)

// How a block library declares a unit's parameters, and where they lie in its flat buffers.
// These are plain values, safe to share between threads while nothing changes them.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "flatshard/random.h"
#include "flatshard/tensor.h"

namespace flatshard {

struct ParamSpec {
  std::string name;  // Unique in the model, and its name in saved files.
  std::vector<int64_t> shape;
  DType dtype = DType::kF32;  // What the kernels see. The master is fp32.
  Initializer init = {};      // Needed unless the weights are loaded.
  bool trainable = true;
  // Follows the previous parameter with no padding, so that one GEMM can take both as a matrix.
  bool stacked = false;
  // Without a master, a parameter that is not fp32 exists in `dtype` alone, which may then be fp64.
  // The runtime only moves its bytes, and the caller updates it.
  bool has_master = true;
  int group = 0;  // Parameters of different groups never share a flat buffer.
  // A matrix inside the network, as opposed to an embedding or a head. Muon takes these.
  bool hidden_matrix = false;

  int64_t size() const;
};

struct UnitSpec {
  std::string name;
  std::vector<ParamSpec> params;
  bool keep_weights = false;               // Gather once after each update, not for each pass.
  std::optional<DType> reduce_dtype = {};  // In place of the runtime's.
};

// Shards, and parameters that are not stacked, start at multiples of this many elements: at least
// 256 bytes, which GEMM libraries and NCCL want.
inline constexpr int64_t kAlignment = 128;

// The parameters that agree in the first four fields, padded and cut into shards.
struct FlatBuffer {
  DType dtype = DType::kF32;
  bool trainable = true;
  bool has_master = true;
  int group = 0;
  int64_t size = 0;  // Elements, with padding.
  int64_t shard_size = 0;
  int64_t weight_offset = 0;    // Bytes into a weight slot.
  int64_t gradient_offset = 0;  // Bytes into a gradient slot, if trainable.
};

struct Placement {
  int buffer = 0;
  int64_t offset = 0;  // Elements into the buffer.
};

// The part of a parameter that lies in one rank's shard. It may be empty.
struct ShardRange {
  int buffer = 0;
  int64_t first = 0;  // Elements into the parameter.
  int64_t count = 0;
  int64_t offset = 0;  // Elements into the shard.
};

struct UnitLayout {
  // Throws if the declaration is unsound. Replicas cut each shard again, to sum it.
  UnitLayout(UnitSpec unit_spec, int shards, int replicas = 1);

  ShardRange shard_range(int param, int shard) const;

  UnitSpec spec;
  std::vector<FlatBuffer> buffers;
  std::vector<Placement> placements;  // One a parameter.
  int64_t weight_bytes = 0;
  int64_t gradient_bytes = 0;  // Gradients are fp32, and frozen parameters have none.
};

}  // namespace flatshard

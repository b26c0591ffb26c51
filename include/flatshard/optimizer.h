// The optimizers, which work on the shards and clip by the global norm: AdamW, and Muon with AdamW.
//
// Make one after the runtime's last unit. The runtime outlives it, and its rules on threads and
// ranks apply. No call but the destructor waits for the device.
#pragma once

#include <array>
#include <map>
#include <memory>
#include <vector>

#include "flatshard/runtime.h"

namespace flatshard {

// As in torch's AdamW and clip_grad_norm_.
struct AdamWOptions {
  double beta1 = 0.9;
  double beta2 = 0.95;
  double eps = 1e-8;
  double weight_decay = 0.1;  // Not applied to tensors of under two dimensions.
  double clip = 1.0;          // 0 for none. Over all parameters, Muon's too.
};

// The norm, the clip, the skip and the moments, and AdamW for whatever a subclass leaves to it.
class Optimizer {
 public:
  Optimizer(const Optimizer&) = delete;
  Optimizer& operator=(const Optimizer&) = delete;
  virtual ~Optimizer();

  // For the steps from now on. It starts at 0.
  void set_lr(double lr);
  // Updates every unit that has a gradient, then clears the gradients. If their norm is not
  // finite, nothing changes on any rank, and the state says so.
  void step();
  // An op::AdamWState in device memory, for work on the compute stream.
  Tensor state() const { return state_; }
  // From a state's `last_bad`: the last parameter, in this rank's shards, whose gradient was not
  // finite. That is the first that backward reached. Null if there was none.
  const ParamSpec* culprit(const op::AdamWState& state) const;
  // The number of updates made so far, when going on from saved moments.
  void set_updates(int64_t count);

  bool adamw_takes(const ParamSpec& param) const;
  struct Moments {
    Tensor m;
    Tensor v;  // AdamW's alone.
  };
  // Of the part of a parameter in this rank's shard. Absent if that is empty, or frozen.
  Moments moments_of(UnitId unit, int param) const { return units_.at(unit).params.at(param); }

 protected:
  // `is_others`, which may be null, picks the parameters that the subclass updates.
  Optimizer(Runtime& runtime, const AdamWOptions& options, bool (*is_others)(const ParamSpec&));

  void launch_adamw(UnitId unit);

  Runtime& runtime_;

 private:
  struct UnitState {
    std::vector<op::Sum> sums;
    std::vector<op::AdamW> updates;
    std::vector<Moments> params;
  };

  // Once `state` is ready: changes each unit that has a gradient, and calls `end_update` for it.
  virtual void update() = 0;
  void add_sums(UnitId unit, int buffer);
  void add_updates(UnitId unit, int buffer);
  Tensor state_field(size_t offset) const;

  AdamWOptions options_;
  bool (*is_others_)(const ParamSpec&);
  TensorStore store_;
  Tensor state_;
  Tensor sum_of_squares_;
  std::vector<UnitState> units_;
  // A position counts elements from 1, through all of this rank's shards.
  std::map<int64_t, const ParamSpec*> param_starts_;
  int64_t next_position_ = 1;
};

// For every parameter, in one pass over memory.
class AdamW : public Optimizer {
 public:
  AdamW(Runtime& runtime, const AdamWOptions& options) : Optimizer(runtime, options, nullptr) {}

 private:
  void update() override;
};

// As torch.optim.Muon's ns_steps, ns_coefficients and eps.
struct NewtonSchulz {
  int steps = 5;
  std::array<float, 3> coefficients = {3.4445F, -4.7750F, 2.0315F};
  float eps = 1e-7F;
};

// As its adjust_lr_fn. With the second, the rate and the weight decay of AdamW suit Muon too.
enum class MuonScaling : uint8_t { kOriginal, kMatchRmsAdamW, kSpectralUnclamped };
// Torch's names, such as "match_rms_adamw". The second throws for any other.
std::string_view name_of(MuonScaling scaling);
MuonScaling muon_scaling_named(std::string_view name);
// What the rate of a matrix is multiplied by.
double rate_factor(MuonScaling scaling, int64_t rows, int64_t cols);

struct MuonOptions {
  double lr_scale = 1;  // Muon's rate over the one that `set_lr` gives.
  double weight_decay = 0.1;
  double momentum = 0.95;
  bool nesterov = true;
  MuonScaling scaling = MuonScaling::kMatchRmsAdamW;
  NewtonSchulz iteration = {};
};

class MuonRounds;
struct MatrixStep;

// torch.optim.Muon for each parameter that is declared a `hidden_matrix`, and AdamW for the rest.
// One rank of the job orthogonalizes each matrix.
class Muon : public Optimizer {
 public:
  // Throws if there is no such parameter.
  Muon(Runtime& runtime, const AdamWOptions& adamw, const MuonOptions& options);
  ~Muon() override;

 private:
  void update() override;

  std::vector<MatrixStep> steps_;
  std::vector<UnitId> homes_;  // The unit of each, in rising order.
  std::unique_ptr<MuonRounds> rounds_;
};

}  // namespace flatshard

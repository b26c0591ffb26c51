// Sets a run up. Whatever can fail on some ranks only goes through `agree`.
#include "flatshard/train.h"

#include <algorithm>

#include "core/fail.h"
#include "core/log.h"
#include "core/readable.h"
#include "flatshard/doctor.h"
#include "plan/live_room.h"
#include "train/loop.h"
#include "train/resume.h"

namespace flatshard {
namespace {

void introduce(const TrainOptions& options, const Inputs& inputs, Trainer& trainer) {
  const ModelConfig& c = inputs.model.config;
  const Backend& backend = trainer.runtime().backend();
  const BatchPlan& plan = trainer.plan();
  logger().info("model   {}: {}, {} parameters, {}", inputs.model.name, c.family,
                readable_count(static_cast<double>(trainer.parameter_count())),
                inputs.weights ? "loaded" : fmt::format("from seed {}", options.seed));
  logger().info("        {} layers, width {}, {}/{} heads, FFN {}, vocabulary {}", c.layers,
                c.width, c.heads, c.kv_heads, c.ffn_width, c.vocab_size);
  for (const std::string& source : inputs.data.summary(options.steps * options.global_batch)) {
    logger().info("data    {}", source);
  }
  logger().info("batch   {} x {} tokens a step, in {} pass(es) of {} a rank", options.global_batch,
                options.seq_len, plan.rounds, plan.micro_batch);
  logger().info("ranks   {} on {}, {}, {}", plan.ranks, backend.describe(), name_of(options.dtype),
                describe_sharding(options));
  if (const Mesh& mesh = backend.mesh(); options.device.replicas > 1) {
    const auto shown = std::span(mesh.shards.ranks).first(std::min(mesh.shards.size(), 16));
    logger().info("        each replica is sharded over {} rank(s), the first over {}{}",
                  mesh.shards.size(), fmt::join(shown, " "), mesh.shards.size() > 16 ? " ..." : "");
  }
  if (options.reduce_dtype == DType::kBF16 && plan.ranks == 1 && !options.device.reproducible) {
    logger().warn("--reduce-dtype bf16 changes nothing on one rank, which sends nothing");
  }
  logger().info("memory  {} a rank: {}", readable_bytes(backend.memory_use().device_bytes),
                plan::memory_by_kind(backend.memory_use()));
  if (const int64_t passes = options.global_batch / plan.micro_batch; passes < plan.ranks) {
    logger().warn("a step has {} micro-batch(es), so {} of the {} ranks compute nothing useful",
                  passes, plan.ranks - passes, plan.ranks);
  }
}

// Sets the weights and the optimizer, from a checkpoint or from the start.
Loop::Start take_up(const TrainOptions& options, const Inputs& inputs, const RunIdentity& identity,
                    Trainer& trainer, const RunFolder& folder, const Saver& saver) {
  ProcessGroup& group = trainer.runtime().backend().group();
  const auto checkpoint =
      find_checkpoint(group, saver.store(), identity, saver.image().tensors(), options.steps);
  const Position position = checkpoint ? checkpoint->manifest().position : Position{};
  agree(group, [&] {
    if (!checkpoint && folder.has_model()) {
      fail("--out {} holds a trained model, but no checkpoint to go on from; choose another",
           options.out.string());
    }
    if (group.rank() == 0) saver.store().remove_drafts();
    // Four bytes a parameter for the model, and for a checkpoint twelve, or eight with Muon.
    int64_t bytes = 0;
    for (const SavedTensor& tensor : saver.image().tensors()) {
      bytes += tensor.info.size() * (tensor.muon ? 12 : 16);
    }
    if (position.step < options.steps) folder.check_room(bytes);
  });
  agree(group, [&] {
    if (!checkpoint) return inputs.set_weights(trainer.runtime(), options.seed);
    saver.image().restore(*checkpoint);
    trainer.optimizer().set_updates(position.updates);
  });
  return {position, checkpoint && has_other_eval_data(checkpoint->manifest().run, identity)};
}

}  // namespace

void train(ProcessGroup& group, TrainOptions options, const BlockFactory& extra_blocks) {
  const bool recompute_auto = options.recompute_auto;
  const auto start = Loop::Clock::now();
  const StopSignal user_signal(SIGUSR1);  // From the start, since by default it would kill.
  std::optional<Inputs> inputs;
  agree(group, [&] {
    check_options(options);
    if (group.rank() == 0) RunFolder::check_usable(options.out);
    inputs.emplace(options, group.rank(), group.size());
  });
  inputs->warn(options);

  const Device device = choose_device(group, options.device.kind);
  const bool cuda = device == Device::kCuda;
  if (options.cuda_graph && !cuda) throw JobError("--cuda-graph needs --device cuda");
  std::unique_ptr<Backend> backend = open_device(group, options.device);
  // A wrong kernel must stop a run, not spoil it.
  if (cuda) check_device(*backend, options.dtype, options.doc_mask);
  if (cuda && options.optimizer == OptimizerKind::kMuon && options.dtype != DType::kBF16) {
    check_device(*backend, DType::kBF16);  // Which Muon's products always are.
  }
  options = plan::fit_to_device(*backend, device,
                                {options, inputs->model.config, group.size(), extra_blocks});
  std::optional<Trainer> trainer;
  std::optional<Saver> saver;
  RunIdentity identity;
  agree(group, [&] {
    if (options.trace) backend = std::make_unique<Tracer>(std::move(backend));
    trainer.emplace(*backend, options, inputs->model.config, extra_blocks);
    saver.emplace(trainer->runtime(), trainer->optimizer(),
                  CheckpointStore(options.out / kCheckpointsFolder),
                  Saver::Options{options.keep, options.save_every > 0});
    inputs->check_weights(trainer->runtime());
    identity = identify_run(options, *inputs, trainer->plan());
  });
  check_same_on_all_ranks(group, identity, options);
  introduce(options, *inputs, *trainer);
  if (recompute_auto) {
    logger().info("        --recompute auto chose {} of the {} layers",
                  options.recompute.value_or(0), inputs->model.config.layers);
  }

  RunFolder folder(options.out, group);
  const Loop::Start from = take_up(options, *inputs, identity, *trainer, folder, *saver);
  agree(group, [&] {
    saver->prepare(folder.job());
    folder.begin(from.position.step, from.position.step < options.steps, inputs->model);
  });
  Loop({options, *inputs, identity, *trainer, folder, *saver, user_signal, start}, from).run();
  saver.reset();  // It may still be deleting old checkpoints, which the lock must cover.
}

}  // namespace flatshard

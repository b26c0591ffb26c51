#include "train/loop.h"

#include <algorithm>
#include <utility>

#include "core/arithmetic.h"
#include "core/fail.h"
#include "core/readable.h"
#include "train/collect_timeline.h"

namespace flatshard {
namespace {

constexpr auto kLongestWithoutSave = std::chrono::minutes(30);  // Unless --save-every is given.
constexpr int64_t kMostSkippedInARow = 10;
constexpr int64_t kComparePeriod = 10;  // Comparing the ranks takes a collective between hosts.
constexpr int64_t kUnsteadySteps = 2;   // A job's first, which settle the order of the gathers.
constexpr int64_t kTracedSteps = 3;

bool is_multiple(int64_t step, int64_t period) { return period > 0 && step % period == 0; }

bool on_rank_0(ProcessGroup& group, bool mine) {
  return !all_gather_text(group, mine ? "yes" : "").front().empty();
}

}  // namespace

Loop::Loop(const Parts& parts, const Start& start)
    : parts_(parts),
      options_(parts.options),
      group_(parts.trainer.runtime().backend().group()),
      position_(start.position),
      saved_step_(position_.step),
      other_eval_data_(start.other_eval_data),
      tracer_(dynamic_cast<Tracer*>(&parts.trainer.runtime().backend())),
      progress_(position_.step, options_.steps, group_.rank()) {}

void Loop::run() {
  const MetricsLog* log = parts_.folder.metrics();
  if (on_rank_0(group_, log != nullptr && log->found_evaluation()) && !other_eval_data_)
    evaluated_step_ = position_.step;
  begin_records();
  parts_.trainer.restart_clock();
  unsigned votes = 0;
  while (position_.step < options_.steps) {
    if ((votes & kStops) == 0 && evaluation_is_due()) evaluate();
    if ((votes & kStops) != 0 || position_.step >= last_step()) {
      return stop(votes);
    }
    votes = run_until(next_pause());
    if (tracer_ != nullptr && position_.step == last_traced_) write_trace();
    // During a run of skipped steps, a save would only push a sound checkpoint out.
    const bool is_due =
        is_multiple(position_.step, options_.save_every) || (votes & kSaveIsOverdue) != 0;
    if (is_due && position_.skipped_in_a_row == 0) or_warn(&Loop::begin_save);
  }
  finish();
}

void Loop::begin_records() {
  last_traced_ = std::min(last_step(), position_.step + kUnsteadySteps + kTracedSteps);
  first_traced_ = std::min(last_step(), position_.step + kUnsteadySteps + 1);
  agree(group_, [&] {
    MetricsLog* log = parts_.folder.metrics();
    if (log == nullptr) return;
    const Backend& backend = parts_.trainer.runtime().backend();
    log->describe_job(
        fmt::format("{}, {}, {}, {} x {} tokens a step, {} rank(s) on {}", parts_.inputs.model.name,
                    name_of(options_.dtype), describe_sharding(options_), options_.global_batch,
                    options_.seq_len, group_.size(), backend.describe()),
        backend.memory_use());
    if (options_.tensorboard) log->mirror_for_tensorboard(options_.out / "tensorboard");
  });
}

int64_t Loop::last_step() const {
  return std::min(options_.steps, options_.stop_after.value_or(options_.steps));
}

int64_t Loop::next_pause() const {
  int64_t pause = last_step();
  for (const int64_t period : {options_.eval_every, options_.save_every}) {
    if (period > 0) pause = std::min(pause, round_up(position_.step + 1, period));
  }
  return tracer_ != nullptr ? std::min(pause, last_traced_) : pause;
}

// The host stays a step ahead of the device, until `last` or a vote. Then the device is idle.
unsigned Loop::run_until(int64_t last) {
  Trainer& trainer = parts_.trainer;
  const int64_t first = position_.step + 1;
  int64_t samples = position_.samples;
  for (int64_t step = first;; ++step, samples += options_.global_batch) {
    try {
      if (step <= last) trainer.loader().read_batch(parts_.inputs.data, samples);
    } catch (const Error&) {
      // The model is sound, so it is saved before the job fails.
      fault_ = std::current_exception();
    }
    const Ballot ballot = vote();
    const auto votes = static_cast<unsigned>(ballot.votes);
    trainer.set_targets(step, ballot.targets);
    if ((votes & kStillWriting) == 0 || (votes & kTerminate) != 0) or_warn(&Loop::finish_save);
    const bool pauses =
        step > last || (votes & kStops) != 0 || ((votes & kSaveIsOverdue) != 0 && step > first);
    if (!pauses) queue_step(step);
    if (!pauses && ballot.targets == 0) {
      progress_.warn(fmt::format("step {} has no loss: each of its tokens ends a document", step));
    }
    if (step > first) report(step - 1, pauses);
    if (pauses) return votes;
  }
}

void Loop::queue_step(int64_t step) {
  Stream& compute = parts_.trainer.runtime().compute();
  const bool traced = tracer_ != nullptr && step >= first_traced_;
  if (traced) tracer_->begin_step(compute, step);
  parts_.trainer.queue_step(step, parts_.trainer.plan().rounds);
  if (traced) tracer_->end_step(compute);
}

// A trace that cannot be written is no reason to end a run.
void Loop::write_trace() {
  Tracer& tracer = *std::exchange(tracer_, nullptr);
  const std::filesystem::path path = options_.out / kTraceFile;
  try {
    const Timeline timeline = collect_timeline(tracer, parts_.trainer.runtime());
    agree(group_, [&] {
      if (group_.rank() != 0) return;
      if (!tracer.has_begun()) fail("this job ended before the first step to be traced");
      if (timeline.spans.empty()) {
        fail("a step has more than {} spans; trace a smaller --global-batch",
             Tracer::kMaxStamps / 2);
      }
      write_timeline(path, timeline);
    });
    progress_.note(fmt::format("the trace is in {}; open it at ui.perfetto.dev", path.string()));
  } catch (const JobError& error) {
    progress_.warn(fmt::format("--trace wrote nothing: {}", error.what()));
  }
  parts_.trainer.restart_clock();
}

Loop::Ballot Loop::vote() {
  const auto now = Clock::now();
  const std::chrono::duration<double> age = now - parts_.job_start;
  const auto flag = [](bool set, Vote bit) { return set ? bit : 0; };
  const auto votes = static_cast<uint64_t>(
      flag(parts_.user_signal.arrived(), kUserSignal) |
      flag(terminate_.arrived() || interrupt_.arrived(), kTerminate) |
      flag(parts_.folder.has_stop_file(), kStopFile) |
      flag(options_.max_time && age.count() >= *options_.max_time, kOutOfTime) |
      flag(fault_ != nullptr, kFault) |
      flag(options_.save_every == 0 && now - last_save_ >= kLongestWithoutSave, kSaveIsOverdue) |
      flag(parts_.saver.is_writing(), kStillWriting));
  const Ballot mine{votes, parts_.trainer.loader().targets()};
  std::vector<Ballot> all(group_.size());
  group_.all_gather(std::as_bytes(std::span(&mine, 1)), std::as_writable_bytes(std::span(all)));
  Ballot total;
  for (const Ballot& one : all) total = {total.votes | one.votes, total.targets + one.targets};
  return total;
}

void Loop::report(int64_t step, bool pauses) {
  StepMetrics metrics = parts_.trainer.measure_step(step);
  own_ms_ += metrics.step_ms - metrics.exposed_comm_ms;
  ++own_steps_;
  if (group_.size() > 1 && (pauses || is_multiple(step, kComparePeriod))) {
    metrics.pace = compare_ranks();
  }
  position_ = {step, position_.samples + options_.global_batch,
               position_.updates + (metrics.skipped ? 0 : 1),
               metrics.skipped ? position_.skipped_in_a_row + 1 : 0};
  if (MetricsLog* log = parts_.folder.metrics()) log->add_step(metrics);
  progress_.step(metrics);
  if (metrics.skipped) handle_skip(metrics);
}

// Collectives make every rank's step equally long. The slow one is the one that does not wait.
Pace Loop::compare_ranks() {
  const double mine = std::exchange(own_ms_, 0) / static_cast<double>(std::exchange(own_steps_, 0));
  std::vector<double> all(group_.size());
  group_.all_gather(std::as_bytes(std::span(&mine, 1)), std::as_writable_bytes(std::span(all)));
  const auto slowest = static_cast<int>(std::ranges::max_element(all) - all.begin());
  std::ranges::sort(all);
  return {slowest, all.back(), all[(all.size() - 1) / 2]};
}

void Loop::handle_skip(const StepMetrics& metrics) {
  const std::string what = fmt::format("the gradient of {} is not finite at step {}",
                                       parts_.trainer.culprit(), metrics.step);
  if (position_.skipped_in_a_row < kMostSkippedInARow)
    return progress_.warn(what + ", so no weight was changed");
  or_warn(&Loop::finish_save);
  throw JobError(
      fmt::format("training diverged: {}, and {} steps in a row were skipped; try a lower --lr or "
                  "a longer --warmup",
                  what, position_.skipped_in_a_row));
}

void Loop::begin_save() {
  or_warn(&Loop::finish_save);
  if (saved_step_ == position_.step) return;
  last_save_ = Clock::now();
  sync_metrics();  // Or resuming would leave a gap in them for good.
  parts_.saver.begin(parts_.identity, position_);
}

void Loop::finish_save() {
  if (parts_.saver.under_way()) saved_step_ = parts_.saver.finish();
}

void Loop::save_now() {
  begin_save();
  finish_save();
}

// Training goes on after a save that failed: there may be room again by the next one.
void Loop::or_warn(void (Loop::*part_of_save)()) {
  try {
    (this->*part_of_save)();
  } catch (const JobError& error) {
    progress_.warn(error.what());
  }
}

void Loop::sync_metrics() {
  agree(group_, [&] {
    if (MetricsLog* log = parts_.folder.metrics()) log->sync();
  });
}

bool Loop::evaluation_is_due() const {
  return parts_.inputs.eval_data && evaluated_step_ != position_.step &&
         (position_.step == options_.steps || is_multiple(position_.step, options_.eval_every));
}

void Loop::evaluate() {
  or_warn(&Loop::finish_save);  // An evaluation may take longer than the job has left.
  const double loss = parts_.trainer.evaluate(*parts_.inputs.eval_data);
  evaluated_step_ = position_.step;
  if (MetricsLog* log = parts_.folder.metrics()) log->add_evaluation(position_.step, loss);
  progress_.note(fmt::format("eval at step {}: loss {:.4f}", position_.step, loss));
}

void Loop::finish() {
  if (tracer_ != nullptr) write_trace();
  const bool was_finished = on_rank_0(group_, parts_.folder.has_model());
  std::string unsaved;
  try {
    save_now();
  } catch (const JobError& error) {
    unsaved = error.what();  // The model is smaller, and may still fit.
  }
  if (!was_finished) parts_.folder.save_model(parts_.trainer.runtime(), parts_.inputs.model);
  if (evaluation_is_due()) evaluate();
  const std::string model = parts_.folder.model_path();
  if (!unsaved.empty()) throw JobError(fmt::format("{}; the model is in {}", unsaved, model));
  sync_metrics();
  const std::chrono::duration<double> took = Clock::now() - parts_.job_start;
  progress_.note(
      was_finished
          ? fmt::format(
                "this run had finished already, and {} is unchanged; raise --steps to go on", model)
          : fmt::format("done in {}; the model is in {}", readable_duration(took.count()), model));
}

void Loop::stop(unsigned votes) {
  save_now();
  if (tracer_ != nullptr) write_trace();
  parts_.folder.remove_stop_file();
  const std::string saved = saved_step_ == 0
                                ? "before the first step"
                                : fmt::format("after step {}, which is saved in {}", saved_step_,
                                              parts_.saver.store().path_of(saved_step_).string());
  try {
    agree(group_, [&] {
      if (fault_) std::rethrow_exception(fault_);
    });
  } catch (const JobError& error) {
    throw JobError(fmt::format("{}. Training stopped {}", error.what(), saved));
  }
  const char* cause = (votes & kTerminate) != 0    ? "a signal"
                      : (votes & kUserSignal) != 0 ? "SIGUSR1"
                      : (votes & kStopFile) != 0   ? "the STOP file"
                      : (votes & kOutOfTime) != 0  ? "--max-time"
                                                   : "--stop-after";
  progress_.note(fmt::format("stopped by {} {}; to go on, run the same command{}", cause, saved,
                             (votes & kStops) == 0 ? " without it" : " again"));
}

}  // namespace flatshard

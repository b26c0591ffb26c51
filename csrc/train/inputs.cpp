#include "train/inputs.h"

#include <algorithm>

#include "checkpoint/shard_image.h"
#include "core/arithmetic.h"
#include "core/fail.h"
#include "core/log.h"
#include "step/recipe.h"

namespace flatshard {
namespace {

// Start-up must not grow with the data. Tokens past this many a rank are checked when they are
// used.
constexpr int64_t kScanLimit = int64_t{1} << 26;

std::optional<int> token_bytes(const TrainOptions& options) {
  if (!options.token_dtype) return std::nullopt;
  return *options.token_dtype == TokenDtype::kUint16 ? 2 : 4;
}

// An evaluation that met a damaged index would end the job with no checkpoint.
void check_ends(const TokenData& data, int64_t first, int64_t count) {
  std::vector<uint8_t> ends(std::min(count, int64_t{1} << 20));
  for (int64_t done = 0; done < count; done += std::ssize(ends)) {
    data.mark_ends(first + done, std::span(ends).first(std::min(std::ssize(ends), count - done)));
  }
}

}  // namespace

Inputs::Inputs(const TrainOptions& options, int rank, int ranks)
    : model(resolve_model_for(options)),
      data({.sources = options.data,
            .weights = options.data_weights,
            .vocab_size = model.config.vocab_size,
            .token_bytes = token_bytes(options),
            .seq_len = options.seq_len,
            .shuffle_seed = options.no_shuffle ? std::nullopt : std::optional(options.seed)}) {
  if (data.samples() < options.global_batch) {
    fail(
        "{}: {} tokens are too few for one step, which takes {} (--global-batch {} times --seq-len "
        "{}, and one more)",
        data.describe(), data.size(), options.global_batch * options.seq_len + 1,
        options.global_batch, options.seq_len);
  }
  if (model.folder && !options.from_scratch) weights.emplace(model);
  data.check_share(rank, ranks, kScanLimit);
  if (!options.eval_data.empty()) {
    const TokenData& eval =
        eval_data.emplace(options.eval_data, model.config.vocab_size, token_bytes(options));
    if (eval.size() < 2) fail("{}: {} token is too few to score", eval.describe(), eval.size());
    const int64_t share = ceil_div(eval.size(), ranks);
    const int64_t first = std::min(eval.size(), rank * share);
    const int64_t count = std::min(share, eval.size() - first);
    eval.check(first, count);
    if (options.doc_mask && !options.eos_token) check_ends(eval, first, count);
  }
  if (options.token_dtype && !data.used_token_bytes() &&
      !(eval_data && eval_data->used_token_bytes())) {
    fail("--token-dtype has no effect, since {} is no raw token file; drop it", data.describe());
  }
  if (options.doc_mask) find_documents(options, rank);
}

void Inputs::find_documents(const TrainOptions& options, int rank) {
  if (!options.eos_token) {
    doc_mask = fmt::format("on, by an index with checksum {:016x}", data.hash_of_ends());
    return;
  }
  doc_mask = fmt::format("on, by --eos-token {}", *options.eos_token);
  if (rank != 0) return;
  // Another tokenizer's id would mask nothing, and training would look as it should.
  const int64_t samples =
      std::min({data.samples(), int64_t{4096}, ceil_div(int64_t{1} << 20, options.seq_len)});
  std::vector<int32_t> sample(options.seq_len + 1);
  for (int64_t i = 0; i < samples; ++i) {
    data.read(i, sample);
    if (std::ranges::find(sample, *options.eos_token) != sample.end()) return;
  }
  tokens_without_eos_ = samples * options.seq_len;
}

void Inputs::check_weights(const Runtime& runtime) const {
  if (!weights || runtime.backend().group().rank() != 0) return;
  std::vector<TensorInfo> tensors;
  for (const SavedTensor& tensor : saved_tensors(runtime)) tensors.push_back(tensor.info);
  weights->check(tensors);
}

void Inputs::set_weights(Runtime& runtime, uint64_t seed) const {
  if (!weights) return initialize_weights(runtime, seed);
  write_weights(runtime, [&](const ParamSpec& param, int64_t first, std::span<float> values) {
    weights->read(param.name, first, values);
  });
}

void Inputs::warn(const TrainOptions& options) const {
  for (const auto& warning : data.warnings()) logger().warn("{}", warning);
  if (eval_data) {
    for (const auto& warning : eval_data->warnings()) logger().warn("{}", warning);
    if (eval_data->has_text() != data.has_text()) {
      logger().warn("of {} and {}, one is read as bytes and the other as token ids",
                    data.describe(), eval_data->describe());
    }
  }
  if (weights && data.has_text() && model.config.vocab_size > 256) {
    logger().warn(
        "{} is text and is read as one token a byte, not with the tokenizer of {}; to train on "
        "that model's own tokens, give a token file",
        data.describe(), model.name);
  }
  if (tokens_without_eos_ > 0) {
    logger().warn("--eos-token {} is not among the first {} tokens that the run takes from {}",
                  options.eos_token.value_or(0), tokens_without_eos_, data.describe());
  }
  if (options.seq_len > model.config.max_positions) {
    logger().warn("--seq-len {} is beyond the {} positions in the config of {}", options.seq_len,
                  model.config.max_positions, model.name);
  }
  if (options.warmup > options.steps) {
    logger().warn("the run ends at step {}, before the {} steps of --warmup", options.steps,
                  options.warmup);
  }
}

}  // namespace flatshard

// Masked-token training on HDF5 files of uneven length. make_shards.py writes some to try it on.
#include <lockstep/data/hdf5_shards.hpp>
#include <lockstep/lockstep.hpp>
#include <lockstep/run/flags.hpp>

#include <torch/torch.h>

namespace {

namespace nn = torch::nn;

struct Options {
  lockstep::Flags flags{.run = {.seed = 42, .batch = 64, .micro_batch = 8, .length = lockstep::epochs(4)}};
  std::vector<std::string> arrays{};
  std::int64_t vocabulary = 30522;
};

struct MaskedBatch {
  torch::Tensor tokens;
  torch::Tensor hidden;  ///< True where the model has to guess.

  void fields(auto&& field) {
    field("tokens", tokens);
    field("hidden", hidden);
  }
};

/// Hides 15% of the tokens that are not padding, other ones in every epoch.
struct MaskedRows {
  lockstep::Hdf5Shards rows;
  std::int64_t vocabulary;

  std::int64_t size() const { return rows.size(); }
  const lockstep::Shards& shards() const { return rows.shards(); }

  MaskedBatch get_batch(std::span<const std::int64_t> indices, std::span<at::Generator> generators) const {
    const auto arrays = rows.get_batch(indices);
    const auto tokens = tokens_of(arrays);
    auto chances = torch::empty(tokens.sizes());
    for (std::int64_t row = 0; auto& generator : generators) chances[row++].uniform_(0, 1, generator);
    const auto& real = arrays.contains("input_mask") ? arrays.at("input_mask") : tokens;
    return {tokens, (chances < 0.15) & (real != 0)};
  }

  torch::Tensor tokens_of(const lockstep::Hdf5Shards::Batch& arrays) const {
    const auto found = arrays.find("input_ids");
    if (found == arrays.end() || found->second.dim() != 2) {
      throw lockstep::FileError("--data needs an array input_ids of shape [rows, length]");
    }
    if (((found->second < 0) | (found->second.to(torch::kLong) >= vocabulary)).any().item<bool>()) {
      throw lockstep::FileError(fmt::format("input_ids has a token outside --vocabulary, {}", vocabulary));
    }
    return found->second.to(torch::kLong);
  }
};

/// Guesses each hidden token from its neighbours.
struct Guesser : nn::Module {
  static constexpr std::int64_t width = 32;
  std::int64_t mask_token;
  nn::Embedding embedding = register_module("embedding", nn::Embedding(mask_token + 1, width));
  nn::Conv1d context = register_module("context", nn::Conv1d(nn::Conv1dOptions(width, width, 5).padding(2)));
  nn::Linear head = register_module("head", nn::Linear(width, mask_token));

  explicit Guesser(std::int64_t vocabulary) : mask_token(vocabulary) {}

  torch::Tensor summed_loss(const MaskedBatch& batch) {
    const auto embedded = embedding(batch.tokens.masked_fill(batch.hidden, mask_token));
    const auto features = torch::gelu(context(embedded.transpose(1, 2))).transpose(1, 2);
    return nn::functional::cross_entropy(head(features.index({batch.hidden})),
                                         batch.tokens.index({batch.hidden}),
                                         nn::functional::CrossEntropyFuncOptions().reduction(torch::kSum));
  }
};

void train(const lockstep::Group& group, const Options& options) {
  const lockstep::Hdf5Shards rows(options.flags.data, {.arrays = options.arrays});
  const MaskedRows dataset{rows, options.vocabulary};

  lockstep::Run run(group, options.flags.run);
  Guesser model(options.vocabulary);
  model.to(group.device());
  lockstep::FusedAdamW optimizer(model.parameters(), 2e-2);
  run.attach("guesser", model, optimizer, lockstep::linear({.warmup = lockstep::fraction(0.1)}));
  std::int64_t seen = 0;
  run.add("rows seen in this epoch", seen);

  for (auto& step : run.steps(dataset)) {
    for (auto& batch : step) step.backward_sum(model.summed_loss(batch), batch.hidden.sum());
    step.update();
    seen += step.size();
    if (step.ends_epoch()) {
      run.print("epoch {}: {} rows seen, {} left", step.epoch(), seen, step.left_unused());
      seen = 0;
    }
  }
  if (run.ending() == lockstep::Ending::finished && group.is_main() && !options.flags.export_file.empty()) {
    lockstep::export_weights(model, options.flags.export_file);
  }
}

void add_data_flags(CLI::App& app, Options& options) {
  auto& run = options.flags.run;
  app.get_option("--data")->required();
  app.add_option("--arrays", options.arrays,
                 "Those to read; by default all. input_ids and input_mask are used");
  app.add_option("--vocabulary", options.vocabulary, "Tokens are below this")
      ->check(CLI::Range(1, 1 << 24))
      ->capture_default_str();
  app.add_option("--max-steps-per-epoch", run.max_steps_per_epoch, "A cap")->check(CLI::PositiveNumber);
  auto* per_rank = app.add_flag_callback(
      "--per-rank", [&run] { run.loader.reading = lockstep::Reading::per_rank; },
      "Each file is read by one rank");
  app.add_flag_callback(
         "--stop-early", [&run] { run.loader.imbalance = lockstep::Imbalance::stop_early; },
         "An epoch ends when the first rank runs out, not the last")
      ->needs(per_rank);
}

}  // namespace

int main(int argc, char** argv) {
  Options options;
  CLI::App app("Trains a model to guess masked tokens, on a folder of HDF5 files.");
  lockstep::add_flags(app, options.flags);
  add_data_flags(app, options);
  lockstep::read_numbers_in_decimal(app);
  CLI11_PARSE(app, argc, argv);

  return lockstep::launch(argc, argv, options.flags.launch,
                          [&](lockstep::Group& group) { train(group, options); });
}

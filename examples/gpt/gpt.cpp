// A byte-level GPT with dropout, a batch ramp, warmup and decay. It also takes files of tokens.
#include <lockstep/lockstep.hpp>
#include <lockstep/run/flags.hpp>

#include "corpus.hpp"
#include "mix.hpp"
#include "model.hpp"

namespace {

struct Options {
  lockstep::Flags flags{.run = {.seed = 42,
                                .batch = lockstep::BatchSchedule::parse("0:16 1024:32"),
                                .micro_batch = 8,
                                .length = lockstep::steps(800)},
                        .data = LOCKSTEP_DEFAULT_CORPUS};
  GptOptions model{};
  double lr = 5e-3;
  std::optional<int> token_bits;
  std::int64_t sample_length = 200;
  std::vector<lockstep::MixtureSource> mix{};
};

std::string generate(Gpt& model, const Options& options, torch::Device device) {
  const torch::NoGradGuard no_grad;
  model->eval();
  auto tokens = torch::full({1, 1}, std::min<std::int64_t>('\n', options.model.vocabulary - 1), torch::kLong);
  std::string text;
  for (std::int64_t count = 0; count < options.sample_length; ++count) {
    const auto logits = model->forward(tokens.slice(1, -options.model.context).to(device)).select(1, -1);
    const auto next = torch::multinomial(torch::softmax(logits.cpu() / 0.7, -1), 1);
    tokens = torch::cat({tokens, next}, 1);
    const auto token = next.item<int>();
    const bool printable =
        options.model.vocabulary <= 256 && (token == '\n' || (token >= ' ' && token <= '~'));
    text += printable ? std::string(1, static_cast<char>(token)) : fmt::format("<{}>", token);
  }
  return text;
}

template <lockstep::Dataset Windows>
auto split(Windows windows) {
  const auto held_out = std::clamp<std::int64_t>(windows.size() / 20, 1, 512);
  return lockstep::hold_out(std::move(windows), held_out);
}

template <lockstep::Dataset Windows>
void train(const lockstep::Group& group, const Options& options, std::pair<Windows, Windows> data) {
  auto& [training, validation] = data;
  const auto context = options.model.context;

  // A checkpoint notices another width or depth by the weights' shapes, but not these.
  auto run_options = options.flags.run;
  run_options.settings.match_if_saved.emplace_back("heads", std::to_string(options.model.heads));
  run_options.settings.match_if_saved.emplace_back("dropout", fmt::to_string(options.model.dropout));
  lockstep::Run run(group, run_options);
  Gpt model(options.model);
  model->to(group.device());
  const auto adamw = torch::optim::AdamWOptions(options.lr).betas({0.9, 0.95}).weight_decay(0.1);
  lockstep::FusedAdamW optimizer(lockstep::weight_decay_groups(model->parameters(), adamw));
  const auto schedule = lockstep::cosine({.warmup = lockstep::fraction(0.05), .min_factor = 0.1});
  run.attach("gpt", model, optimizer, schedule, {.max_grad_norm = 1.0});

  for (auto& step : run.steps(training)) {
    for (auto& batch : step) {
      step.backward_mean(model->loss(batch.to(torch::kLong)), batch.size(0) * context);
    }
    step.update();
  }
  if (run.ending() != lockstep::Ending::finished) return;
  if (group.is_main() && !options.flags.export_file.empty()) {
    lockstep::export_weights(model, options.flags.export_file);
  }

  auto evaluation = run.evaluate(validation);
  for (auto& batch : evaluation) {
    evaluation.add_mean("loss", model->loss(batch.to(torch::kLong)), batch.size(0) * context);
  }
  run.print("validation loss {:.4f} nats a token", evaluation.finish().metrics["loss"]);
  run.print("weights {:016x}", lockstep::weights_digest(model));
  if (group.is_main() && options.sample_length > 0)
    run.print("sample:\n" + generate(model, options, group.device()));
}

lockstep::TokenFiles token_files(const std::filesystem::path& path, const Options& options) {
  std::optional<lockstep::RawTokens> raw;
  if (options.token_bits) raw = static_cast<lockstep::RawTokens>(*options.token_bits / 8);
  return lockstep::TokenFiles(
      path, {.context = options.model.context, .raw = raw, .vocabulary = options.model.vocabulary});
}

void train_on_mixture(const lockstep::Group& group, Options options) {
  std::vector<lockstep::Subset<AnyWindows>> training, validation;
  for (auto& source : options.mix) {
    const bool is_text = !holds_tokens(source.name);
    if (is_text) options.model.vocabulary = std::max<std::int64_t>(options.model.vocabulary, 256);
    auto [own, held_out] =
        split(is_text ? AnyWindows(windows_of(lockstep::TextLines(source.name, {.extensions = {}}),
                                              options.model.context))
                      : AnyWindows(token_files(source.name, options)));
    source.size = own.size();
    training.push_back(std::move(own));
    validation.push_back(std::move(held_out));
  }
  options.flags.run.loader.sampling = lockstep::Mixture(options.mix);
  train(group, options, std::pair(lockstep::Concatenated(training), lockstep::Concatenated(validation)));
}

void add_mix_flag(CLI::App& app, Options& options) {
  app.add_option_function<std::string>(
         "--mix", [&options](const auto& text) { options.mix = parse_mix(text); },
         "Several sources in place of --data, as \"PATH:WEIGHT PATH:WEIGHT\"")
      ->excludes("--data");
}

void add_model_flags(CLI::App& app, Options& options) {
  app.option_defaults()->always_capture_default();
  const CLI::Range positive(1, 1 << 24);
  app.add_option("--context", options.model.context, "Tokens that the model sees")->check(positive);
  app.add_option("--width", options.model.width, "Of the embeddings")->check(positive);
  app.add_option("--layers", options.model.layers, "Transformer blocks")->check(positive);
  app.add_option("--heads", options.model.heads, "Attention heads; must divide the width")->check(positive);
  app.add_option("--dropout", options.model.dropout, "Probability")->check(CLI::Range(0.0, 0.99));
  app.add_option("--lr", options.lr, "Peak learning rate")->check(CLI::Range(0.0, 1e6));
  app.add_option("--vocabulary", options.model.vocabulary, "For token files (.bin, .npy)")->check(positive);
  app.add_option("--token-bits", options.token_bits, "Of a token in .bin files; 16 if left out")
      ->check(CLI::IsMember({16, 32, 64}));
  app.add_option("--sample-length", options.sample_length, "Tokens to generate")
      ->check(CLI::Range(0, 1 << 20));

  app.add_flag("--recompute", options.model.recompute, "Keep only each block's input for backward");
  app.callback([&model = options.model] {
    if (model.width % model.heads == 0) return;
    throw CLI::ValidationError(
        "--heads", fmt::format("the value is {}; give a divisor of the width, {}", model.heads, model.width));
  });
}

}  // namespace

int main(int argc, char** argv) {
  Options options;
  CLI::App app("Trains a small GPT on text or tokens.");
  lockstep::add_flags(app, options.flags);
  add_mix_flag(app, options);
  add_model_flags(app, options);
  lockstep::read_numbers_in_decimal(app);
  CLI11_PARSE(app, argc, argv);
  const auto context = options.model.context;
  options.flags.run.tokens_per_sample = context;

  return lockstep::launch(argc, argv, options.flags.launch, [&](lockstep::Group& group) {
    const auto& data = options.flags.data;
    if (!options.mix.empty()) {
      train_on_mixture(group, options);
    } else if (holds_tokens(data)) {
      train(group, options, split(token_files(data, options)));
    } else {
      options.model.vocabulary = 256;
      const lockstep::TextLines lines(data, {.extensions = {}});
      const auto& [digest, files] = lines.shards().origin();
      if (!files.empty()) group.print(files);
      options.flags.run.settings.match_if_saved.emplace_back("data", digest);
      train(group, options, split(windows_of(lines, context)));
    }
  });
}

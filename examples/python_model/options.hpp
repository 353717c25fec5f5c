// The flags of python_model.
#pragma once

#include <lockstep/lockstep.hpp>
#include <lockstep/run/flags.hpp>

#include <cmath>
#include <optional>
#include <string>
#include <vector>

struct Options {
  lockstep::Flags flags{.run = {.batch = 8, .micro_batch = 2, .length = lockstep::epochs(1)}};
  std::string model{};
  std::string validation{};
  std::optional<std::int64_t> eval_every{};
  double lr = 1e-3;
  double warmup = 0;
  std::string schedule = "constant";
  std::optional<double> weight_decay{};
  lockstep::UpdateOptions update{};
  bool export_best = false;
  bool tied_once = false;
  bool trainable_only = false;
  std::vector<std::string> renames{};
};

inline lockstep::AnySchedule schedule_of(const Options& options) {
  const auto warmup = options.warmup > 0 && options.warmup < 1
                          ? lockstep::fraction(options.warmup)
                          : lockstep::updates(static_cast<std::int64_t>(options.warmup));
  if (options.schedule == "linear") return lockstep::linear({.warmup = warmup});
  if (options.schedule == "cosine") return lockstep::cosine({.warmup = warmup});
  if (options.warmup > 0) return lockstep::constant({.warmup = warmup});
  return {};
}

/// Applies each OLD=NEW to whole words of a dotted name.
inline std::string renamed(const std::string& name, const Options& options) {
  auto dotted = '.' + name + '.';
  for (const auto& rule : options.renames) {
    const auto old_words = '.' + rule.substr(0, rule.find('=')) + '.';
    const auto new_words = rule.ends_with('=') ? "" : '.' + rule.substr(rule.find('=') + 1);
    for (auto at = dotted.find(old_words); at != dotted.npos;
         at = dotted.find(old_words, at + new_words.size()))
      dotted.replace(at, old_words.size() - 1, new_words);
  }
  return dotted.substr(1, dotted.size() - 2);
}

inline void add_training_flags(CLI::App& app, Options& options) {
  const CLI::Range amount(0.0, 1e15);
  app.add_option_function<std::int64_t>(
         "--epochs", [&options](std::int64_t count) { options.flags.run.length = lockstep::epochs(count); },
         "Length of the run, in place of --steps")
      ->check(CLI::Range(1, 1 << 30))
      ->excludes("--steps");
  app.add_option("--lr", options.lr, "AdamW's peak rate")->check(CLI::Range(0.0, 1e6))->capture_default_str();
  app.add_option("--warmup", options.warmup, "Steps, or below 1 a fraction of the run")
      ->check(amount)
      ->check([](const std::string& text) {
        const double value = std::strtod(text.c_str(), nullptr);
        return value < 1 || value == std::floor(value) ? "" : "give whole steps, or a fraction below 1";
      });
  app.add_option("--schedule", options.schedule, "After the warmup; the last two fall to 0")
      ->check(CLI::IsMember({"constant", "linear", "cosine"}))
      ->capture_default_str();
  app.add_option("--weight-decay", options.weight_decay,
                 "Spares biases and norms. Left out: 0.01 on everything")
      ->check(amount);
  app.add_option_function<double>(
         "--max-grad-norm",
         [&options](double norm) {
           if (norm > 0) options.update.max_grad_norm = norm;
         },
         "Clips the gradient; 0 does not")
      ->check(amount);
  app.add_option("--validation", options.validation, "Data like --data, to evaluate at the end")
      ->check(CLI::ExistingFile);
  app.add_option("--eval-every", options.eval_every, "Steps between evaluations; the best checkpoint is kept")
      ->check(CLI::Range(1, 1 << 30))
      ->needs("--validation")
      ->each([&options](const std::string&) {
        options.flags.run.checkpoints.keep_best = lockstep::Better::lower;
      });
}

inline void add_file_flags(CLI::App& app, Options& options) {
  app.get_option("--data")->required()->description(
      "Safetensors: the loss's inputs by name, one row a sample");
  app.add_option("--model", options.model, "A .pt2 file from lockstep_export; it holds code, which is run")
      ->required();
  app.add_flag("--omit-frozen", options.flags.run.checkpoints.omit_frozen,
               "Checkpoint only digests of frozen weights");
  app.add_flag("--export-best", options.export_best, "Export the best checkpoint, not the last")
      ->needs("--export", "--eval-every", "--checkpoint-dir");
  app.add_flag("--tied-once", options.tied_once, "Export a tied weight once, for from_pretrained");
  app.add_flag("--trainable-only", options.trainable_only, "Export only what training changes")
      ->needs("--export");
  app.add_option("--rename", options.renames, "Replaces words in the exported names, or drops them")
      ->type_name("OLD=NEW")
      ->check([](const std::string& rule) {
        return std::ranges::count(rule, '=') == 1 && !rule.starts_with('=')
                   ? ""
                   : "give OLD=NEW, or OLD= to drop it";
      })
      ->needs("--export");
}

inline void add_flags(CLI::App& app, Options& options) {
  lockstep::add_flags(app, options.flags);
  add_training_flags(app, options);
  add_file_flags(app, options);
  lockstep::read_numbers_in_decimal(app);
}

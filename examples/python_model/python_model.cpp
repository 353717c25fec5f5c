// Trains any model that lockstep_export has written, on the rows of a safetensors file.
#include <lockstep/lockstep.hpp>
#include <lockstep/python/compiled_model.hpp>
#include <lockstep/python/padded_rows.hpp>
#include <lockstep/run/flags.hpp>

#include "options.hpp"

namespace {

/// Tries a micro-batch of the shortest row and one of the longest, which could otherwise end the run late.
void try_extremes(lockstep::CompiledModel& model, const lockstep::PaddedRows& rows, torch::Device device,
                  std::int64_t micro_batch) {
  const auto lengths = rows.lengths();
  if (lengths.empty()) return;
  const torch::NoGradGuard no_grad;
  std::vector<std::pair<torch::Tensor, torch::Tensor>> buffers;
  for (const auto& buffer : model.buffers()) buffers.emplace_back(buffer, buffer.clone());
  for (const auto row : {std::ranges::min_element(lengths), std::ranges::max_element(lengths)}) {
    const auto index = row - lengths.begin();
    auto batch = rows.get_batch(std::vector<std::int64_t>(micro_batch, index));
    for (auto& [name, tensor] : batch) tensor = tensor.to(device);
    try {
      model.loss(batch);
    } catch (const lockstep::OptionError& error) {
      throw lockstep::OptionError(fmt::format("row {} does not fit the model: {}", index, error.what()));
    }
  }
  for (const auto& [buffer, first] : buffers) buffer.copy_(first);
}

/// The mean loss, and the mean of each other single number that the Python loss returns.
lockstep::Metrics validate(lockstep::Run& run, lockstep::CompiledModel& model, lockstep::PaddedRows& rows) {
  auto evaluation = run.evaluate(rows);
  for (auto& batch : evaluation) {
    auto outputs = model.outputs(batch);
    const auto weight = outputs.extract("weight").mapped();
    for (const auto& [name, value] : outputs) {
      if (value.dim() == 0 && value.is_floating_point()) evaluation.add_mean(name, value, weight);
    }
  }
  const auto metrics = evaluation.finish().metrics;
  for (const auto& [name, value] : metrics) run.print("validation {} {:.6f}", name, value);
  return metrics;
}

std::vector<torch::optim::OptimizerParamGroup> groups_of(lockstep::CompiledModel& model,
                                                         const Options& options) {
  auto adamw = torch::optim::AdamWOptions(options.lr);
  if (!options.weight_decay)
    return {{model.parameters(), std::make_unique<torch::optim::AdamWOptions>(adamw)}};
  return lockstep::weight_decay_groups(model.parameters(), adamw.weight_decay(*options.weight_decay));
}

void export_weights(lockstep::CompiledModel& model, const Options& options) {
  const auto& directory = options.flags.run.checkpoints.directory;
  const auto best = options.export_best ? best_checkpoint(directory, lockstep::Better::lower) : std::nullopt;
  if (best) lockstep::load_weights(model, best->path);
  lockstep::export_weights(model, options.flags.export_file,
                           {.tied_copies = !options.tied_once,
                            .trainable_only = options.trainable_only,
                            .rename = [&](const std::string& name) { return renamed(name, options); }});
}

void train(const lockstep::Group& group, Options options) {
  // A batch is a map like the file's. Name its tensors after the arguments of the Python loss.
  lockstep::PaddedRows rows(lockstep::load_safetensors(options.flags.data).tensors);
  if (auto lengths = rows.lengths(); !lengths.empty()) options.flags.run.loader.lengths = std::move(lengths);
  std::optional<lockstep::PaddedRows> held_out;
  if (!options.validation.empty()) held_out.emplace(lockstep::load_safetensors(options.validation).tensors);

  lockstep::Run run(group, options.flags.run);
  lockstep::CompiledModel model(options.model, group.device());
  try_extremes(model, rows, group.device(), options.flags.run.micro_batch);
  if (held_out) try_extremes(model, *held_out, group.device(), options.flags.run.micro_batch);
  lockstep::FusedAdamW optimizer(groups_of(model, options));
  run.attach("model", model, optimizer, schedule_of(options), options.update);

  for (auto& step : run.steps(rows)) {
    for (auto& batch : step) {
      const auto [loss, weight] = model.loss(batch);
      step.backward_mean(loss, weight);
    }
    const auto update = step.update();
    if (options.update.max_grad_norm) step.log("grad_norm", update.grad_norm);
    if (!held_out || !options.eval_every || step.number() % *options.eval_every != 0) continue;
    const auto metrics = validate(run, model, *held_out);
    for (const auto& [name, value] : metrics) step.log("validation_" + name, value);
    run.checkpoint(metrics["loss"]);
  }
  if (run.ending() != lockstep::Ending::finished) return;
  const bool exports = group.is_main() && !options.flags.export_file.empty();
  if (exports && !options.export_best) export_weights(model, options);
  if (held_out && (!options.eval_every || run.progress().steps % *options.eval_every != 0)) {
    const auto metrics = validate(run, model, *held_out);
    if (options.eval_every) run.checkpoint(metrics["loss"]);
  }
  if (exports && options.export_best) export_weights(model, options);
}

}  // namespace

int main(int argc, char** argv) {
  Options options;
  CLI::App app("Trains a model that was exported from Python.");
  add_flags(app, options);
  CLI11_PARSE(app, argc, argv);
  return lockstep::launch(argc, argv, options.flags.launch,
                          [&](lockstep::Group& group) { train(group, options); });
}

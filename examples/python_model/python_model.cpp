// Trains any model that lockstep_export has written, on the rows of a safetensors file.
#include <lockstep/lockstep.hpp>
#include <lockstep/python/compiled_model.hpp>
#include <lockstep/run/flags.hpp>

namespace {

struct Options {
  lockstep::Flags flags{.run = {.batch = 8, .micro_batch = 2, .length = lockstep::epochs(1)}};
  std::string model{};
  std::string validation{};
  double lr = 1e-3;
  bool tied_once = false;
};

void train(const lockstep::Group& group, const Options& options) {
  lockstep::Run run(group, options.flags.run);
  lockstep::CompiledModel model(options.model, group.device());
  lockstep::FusedAdamW optimizer(model.parameters(), torch::optim::AdamWOptions(options.lr));
  run.attach("model", model, optimizer);

  // A batch is a map like the file's. Name its tensors after the arguments of the Python loss.
  lockstep::InMemory rows(lockstep::load_safetensors(options.flags.data).tensors);
  for (auto& step : run.steps(rows)) {
    for (auto& batch : step) {
      const auto [loss, weight] = model.loss(batch);
      step.backward_mean(loss, weight);
    }
    step.update();
  }
  if (run.ending() != lockstep::Ending::finished) return;
  if (group.is_main() && !options.flags.export_file.empty()) {
    lockstep::export_weights(model, options.flags.export_file, {.tied_copies = !options.tied_once});
  }

  if (options.validation.empty()) return;
  lockstep::InMemory held_out(lockstep::load_safetensors(options.validation).tensors);
  auto evaluation = run.evaluate(held_out);
  for (auto& batch : evaluation) {
    const auto [loss, weight] = model.loss(batch);
    evaluation.add_mean("loss", loss, weight);
  }
  run.print("validation loss {:.6f}", evaluation.finish().metrics["loss"]);
}

}  // namespace

int main(int argc, char** argv) {
  Options options;
  CLI::App app("Trains a model that was exported from Python.");
  lockstep::add_flags(app, options.flags);
  app.get_option("--data")->required()->description(
      "Safetensors: the inputs in name order, one row a sample");
  app.add_option("--model", options.model, "A .pt2 file from lockstep_export; it holds code, which is run")
      ->required();
  app.add_option("--validation", options.validation, "Data like --data, to evaluate at the end")
      ->check(CLI::ExistingFile);
  app.add_option("--lr", options.lr, "AdamW's constant rate")
      ->check(CLI::Range(0.0, 1e6))
      ->capture_default_str();
  app.add_flag("--tied-once", options.tied_once, "Export a tied weight once, for from_pretrained");
  app.add_flag("--omit-frozen", options.flags.run.checkpoints.omit_frozen,
               "Checkpoint only digests of frozen weights");
  lockstep::read_numbers_in_decimal(app);
  CLI11_PARSE(app, argc, argv);
  return lockstep::launch(argc, argv, options.flags.launch,
                          [&](lockstep::Group& group) { train(group, options); });
}

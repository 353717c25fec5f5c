// Plain LibTorch loops, drawn from ordinary idioms, against their ports by the tutorial's steps.
#include "support/line.hpp"

namespace ported_loops_test {
using namespace lockstep;
using namespace support;
namespace nn = torch::nn;
using Numbers = std::vector<double>;

constexpr std::int64_t batch_size = 8, epoch_count = 4;

struct Idioms {
  enum Rate { constant, by_hand, step_lr_added, step_lr_wrapped };
  enum Clip { none, as_option, after_reduce, left_in_place };

  std::mt19937 draw;
  Rate rate = static_cast<Rate>(draw() % 4);
  Clip clip = static_cast<Clip>(draw() % 7 % 4);
  bool transform_draws = draw() % 3 == 0;
  bool batch_norm = draw() % 2 == 0;
  bool two_networks = draw() % 2 == 0;
  bool half = draw() % 4 == 0;
  bool adam = draw() % 2 == 0;
  std::int64_t size = std::array{20, 21, 24, 27}[draw() % 4];
  std::int64_t micro_batch = std::array{8, 8, 4, 3}[draw() % 4];
  int workers = static_cast<int>(draw() % 3);

  explicit Idioms(unsigned key) : draw(key) {}

  /// A plain loop has other noise, rounds its 16-bit updates away, and takes statistics of whole batches.
  bool has_plain_result() const {
    return !transform_draws && !half && (!batch_norm || micro_batch == batch_size);
  }
};

struct Points : torch::data::Dataset<Points> {
  explicit Points(std::int64_t count) : inputs(torch::randn({count, 3})) {}
  torch::data::Example<> get(std::size_t index) override {
    const auto input = inputs[static_cast<std::int64_t>(index)];
    return {input, input.sin()};
  }
  std::optional<std::size_t> size() const override { return inputs.size(0); }
  at::Tensor inputs;
};

/// What the plain program and its port have in common.
struct Program {
  const Idioms& idioms;
  at::ScalarType type = idioms.half ? at::kBFloat16 : at::kFloat;
  Points points{idioms.size};
  nn::Sequential model = make_model();
  nn::Sequential critic{nn::Linear(3, 4), nn::Tanh(), nn::Linear(4, 1)};
  std::unique_ptr<torch::optim::Optimizer> optimizer = make_optimizer(model),
                                           critics = make_optimizer(critic);
  torch::optim::StepLR scheduler{*optimizer, 1, 0.5};

  nn::Sequential make_model() const {
    nn::Sequential layers(nn::Linear(nn::LinearOptions(3, 6).bias(!idioms.batch_norm)));
    if (idioms.batch_norm) layers->push_back(nn::BatchNorm1d(6));
    layers->push_back(nn::Tanh());
    layers->push_back(nn::Linear(6, 3));
    return layers;
  }

  std::unique_ptr<torch::optim::Optimizer> make_optimizer(nn::Sequential& network) const {
    for (auto& parameter : network->parameters()) parameter.set_data(parameter.to(type));
    for (auto& buffer : network->buffers())
      buffer.set_data(buffer.is_floating_point() ? buffer.to(type) : buffer);
    if (idioms.adam)
      return std::make_unique<torch::optim::Adam>(network->parameters(),
                                                  torch::optim::AdamOptions(0.01).eps(1e-3));
    return std::make_unique<torch::optim::SGD>(network->parameters(),
                                               torch::optim::SGDOptions(0.05).momentum(0.9));
  }

  auto dataset() {
    namespace transforms = torch::data::transforms;
    const auto augment = [noisy = idioms.transform_draws](const at::Tensor& data) {
      return noisy ? data + 0.1 * torch::randn({3}) : data;
    };
    return Points(points).map(transforms::TensorLambda<>(augment)).map(transforms::Stack<>());
  }

  at::Tensor predict(const at::Tensor& data) { return model->forward(data.to(type)); }
  at::Tensor critics_loss(const at::Tensor& real, const at::Tensor& fake) {
    return (torch::softplus(-critic->forward(real.to(type))) +
            torch::softplus(critic->forward(fake.detach())))
        .mean();
  }
  at::Tensor loss(const at::Tensor& real, const at::Tensor& fake) {
    return idioms.two_networks ? torch::softplus(-critic->forward(fake)).mean()
                               : torch::mse_loss(fake, real.to(type));
  }
  void clip() { nn::utils::clip_grad_norm_(model->parameters(), 0.1); }

  void end_epoch(std::int64_t epoch, bool steps_scheduler) {
    if (idioms.rate == Idioms::by_hand && epoch == 1) optimizer->param_groups()[0].options().set_lr(0.003);
    if (steps_scheduler) scheduler.step();
  }

  Numbers weights() const {
    Numbers all;
    for (const auto& tensors : {model->parameters(), model->buffers(), critic->parameters()}) {
      for (const auto& tensor : tensors) std::ranges::copy(values_of(tensor), std::back_inserter(all));
    }
    return all;
  }
};

Numbers plain(const Idioms& idioms) {
  torch::manual_seed(5);
  Program program{idioms};
  const auto loader =
      torch::data::make_data_loader<torch::data::samplers::SequentialSampler>(program.dataset(), batch_size);
  for (std::int64_t epoch = 0; epoch < epoch_count; ++epoch) {
    for (auto& batch : *loader) {
      const auto fake = program.predict(batch.data);
      if (idioms.two_networks) {
        program.critics->zero_grad();
        program.critics_loss(batch.target, fake).backward();
        program.critics->step();
      }
      program.optimizer->zero_grad();
      program.loss(batch.target, fake).backward();
      if (idioms.clip != Idioms::none) program.clip();
      program.optimizer->step();
    }
    program.end_epoch(epoch, idioms.rate >= Idioms::step_lr_added);
  }
  return program.weights();
}

Numbers ported(const Idioms& idioms, const Group& group, const std::filesystem::path& directory,
               std::optional<std::int64_t> stop) {
  Run run(group, quiet({.seed = 5,
                        .batch = batch_size,
                        .micro_batch = idioms.micro_batch,
                        .length = epochs(epoch_count),
                        .full_determinism = true,
                        .checkpoints = {.directory = directory},
                        .loader = {.workers = idioms.workers, .shuffle = false},
                        .stop = {.after_steps = stop}}));
  Program program{idioms};
  const UpdateOptions update{.max_grad_norm =
                                 idioms.clip == Idioms::as_option ? std::optional(0.1) : std::nullopt};
  const Trainee trainee = idioms.rate == Idioms::step_lr_wrapped
                              ? Trainee(run.attach("model", program.model, *program.optimizer,
                                                   per_epoch(std::ref(program.scheduler)), update))
                              : run.attach("model", program.model, *program.optimizer, update);
  const Trainee critic =
      idioms.two_networks ? run.attach("critic", program.critic, *program.critics) : trainee;
  if (idioms.rate == Idioms::step_lr_added) run.add("scheduler", program.scheduler);

  for (auto& step : run.steps(program.dataset())) {
    std::map<std::int64_t, at::Tensor> fakes;
    if (idioms.two_networks) {
      for (auto& batch : step) {
        const auto& fake = fakes[step.micro_batch_index()] = program.predict(batch.data);
        step.backward_mean(critic, program.critics_loss(batch.target, fake), fake.size(0));
      }
      step.update(critic);
    }
    for (auto& batch : step) {
      program.optimizer->zero_grad();
      const auto fake = idioms.two_networks ? fakes[step.micro_batch_index()] : program.predict(batch.data);
      step.backward_mean(trainee, program.loss(batch.target, fake), fake.size(0));
    }
    if (idioms.clip == Idioms::after_reduce) step.reduce(trainee);
    if (idioms.clip >= Idioms::after_reduce) program.clip();
    step.update(trainee);
    if (step.ends_epoch()) program.end_epoch(step.epoch(), idioms.rate == Idioms::step_lr_added);
  }
  return program.weights();
}

const RankProgram ports("ported loops", [](Group& group, const Json& arguments) {
  Json results;
  for (const unsigned key : arguments["keys"]) {
    const std::string folder = arguments.value("folder", "");
    const auto stop = arguments.contains("pauses") ? std::optional<std::int64_t>(1 + key % 11) : std::nullopt;
    results.push_back(
        ported(Idioms(key), group, folder.empty() ? folder : folder + '/' + std::to_string(key), stop));
  }
  return results;
});

void check_ports(unsigned first_key, unsigned count) {
  std::vector<unsigned> keys;
  for (auto key = first_key; key < first_key + count; ++key) {
    const Idioms idioms(key);
    if (idioms.clip != Idioms::left_in_place) {
      keys.push_back(key);
      continue;
    }
    const TempDir folder;
    CHECK_THROWS_MATCHES(ported(idioms, Group::single(), folder.path(), 1), UsageError,
                         Says({"max_grad_norm"}));
    CHECK(saved_steps(folder.path()).empty());
  }
  const TempDir folder;
  const auto alone = ports.run(1, {{"keys", keys}})[0], on_two = agreed(ports.run(2, {{"keys", keys}}));
  ports.run(2, {{"keys", keys}, {"folder", folder.path()}, {"pauses", true}});
  const auto resumed = agreed(ports.run(3, {{"keys", keys}, {"folder", folder.path()}}));
  std::size_t compared = 0;
  for (std::size_t index = 0; index < keys.size(); ++index) {
    CAPTURE(keys[index]);
    CHECK(on_two[index] == alone[index]);
    CHECK(resumed[index] == alone[index]);
    const Idioms idioms(keys[index]);
    if (!idioms.has_plain_result()) continue;
    CHECK((torch::tensor(plain(idioms)) - torch::tensor(alone[index].get<Numbers>()))
              .abs()
              .max()
              .item<double>() < 1e-5);
    ++compared;
  }
  CHECK(compared > count / 6);
}

TEST_CASE("a ported loop gives the plain one's result, and one result on any layout, or is refused",
          "[run]") {
  check_ports(0, 40);
}

TEST_CASE("many more ported loops", "[.][programs]") {
  check_ports(Catch::getSeed() % 1'000'000 * 1000, 500);
}

}  // namespace ported_loops_test

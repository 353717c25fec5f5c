// PPO balances CartPole. The environments are the run's parts, so it ends with the same bytes on any number
// of ranks and across any resume. A step is one round: rollouts, then several updates.
#include <lockstep/lockstep.hpp>
#include <lockstep/run/flags.hpp>

#include "cart_pole.hpp"

namespace {

constexpr std::int64_t worlds_in_job = 8, carts_in_world = 8, updates_in_round = 8;
constexpr double discount = 0.99, trace_decay = 0.95, clip = 0.2;

torch::nn::Sequential network(std::int64_t outputs) {
  using namespace torch::nn;
  return Sequential(Linear(4, 32), Tanh(), Linear(32, 32), Tanh(), Linear(32, outputs));
}

struct Agent : torch::nn::Module {
  torch::nn::Sequential actor = register_module("actor", network(2));
  torch::nn::Sequential critic = register_module("critic", network(1));

  torch::Tensor log_odds(const torch::Tensor& states, const torch::Tensor& actions) {
    return actor->forward(states).log_softmax(-1).gather(-1, actions).squeeze(-1);
  }
  torch::Tensor value(const torch::Tensor& states) { return critic->forward(states).squeeze(-1); }
};

/// One part: some carts that move together.
struct World {
  std::vector<CartPole> carts = std::vector<CartPole>(carts_in_world);
  // Each round makes these anew, so they are not saved.
  torch::Tensor states{}, actions{}, log_odds{}, advantages{}, returns{};

  void fields(auto&& field) { field("carts", carts); }

  torch::Tensor observe(torch::Device device) {
    std::vector<float> values;
    for (const auto& cart : carts) values.insert(values.end(), cart.state.begin(), cart.state.end());
    return torch::tensor(values).view({-1, 4}).to(device);
  }

  /// Returns the actions, which it draws.
  torch::Tensor act(Agent& agent, const torch::Tensor& seen) {
    auto chosen = agent.actor->forward(seen).softmax(-1).multinomial(1);
    const auto on_host = chosen.cpu();
    for (std::size_t index = 0; index < carts.size(); ++index)
      carts[index].push(on_host.const_data_ptr<std::int64_t>()[index] == 1);
    return chosen;
  }

  void roll_out(Agent& agent, std::int64_t moves, torch::Device device, lockstep::Step<World&>& step) {
    const torch::NoGradGuard no_grad;
    std::vector<torch::Tensor> before, chosen, after;
    std::vector<float> standing, going_on;
    for (std::int64_t move = 0; move < moves; ++move) {
      chosen.push_back(act(agent, before.emplace_back(observe(device))));
      after.push_back(observe(device));
      for (auto& cart : carts) {
        standing.push_back(cart.has_fallen() ? 0 : 1);
        going_on.push_back(cart.is_over() ? 0 : 1);
        if (!cart.is_over()) continue;
        step.add_mean("return", cart.age, 1);
        cart.restart();
      }
    }
    const auto grid = [&](const std::vector<float>& flags) {
      return torch::tensor(flags).view({moves, -1}).to(device);
    };
    states = torch::stack(before);
    actions = torch::stack(chosen);
    log_odds = agent.log_odds(states, actions);
    // Generalised advantage estimation. Each move earns 1 - discount, so that values stay below 1.
    const auto values = agent.value(states);
    advantages = (1 - discount) + discount * grid(standing) * agent.value(torch::stack(after)) - values;
    const auto carried = discount * trace_decay * grid(going_on);
    for (auto move = moves - 1; move-- > 0;) advantages[move].add_(carried[move] * advantages[move + 1]);
    returns = advantages + values;
  }

  torch::Tensor loss(Agent& agent, const torch::Tensor& mean, const torch::Tensor& spread) const {
    const auto gains = (advantages - mean) / (spread + 1e-8);
    const auto ratios = (agent.log_odds(states, actions) - log_odds).exp();
    return torch::mse_loss(agent.value(states), returns) -
           torch::min(ratios * gains, ratios.clamp(1 - clip, 1 + clip) * gains).mean();
  }
};

double mean_return(Agent& agent, torch::Device device, std::int64_t episodes) {
  const torch::NoGradGuard no_grad;
  World world{std::vector<CartPole>(episodes)};
  std::int64_t moves = 0;
  while (!world.carts.empty()) {
    moves += std::ssize(world.carts);
    world.act(agent, world.observe(device));
    std::erase_if(world.carts, [](const CartPole& cart) { return cart.is_over(); });
  }
  return static_cast<double>(moves) / static_cast<double>(episodes);
}

void train(const lockstep::Group& group, const lockstep::Flags& flags) {
  lockstep::Run run(group, flags.run);
  Agent agent;
  agent.to(group.device());
  lockstep::FusedAdamW optimizer(agent.parameters(), torch::optim::AdamWOptions(1e-2).weight_decay(0));
  const auto last_update = lockstep::updates(flags.run.length->count * updates_in_round);
  run.attach("agent", agent, optimizer, lockstep::linear({.end = last_update}), {.max_grad_norm = 0.5});
  const auto moves = std::max<std::int64_t>(flags.run.micro_batch / carts_in_world, 1);
  auto worlds = run.add_parts("worlds", worlds_in_job, [](std::int64_t /*index*/) { return World(); });

  for (auto& step : run.steps(worlds)) {
    for (auto& world : step) {
      world.roll_out(agent, moves, group.device(), step);
      step.gather("advantages", world.advantages);
    }
    const auto [spread, mean] = torch::std_mean(step.totals().rows.at("advantages"));
    for (std::int64_t update = 0; update < updates_in_round; ++update) {
      for (auto& world : step) step.backward_mean(world.loss(agent, mean, spread), world.returns.numel());
      step.update();
    }
  }
  if (run.ending() != lockstep::Ending::finished || !group.is_main()) return;
  run.print("mean return {:.1f} of {} in 100 episodes", mean_return(agent, group.device(), 100),
            CartPole::longest_episode);
  if (!flags.export_file.empty()) lockstep::export_weights(agent, flags.export_file);
}

}  // namespace

int main(int argc, char** argv) {
  lockstep::Flags flags{
      .run = {.seed = 42, .micro_batch = 64 * carts_in_world, .length = lockstep::steps(120)}};
  CLI::App app("Balances CartPole with PPO. --steps counts rounds of rollouts.");
  lockstep::add_flags(app, flags);
  app.remove_option(app.get_option("--data"));
  CLI11_PARSE(app, argc, argv);
  return lockstep::launch(argc, argv, flags.launch, [&](lockstep::Group& group) { train(group, flags); });
}

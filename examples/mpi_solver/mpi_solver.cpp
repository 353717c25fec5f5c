// An MPI program that solves a PDE, and on the way trains a network to predict the solver's next state:
//   mpiexec -n 4 mpi_solver --checkpoint-dir out
// Its subdomains are the run's parts, so one checkpoint resumes both, on any number of ranks.
#include <lockstep/comm/mpi.hpp>
#include <lockstep/lockstep.hpp>
#include <lockstep/run/flags.hpp>

#include <torch/torch.h>

#include "solver.hpp"

namespace {

/// How many cells on each side the network sees.
constexpr std::int64_t reach = 4;

/// Of predicting the change in the last advance, and of predicting none.
std::pair<torch::Tensor, torch::Tensor> squared_errors(torch::nn::Sequential& surrogate,
                                                       const Subdomain& subdomain, torch::Device device) {
  const auto tensor_of = [&](const std::vector<double>& values) { return torch::tensor(values).to(device); };
  const auto stencils =
      tensor_of(subdomain.earlier).slice(0, halo - reach, halo + cells + reach).unfold(0, 2 * reach + 1, 1);
  const auto change = tensor_of(subdomain.u) - stencils.select(1, reach);
  return {torch::mse_loss(0.05 * surrogate->forward(stencils).squeeze(1), change), change.square().mean()};
}

int solve(const lockstep::Flags& flags) {
  const auto& how = flags.launch;
  auto connection = lockstep::connect(
      MPI_COMM_WORLD,
      {.device = how.device, .backend = how.backend, .timeout = how.timeout, .catch_signals = true});
  const auto& group = connection.group();
  lockstep::Run run(group, flags.run);
  using namespace torch::nn;
  Sequential surrogate(Linear(2 * reach + 1, 64), GELU(), Linear(64, 1));
  surrogate->to(group.device());
  lockstep::FusedAdamW optimizer(surrogate->parameters(), 1e-2);
  run.attach("surrogate", surrogate, optimizer, lockstep::cosine({.warmup = lockstep::fraction(0.05)}));
  auto subdomains =
      run.add_parts("subdomains", subdomain_count, [](std::int64_t index) { return Subdomain(index); });
  const auto advance_solver = [&] {
    advance(subdomains, static_cast<int>(subdomains.first()),
            [&](int index) { return subdomains.rank_of(index); });
  };

  auto steps = run.steps(subdomains);
  while (auto* step = steps.next()) {
    advance_solver();
    for (auto& subdomain : *step)
      step->backward_mean(squared_errors(surrogate, subdomain, group.device()).first, cells);
    step->update();
  }
  if (run.ending() == lockstep::Ending::interrupted) return lockstep::interrupted_status;
  if (run.ending() != lockstep::Ending::finished) return 0;
  if (group.is_main() && !flags.export_file.empty()) lockstep::export_weights(surrogate, flags.export_file);

  for (int unseen = 0; unseen < 200; ++unseen) advance_solver();
  double error = 0, baseline = 0;
  for (const auto& subdomain : subdomains) {
    const auto [predicted, unchanged] = squared_errors(surrogate, subdomain, group.device());
    error += predicted.item<double>();
    baseline += unchanged.item<double>();
  }
  run.print("error on a later state: {:.3f} of that of predicting no change",
            std::sqrt(group.all_reduce(error) / group.all_reduce(baseline)));
  return 0;
}

}  // namespace

int main(int argc, char** argv) {
  lockstep::Flags flags{
      .run = {.seed = 42, .micro_batch = cells, .length = lockstep::steps(1000), .threads = 1}};
  CLI::App app("Solves the Kuramoto-Sivashinsky equation, and trains a surrogate. Start it with mpiexec.");
  lockstep::add_flags(app, flags);
  for (const char* unused : {"--data", "--nproc"}) app.remove_option(app.get_option(unused));
  CLI11_PARSE(app, argc, argv);

  int threading = 0;
  MPI_Init_thread(&argc, &argv, MPI_THREAD_FUNNELED, &threading);
  int status = 1;
  try {
    status = solve(flags);
  } catch (const std::exception& error) {
    fmt::print(stderr, "mpi_solver: {}\n", error.what());
    MPI_Abort(MPI_COMM_WORLD, status);
  }
  MPI_Finalize();
  return status;
}

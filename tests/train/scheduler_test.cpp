#include <lockstep/comm/group.hpp>
#include <lockstep/data/torch_loader.hpp>
#include <lockstep/plan/describe.hpp>
#include <lockstep/plan/rampup.hpp>
#include <lockstep/random/determinism.hpp>
#include <lockstep/train/scheduler.hpp>

#include "support/errors.hpp"
#include "support/ranks.hpp"

namespace scheduler_test {
using namespace lockstep;
using Catch::Approx;
using support::Says;
using Rates = std::vector<double>;

torch::optim::SGD sgd(double lr) { return torch::optim::SGD({torch::zeros(1)}, lr); }

Rates next_rates(auto& scheduler, int count) {
  Rates rates;
  for (int update = 0; update < count; ++update) {
    rates.push_back(scheduler.lr());
    scheduler.step({.updates = 1, .samples = 16, .tokens = 64});
  }
  return rates;
}

TEST_CASE("the rate peaks at the same update on any number of ranks", "[train]") {
  const auto rates_on = [](int ranks, LrClock clock) {
    auto optimizer = sgd(1);
    ProcessAwareScheduler scheduler(optimizer, linear({.warmup = updates(8), .end = updates(40)}),
                                    {.layout = {ranks - 1, ranks}, .clock = clock});
    return next_rates(scheduler, 50);
  };
  const auto rates = rates_on(1, LrClock::updates);
  CHECK(rates[7] < 1);
  CHECK(rates[8] == 1);
  CHECK(rates[40] == 0);
  CHECK(rates[49] == 0);
  CHECK(rates_on(4, LrClock::updates) == rates);
  CHECK(rates_on(4, LrClock::per_process)[2] == 1);
}

TEST_CASE("a restarted schedule goes on with no replay, whenever the optimizer is loaded", "[train]") {
  const auto schedule = cosine({.warmup = updates(4), .end = updates(20)});
  auto optimizer = sgd(0.1);
  ProcessAwareScheduler unbroken(optimizer, schedule);
  next_rates(unbroken, 9);
  auto loaded = sgd(unbroken.lr());
  ProcessAwareScheduler resumed(loaded, schedule);
  resumed.restore(unbroken.state());
  CHECK(next_rates(resumed, 12) == next_rates(unbroken, 12));

  auto second = sgd(1);
  ProcessAwareScheduler two({loaded, second}, schedule);
  CHECK_THROWS_MATCHES(two.restore(unbroken.state()), OptionError,
                       Says({"lr is 0.1 in the checkpoint and [0, 1] here"}));
}

TEST_CASE("a LibTorch scheduler is stepped and resumed in phase", "[train]") {
  auto plain = sgd(1);
  torch::optim::StepLR reference(plain, 3, 0.5);
  auto optimizer = sgd(1);
  ProcessAwareScheduler wrapped(optimizer, torch::optim::StepLR(optimizer, 3, 0.5));
  for (int update = 0; update < 10; ++update) {
    reference.step();
    wrapped.step({}, WorkOutcome::skipped);
    wrapped.step();
    CHECK(wrapped.lr() == plain.param_groups()[0].options().get_lr());
  }
  auto fresh = sgd(1);
  torch::optim::StepLR borrowed(fresh, 3, 0.5);
  ProcessAwareScheduler resumed(fresh, std::ref(borrowed));
  resumed.restore(wrapped.state());
  CHECK(next_rates(resumed, 9) == next_rates(wrapped, 9));
}

TEST_CASE("a callable gets the count of the chosen clock", "[train]") {
  auto optimizer = sgd(2);
  ProcessAwareScheduler by_tokens(optimizer, [](double count) { return 1 - count / 128; },
                                  {.clock = LrClock::tokens});
  CHECK(next_rates(by_tokens, 2) == Rates{2, 1});
  CHECK_THROWS_MATCHES(next_rates(by_tokens, 1), OptionError, Says({"-0.5", "192"}));

  auto other = sgd(2);
  ProcessAwareScheduler by_work(other, [](const AppliedWork& work) { return work.samples < 32 ? 1.0 : 0.5; });
  CHECK(next_rates(by_work, 3) == Rates{2, 2, 1});
}

TEST_CASE("every group of every optimizer follows from its own peak, momentum too", "[train]") {
  auto first = sgd(1);
  first.add_param_group({{torch::zeros(1)}, std::make_unique<torch::optim::SGDOptions>(0.5)});
  torch::optim::AdamW second({torch::zeros(1)}, 0.25);
  ProcessAwareScheduler scheduler({first, second}, one_cycle());
  CHECK_THROWS_MATCHES(scheduler.lr(), OptionError, Says({"one_cycle", "unknown"}));
  scheduler.set_extent({.updates = 10});
  const auto& adamw = static_cast<torch::optim::AdamWOptions&>(second.param_groups()[0].options());
  CHECK(scheduler.lr() == Approx(0.04));
  CHECK(std::get<0>(adamw.betas()) == 0.95);
  next_rates(scheduler, 2);
  CHECK(scheduler.rates() == Rates{1, 0.5, 0.25});
  CHECK(adamw.betas() == std::tuple(0.85, 0.999));
  CHECK(static_cast<torch::optim::SGDOptions&>(first.param_groups()[1].options()).momentum() == 0.85);

  first.add_param_group(torch::optim::OptimizerParamGroup({torch::zeros(1)}));
  CHECK_THROWS_AS(scheduler.step(), UsageError);
  torch::optim::Adagrad adagrad({torch::zeros(1)}, 0.1);
  CHECK_THROWS_MATCHES(ProcessAwareScheduler(adagrad, one_cycle({.end = updates(9)})), OptionError,
                       Says({"momentum"}));
}

const support::RankProgram plateau(
    "scheduler_plateau", [](Group& group, const support::Json&) -> support::Json {
      auto optimizer = sgd(1);
      ProcessAwareScheduler scheduler(optimizer, reduce_on_plateau({.factor = 0.5, .patience = 1}),
                                      {.layout = group.layout()});
      Rates rates;
      for (int epoch = 0; epoch < 5; ++epoch) {
        scheduler.report(group.rank() == 0 ? 10 - epoch : 10 + epoch, group);  // Only rank 0 sees progress.
        rates.push_back(scheduler.lr());
      }
      return rates;
    });

TEST_CASE("all ranks reduce the rate on the same plateau", "[train]") {
  for (const auto& rates : plateau.run(2)) CHECK(rates.get<Rates>() == Rates{1, 1, 0.5, 0.5, 0.25});
  auto optimizer = sgd(1);
  ProcessAwareScheduler alone(optimizer, reduce_on_plateau(), {.layout = {0, 2}});
  CHECK_THROWS_MATCHES(alone.report(1), UsageError, Says({"report(metric, group)"}));
}

TEST_CASE("every schedule gives one rate on every clock, if each update has the same work", "[train]") {
  torch::optim::AdamW optimizer({torch::zeros(1)}, 3e-4);
  ProcessAwareScheduler scheduler(optimizer, cosine({.warmup = updates(4000), .end = tokens(1'000'000'000)}));
  optimizer.step();
  scheduler.step({.updates = 1, .samples = 256, .tokens = 256 * 1024});
  for (const auto outcome : {WorkOutcome::accumulating, WorkOutcome::skipped, WorkOutcome::applied})
    scheduler.step({1}, outcome);
  const SchedulerState state = scheduler.state();
  scheduler.restore(state);
  CHECK(scheduler.applied().updates == 2);
  CHECK(scheduler.rates() == std::vector{scheduler.lr()});

  const auto warmup = updates(2);
  const auto end = updates(9);
  const RunExtent extent{.updates = 9, .samples = 90, .tokens = 900, .unit = Unit::updates, .plan = {}};
  for (const LrSchedule& schedule :
       {constant(ConstantOptions{.warmup = warmup, .warmup_from = 0.1}),
        linear(LinearOptions{.warmup = warmup, .end = end, .min_lr = 0, .min_factor = 0.1, .warmup_from = 0}),
        cosine(CosineOptions{
            .min_lr = 0.1, .min_factor = 0, .warmup_from = 0, .cycles = 2, .restart = Restart::hard}),
        cosine({.restart = Restart::smooth}),
        polynomial(PolynomialOptions{
            .warmup = warmup, .end = end, .min_lr = 0, .min_factor = 0, .warmup_from = 0, .power = 2}),
        inverse_sqrt(InverseSqrtOptions{
            .warmup = warmup, .end = end, .min_lr = 0, .min_factor = 0, .warmup_from = 0, .timescale = end}),
        noam(NoamOptions{.model_size = 512, .warmup = warmup}),
        warmup_stable_decay(WarmupStableDecayOptions{.warmup = warmup,
                                                     .decay = warmup,
                                                     .end = end,
                                                     .min_lr = 0,
                                                     .min_factor = 0,
                                                     .warmup_from = 0,
                                                     .warmup_curve = Curve::exponential,
                                                     .decay_curve = Curve::one_minus_sqrt}),
        one_cycle(OneCycleOptions{.warmup = warmup,
                                  .end = end,
                                  .start_divisor = 9,
                                  .final_divisor = 9,
                                  .curve = Curve::linear,
                                  .three_phase = true,
                                  .momentum = MomentumRange{.low = 0.8, .high = 0.9}}),
        one_cycle({.warmup = warmup, .curve = Curve::cosine})}) {
    std::optional<double> by_updates;
    for (const auto clock : {LrClock::updates, LrClock::samples, LrClock::tokens, LrClock::per_process}) {
      torch::optim::SGD sgd({torch::zeros(1)}, 1.0);
      ProcessAwareScheduler each(sgd, schedule,
                                 SchedulerOptions{.layout = {}, .clock = clock, .extent = extent});
      each.set_extent(extent);
      each.step(AppliedWork{1, 10, 100});
      if (!by_updates) by_updates = each.lr();
      CHECK(each.lr() > 0);
      CHECK(each.lr() == Catch::Approx(*by_updates));
    }
  }

  static_assert(Schedule<PlateauSchedule> && Schedule<torch::optim::StepLR> && !Schedule<int>);
  const auto group = Group::single();
  const double validation_loss = 1;
  ProcessAwareScheduler plateau(optimizer, reduce_on_plateau({.factor = 0.5, .patience = 2}));
  plateau.report(validation_loss, group);
  CHECK(!plateau.report(validation_loss));
  const auto better = GENERATE(Better::lower, Better::higher);
  torch::optim::SGD sgd({torch::zeros(1)}, 1.0);
  ProcessAwareScheduler rising(sgd, reduce_on_plateau(PlateauOptions{
                                        .better = better,
                                        .factor = 0.25,
                                        .patience = 0,
                                        .threshold = 0.1,
                                        .threshold_kind = GENERATE(Threshold::relative, Threshold::absolute),
                                        .cooldown = 1,
                                        .min_lr = 0.5}));
  rising.report(1);
  CHECK(rising.report(2) == (better == Better::lower));
  CHECK(rising.lr() == (better == Better::lower ? 0.5 : 1));
}

}  // namespace scheduler_test

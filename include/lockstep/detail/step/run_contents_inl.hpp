// How a run takes its models and parts, before its first step.
#pragma once

#include <lockstep/core/seed.hpp>
#include <lockstep/detail/base/crc32c.hpp>
#include <lockstep/detail/base/inline.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/order/step_chains.hpp>
#include <lockstep/detail/random/generators.hpp>
#include <lockstep/detail/step/replicas.hpp>
#include <lockstep/detail/step/run_loop.hpp>
#include <lockstep/detail/step/run_saves.hpp>
#include <lockstep/detail/step/settings.hpp>
#include <lockstep/detail/step/trained_model.hpp>
#include <lockstep/detail/transport/agreement.hpp>
#include <lockstep/detail/transport/together.hpp>
#include <lockstep/random/seed.hpp>
#include <lockstep/train/precision.hpp>

#include <c10/util/ScopeExit.h>

#include <cstdint>
#include <memory>
#include <string>
#include <utility>

namespace lockstep::detail {

LOCKSTEP_INLINE std::shared_ptr<TrainedModel> RunLoop::attach(
    const std::string& name, const ModelRef& model, const Optimizers& optimizers, const UpdateOptions& update,
    c10::function_ref<std::shared_ptr<AnyScheduler>()> make_scheduler) {
  require_not_started(name);
  const TrainedModelOptions options{
      .update = update,
      .reduction = options_.reduction,
      .full_determinism = options_.full_determinism,
      .loss_scaling = options_.precision == Precision::fp16,
      .expected_weight = static_cast<double>(options_.micro_batch * options_.tokens_per_sample.value_or(1)),
      .max_ranks = options_.max_ranks,
      .shard_optimizer = options_.shard_optimizer};
  for (const auto* part : {"", "/optimizer", "/update", "/scheduler"}) saves_->require_new_name(name + part);
  const auto settings = update_settings(name, update, options_);
  require_agreement(group_, settings);
  make_replicas_equal(group_, name, model);
  auto trained = std::make_shared<TrainedModel>(group_, name, model, options, optimizers, make_scheduler);

  saves_->add_model(name, model, settings);
  checkpointer().add(name + "/optimizer", model, optimizers);
  checkpointer().add(name + "/update", *trained);
  checkpointer().add(name + "/scheduler", trained->scheduler());
  models_.push_back(model);
  named_models_.emplace_back(name, model);
  step_.add_trained(trained);
  return trained;
}

LOCKSTEP_INLINE void RunLoop::add_model(const std::string& name, const ModelRef& model) {
  require_not_started(name);
  saves_->require_new_name(name);
  make_replicas_equal(group_, name, model);
  step_.add_untrained(model);
  saves_->add_model(name, model, {});
  models_.push_back(model);
  named_models_.emplace_back(name, model);
}

LOCKSTEP_INLINE void RunLoop::prepare_for_parts(const std::string& name, std::int64_t count) {
  require_not_started(name);
  saves_->require_new_name(name);
  require(count >= 1 && count <= SumTree::most_leaves, "Run: \"{}\" has {} parts; give 1 to {}", name, count,
          SumTree::most_leaves);
  require_agreement(group_, {{"the count of " + name, std::to_string(count)}});
  step_.note_parts();
}

LOCKSTEP_INLINE std::int64_t RunLoop::make_parts(const std::string& name, std::int64_t count,
                                                 std::shared_ptr<void> parts,
                                                 c10::function_ref<void(std::int64_t)> make) {
  prepare_for_parts(name, count);
  const auto own = StepChains(count, options_.max_ranks).share(group_.rank(), group_.size());
  const auto generators = generator_state(group_.device());
  const auto afterwards = c10::make_scope_exit([&] { restore_generator_state(generators); });
  succeed_together(group_, [&] {
    for (auto index = own.begin; index < own.end; ++index) {
      rekey_default_generators(
          derive_seed(options_.seed, Purpose::part, crc32c(name.data(), name.size()), index),
          group_.device());
      make(index);
    }
  });
  parts_.push_back(std::move(parts));
  return own.begin;
}

LOCKSTEP_INLINE StateRegistry& RunLoop::registry() { return saves_->registry(); }

LOCKSTEP_INLINE void RunLoop::require_not_started(std::string_view name) const {
  require<UsageError>(!has_started(),
                      "Run: \"{}\" comes after steps(), which has restored everything else; attach "
                      "and add before that call",
                      name);
}

}  // namespace lockstep::detail

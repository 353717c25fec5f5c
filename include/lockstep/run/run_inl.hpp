// How a run takes its models and parts, before its first step.
#pragma once

#include <lockstep/comm/detail/collectives.hpp>
#include <lockstep/core/detail/crc32c.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/seed.hpp>
#include <lockstep/model/optimizers.hpp>
#include <lockstep/plan/detail/shares.hpp>
#include <lockstep/random/detail/generators.hpp>
#include <lockstep/run/detail/saves.hpp>
#include <lockstep/run/detail/settings.hpp>
#include <lockstep/run/run.hpp>
#include <lockstep/train/detail/step_state.hpp>
#include <lockstep/train/detail/trained_model.hpp>

#include <c10/util/ScopeExit.h>

#include <utility>

namespace lockstep {

LOCKSTEP_INLINE std::shared_ptr<detail::TrainedModel> Run::add_trained(
    const std::string& name, const ModelRef& model, const Optimizers& optimizers,
    const UpdateOptions& options, detail::Pace pace,
    c10::function_ref<std::shared_ptr<detail::Scheduler>()> make_scheduler) {
  require_not_started(name);
  for (const auto* suffix : {"", "/optimizer", "/update", "/scheduler"})
    registry().require_new_name(name + suffix);
  const auto settings = detail::model_settings(name, options, loop_.options());
  detail::require_agreement(loop_.group(), settings);

  auto trained = loop_.trainer().add_trained(name, model, options, &optimizers, make_scheduler);
  const auto& length = loop_.options().length;
  trained->scheduler().follow_run(
      pace, length && length->unit == Unit::updates && loop_.trainer().trained().size() == 1);
  loop_.saves().add_model(name, model, settings);
  registry().add_optimizers(name + "/optimizer", model, optimizers);
  registry().add(name + "/update", *trained);
  registry().add(name + "/scheduler", trained->scheduler());
  return trained;
}

LOCKSTEP_INLINE void Run::add(const std::string& name, const ModelRef& model) {
  require_not_started(name);
  registry().require_new_name(name);
  loop_.trainer().add_untrained(name, model);
  loop_.saves().add_model(name, model, {});
}

LOCKSTEP_INLINE void Run::prepare_for_parts(const std::string& name, std::int64_t count) {
  require_not_started(name);
  registry().require_new_name(name);
  detail::require(count >= 1 && count <= detail::SumTree::most_leaves,
                  "Run: \"{}\" has {} parts; give 1 to {}", name, count, detail::SumTree::most_leaves);
  detail::require_agreement(loop_.group(), {{"the count of " + name, std::to_string(count)}});
  loop_.trainer().state().note_parts();
}

LOCKSTEP_INLINE std::pair<std::int64_t, std::shared_ptr<detail::PartKeys>> Run::make_parts(
    const std::string& name, std::int64_t count, std::shared_ptr<void> parts,
    c10::function_ref<void(std::int64_t)> make) {
  prepare_for_parts(name, count);
  const auto own =
      detail::StepChains(count, loop_.options().max_ranks).share(loop_.group().rank(), loop_.group().size());
  const auto name_key = detail::crc32c(name.data(), name.size());
  detail::SavedGenerators generators(loop_.group().device());
  const auto afterwards = c10::make_scope_exit([&] { generators.restore(); });
  detail::succeed_together(loop_.group(), [&] {
    for (auto index = own.begin; index < own.end; ++index) {
      detail::rekey_default_generators(derive_seed(loop_.options().seed, Purpose::part, name_key, index),
                                       loop_.group().device());
      make(index);
    }
  });
  const auto keys = std::make_shared<detail::PartKeys>(
      derive_seed(loop_.options().seed, Purpose::part, name_key), own.begin, own.size(),
      loop_.group().device(), loop_.trainer().watch_state());
  parts_.insert(parts_.end(), {std::move(parts), keys});
  return {own.begin, keys};
}

LOCKSTEP_INLINE void Run::require_end_without_data() const {
  detail::require(!loop_.options().length || loop_.options().length->unit != Unit::epochs ||
                      loop_.options().max_steps_per_epoch,
                  "Run: length is {}, but with no dataset an epoch never ends; give it in steps, or set "
                  "max_steps_per_epoch",
                  detail::text_of(loop_.options().length));
}

LOCKSTEP_INLINE void Run::require_not_started(std::string_view name) const {
  detail::require<UsageError>(!loop_.has_started(),
                              "Run: \"{}\" comes after steps(), which has restored everything else; attach "
                              "and add before that call",
                              name);
}

LOCKSTEP_INLINE std::vector<ModelRef> Run::models() {
  std::vector<ModelRef> all;
  for (const auto& [name, model] : loop_.trainer().models()) all.push_back(model);
  return all;
}

LOCKSTEP_INLINE detail::PrepareModels Run::prepare_models() {
  if (loop_.has_started()) return {};
  return [this] { return loop_.borrow_models(); };
}

LOCKSTEP_INLINE detail::StateRegistry& Run::registry() { return loop_.saves().objects(); }

}  // namespace lockstep

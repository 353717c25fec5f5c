#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/core/detail/job_size.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/traits.hpp>
#include <lockstep/data/data_source.hpp>
#include <lockstep/data/detail/feed.hpp>
#include <lockstep/data/detail/fetch.hpp>
#include <lockstep/data/detail/source.hpp>
#include <lockstep/data/detail/step_reader.hpp>
#include <lockstep/data/options.hpp>
#include <lockstep/model/detail/modules.hpp>
#include <lockstep/plan/progress.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <memory>
#include <string>

namespace lockstep {

/// The batches that `Run` would take from a dataset or a stream, for a loop that does not use `Run`.
/// One loop over it goes to the end of an epoch. The source must outlive it.
template <detail::RequiredSource Source>
class Loader {
 public:
  using Batch = detail::BatchOf<Source>;

  /// One global batch. Iterate it for this rank's micro-batches, of which there may be none.
  class Step {
   public:
    auto begin() {
      next_ = 0;
      return detail::LoopIterator<Step, Batch>(*this);
    }
    std::default_sentinel_t end() const { return {}; }

    std::int64_t size() const { return share_.plan.size; }  ///< The step's samples, over all ranks.
    std::int64_t micro_batches() const { return share_.micro_batches; }  ///< Over all ranks.
    std::int64_t epoch() const { return share_.plan.before.epoch; }
    /// Samples that the epoch leaves unused, if this step ends it.
    std::int64_t left_unused() const { return share_.left_unused; }

   private:
    friend Loader;
    friend detail::LoopIterator<Step, Batch>;

    explicit Step(detail::Feed& feed) : feed_(&feed) {}

    Batch* advance() {
      if (next_ >= share_.local_micro_batches) return nullptr;
      feed_->load(next_++);
      return &feed_->loaded<Batch>();
    }

    void leave() noexcept { feed_->unload(); }

    detail::Feed* feed_;
    detail::StepShare share_;
    std::int64_t next_ = 0;
  };

  struct State {
    int version = 2;
    std::string settings{};  ///< What decides the order.
    Progress progress{};
    std::string data{};  ///< The digest of its files, if it has any.

    void fields(auto&& field) {
      field("version", version);
      field("settings", settings);
      field("progress", progress);
      if (version >= 2) field("data", data);
    }
    bool operator==(const State&) const = default;
  };

  Loader(Source& source, const BatchOptions& options, const Group& group)
      : options_{options}, feed_(detail::any_source(source), group, options_) {
    if (detail::reads_files(source)) state_.data = feed_.summary().digest;
    state_.settings = settings();
  }

  /// For a program of one process.
  Loader(Source& source, const BatchOptions& options) : Loader(source, options, Group::single()) {
    detail::require_stated({.is_stated = false}, "Loader",
                           "give it the group, or Group::single() for one rank alone");
  }

  auto begin() {
    // Each loop asks again, so that a resumed program cuts as an unbroken one does.
    if (const bool wanted = detail::batch_norm_users > 0; wanted != options_.for_batch_norm) {
      options_.for_batch_norm = wanted;
      feed_.set_options(options_);
      started_ = false;
    }
    if (!started_) feed_.start(state_.progress);
    started_ = true;
    epoch_ = state_.progress.epoch;
    return detail::LoopIterator<Loader, Step>(*this);
  }
  std::default_sentinel_t end() const { return {}; }

  /// Counts the steps that the loop was given, the current one too, and nothing that was loaded ahead.
  State state() const { return state_; }
  /// Between loops.
  void restore(const State& state) {
    detail::require_state_version("Loader", state.version, 2);
    if (const bool coarse = detail::names_coarse_blocks(state.settings); coarse != options_.coarse_blocks) {
      options_.coarse_blocks = coarse;
      feed_.set_options(options_);
      state_.settings = settings();
      started_ = false;
    }
    detail::require(
        state.settings == state_.settings,
        "Loader: the state was saved with ({}), but this loader has ({}); use the same data and options",
        state.settings, state_.settings);
    detail::require(
        state.version < 2 || state.data.empty() || state_.data.empty() || state.data == state_.data,
        "Loader: the state was saved with data whose digest is {}, but this loader's have {}; use the "
        "same files in the same order",
        state.data, state_.data);
    const auto& progress = state.progress;
    detail::require(std::min({progress.steps, progress.samples, progress.position, progress.epoch}) >= 0,
                    "Loader: the state holds a negative count; take it from state()");
    state_.progress = progress;
    started_ = false;
  }

 private:
  friend detail::LoopIterator<Loader, Step>;

  std::string settings() const {
    auto text = fmt::format("seed: {}", options_.seed);
    for (const auto& [name, value] : detail::settings_of(feed_.reader().identity()))
      text += fmt::format("; {}: {}", name, value);
    return text;
  }

  Step* advance() {
    if (state_.progress.epoch != epoch_) return nullptr;
    const auto share = feed_.next();
    if (!share) return nullptr;
    state_.progress = share->plan.after;
    step_.share_ = *share;
    return &step_;
  }
  void leave() noexcept { step_.leave(); }

  detail::ReadOptions options_;
  detail::Feed feed_;
  State state_;
  bool started_ = false;
  std::int64_t epoch_ = 0;
  Step step_{feed_};
};

}  // namespace lockstep

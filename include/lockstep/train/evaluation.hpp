#pragma once

#include <lockstep/core/loop_iterator.hpp>
#include <lockstep/data/feed.hpp>
#include <lockstep/random/seed.hpp>
#include <lockstep/train/autocast.hpp>
#include <lockstep/train/gathered_rows.hpp>
#include <lockstep/train/step_buffers.hpp>
#include <lockstep/train/tally.hpp>

#include <memory>
#include <optional>
#include <vector>

namespace lockstep {

struct EvaluationOptions {
  /// Samples in a batch. `Run::evaluate` takes the run's own when this is left out.
  std::optional<std::int64_t> micro_batch{};
  /// Leaves out a last batch that is short.
  bool drop_last = false;
  /// Evaluates only this many batches from the start, counted over all ranks.
  std::optional<std::int64_t> max_batches{};
  /// Loader threads on each rank.
  int workers = 0;
  /// Keys any randomness in the dataset or the model. `Run::evaluate` takes the run's own when left out.
  std::optional<std::uint64_t> seed{};
  /// fp32 when left out; `Run::evaluate` then takes the run's own.
  std::optional<Precision> precision{};
};

/// The same on every rank, and for any number of ranks.
struct EvaluationResult {
  std::int64_t samples = 0;
  Metrics metrics{};
  /// What was gathered, by name: on the CPU, in the dataset's order.
  std::map<std::string, at::Tensor, std::less<>> rows{};
};

namespace detail {

/// Puts models in evaluation mode with gradients off, and afterwards puts back everything that training
/// depends on: each submodule's own mode, the buffers and the default generators.
class EvaluationScope {
 public:
  EvaluationScope(const Group& group, const std::vector<ModelRef>& models, Precision precision)
      : generators_(generator_state(group.device())), buffers_(group), autocast_(group.device(), precision) {
    for (const auto& model : models) {
      modes_.emplace_back(&*model, model->is_training());
      for (const auto& part : model->modules(false)) modes_.emplace_back(part.get(), part->is_training());
      buffers_.watch(model);
    }
    buffers_.begin_pass();
    for (const auto& model : models) model->eval();
  }
  EvaluationScope(const EvaluationScope&) = delete;
  EvaluationScope& operator=(const EvaluationScope&) = delete;
  ~EvaluationScope() {
    // Parents come first, so each module's own mode is the last word.
    for (const auto& [module, training] : modes_) module->train(training);
    buffers_.put_back();
    restore_generator_state(generators_);
  }

  void end_batch() { buffers_.end_micro_batch(false); }

 private:
  GeneratorState generators_;
  StepBuffers buffers_;
  std::vector<std::pair<torch::nn::Module*, bool>> modes_;
  at::NoGradGuard no_grad_;
  Autocast autocast_;
};

}  // namespace detail

/// One pass over a dataset in which every sample counts once: nothing is padded, and batches are cut and
/// added up in the same way on any number of ranks. Iterate it for this rank's batches, then call `finish`.
template <DataSource Source>
class Evaluation {
 public:
  using Batch = typename detail::Feed<Source>::Batch;

  /// Collective. `source` and `models` must outlive it.
  Evaluation(const Group& group, std::vector<ModelRef> models, Source& source,
             const EvaluationOptions& options)
      : group_(group),
        models_(std::move(models)),
        options_(options),
        tally_(group, detail::Tally::Route::group) {
    const auto micro_batch = options.micro_batch.value_or(0);
    detail::require(micro_batch > 0, "Evaluation: micro_batch is {}; give 1 or more", micro_batch);
    detail::require(options.max_batches.value_or(1) > 0,
                    "Evaluation: max_batches is {}; give 1 or more, or leave it out",
                    options.max_batches.value_or(1));
    feed_ = std::make_unique<detail::Feed<Source>>(
        source, group,
        detail::FeedOptions{.seed = options.seed.value_or(0),
                            .batch = micro_batch * group.size(),
                            .micro_batch = micro_batch,
                            .epoch_end = EpochEnd::short_step,
                            .max_steps_per_epoch = std::nullopt,
                            .loader = {.workers = options.workers, .shuffle = false}});
    feed_->start({});
  }

  auto begin() {
    detail::require<UsageError>(!std::exchange(begun_, true),
                                "Evaluation: it was iterated before; make a new one for another pass");
    scope_ = std::make_unique<detail::EvaluationScope>(group_, models_,
                                                       options_.precision.value_or(Precision::fp32));
    return Iterator(*this);
  }
  std::default_sentinel_t end() const { return {}; }

  /// Adds this batch's mean over `weight` samples or tokens. The result is the weighted mean.
  void add_mean(std::string_view name, const Number& mean, const Number& weight) {
    tally_.add(detail::metric_name(name), current(), detail::Form::weighted_mean, mean, weight);
  }
  void add_sum(std::string_view name, const Number& value) {
    tally_.add(detail::metric_name(name), current(), detail::Form::total, value, 0);
  }
  /// Keeps `rows`, one a sample, for the result.
  void gather(std::string_view name, const at::Tensor& rows) { rows_.add(name, current(), rows); }

  /// Collective: every rank must call this, once its loop has ended.
  EvaluationResult finish() {
    detail::require<UsageError>(std::exchange(complete_, false),
                                "Evaluation: finish() comes once, after a whole loop over the batches; to "
                                "evaluate part of the data, set max_batches");
    const detail::Place place(group_, "evaluation");
    tally_.start(-1);
    return {.samples = samples_, .metrics = tally_.finish().metrics(), .rows = rows_.join(group_)};
  }

 private:
  using Iterator = detail::LoopIterator<Evaluation, Batch>;
  friend Iterator;

  std::int64_t current() const {
    detail::require<UsageError>(batch_.has_value(),
                                "Evaluation: add and gather inside the loop over its batches");
    return first_batch_ + round_->share.begin + taken_ - 1;
  }

  Batch* advance() {
    if (batch_) scope_->end_batch();
    batch_.reset();
    while (!round_ || taken_ >= round_->present || round_->share.begin + taken_ >= wanted_) {
      if (!next_round()) return nullptr;
    }
    batch_.emplace(feed_->batch(taken_++));
    detail::rekey_default_generators(derive_seed(options_.seed.value_or(0), Purpose::evaluation, current()),
                                     group_.device());
    return &*batch_;
  }

  /// A round gives each rank one batch at most.
  bool next_round() {
    const auto limit = options_.max_batches.value_or(std::numeric_limits<std::int64_t>::max());
    if (round_) first_batch_ += round_->micro_batches;
    const bool ended = round_ && (round_->plan.after.epoch > 0 || first_batch_ >= limit);
    round_ = ended ? std::nullopt : feed_->next();
    complete_ = !round_ || round_->plan.before.epoch > 0;
    if (complete_) return false;

    const auto size = round_->plan.size;
    const auto micro_batch = *options_.micro_batch;
    wanted_ = std::min(options_.drop_last ? size / micro_batch : round_->micro_batches, limit - first_batch_);
    samples_ += std::min(size, wanted_ * micro_batch);
    taken_ = 0;
    return true;
  }

  void leave() noexcept {
    batch_.reset();
    scope_.reset();
  }

  Group group_;
  std::vector<ModelRef> models_;
  EvaluationOptions options_;
  std::unique_ptr<detail::Feed<Source>> feed_;
  detail::Tally tally_;
  detail::GatheredRows rows_;
  std::unique_ptr<detail::EvaluationScope> scope_;

  bool begun_ = false;
  bool complete_ = false;
  std::optional<detail::FedStep> round_;
  std::int64_t first_batch_ = 0;  ///< Of this round, counted over all ranks.
  std::int64_t wanted_ = 0;       ///< How many of the round's batches are evaluated.
  std::int64_t taken_ = 0;
  std::int64_t samples_ = 0;
  std::optional<Batch> batch_;
};

}  // namespace lockstep

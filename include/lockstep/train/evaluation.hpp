#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/core/detail/traits.hpp>
#include <lockstep/data/data_source.hpp>
#include <lockstep/data/detail/feed.hpp>
#include <lockstep/data/detail/source.hpp>
#include <lockstep/data/detail/step_reader.hpp>
#include <lockstep/data/detail/stream_use.hpp>
#include <lockstep/data/options.hpp>
#include <lockstep/model/model_ref.hpp>
#include <lockstep/train/autocast.hpp>
#include <lockstep/train/detail/totals.hpp>
#include <lockstep/train/update.hpp>

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <functional>
#include <iterator>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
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

/// An evaluation's totals, which are equal on every rank and for any number of ranks.
struct EvaluationResult {
  std::int64_t samples = 0;
  Metrics metrics{};
  /// What was gathered, by name: on the CPU, in the dataset's order.
  std::map<std::string, at::Tensor, std::less<>> rows{};
};

namespace detail {

class EvaluationScope;
class GatheredRows;

/// Collective. Readies the models as an evaluation's loop begins. Its result is held until that loop ends.
using PrepareModels = std::function<std::shared_ptr<void>()>;

/// An Evaluation, whatever the type of its batches. It goes in rounds, each of which gives a rank one batch
/// at most.
class EvaluationPass {
 public:
  EvaluationPass(Group group, std::vector<ModelRef> models, const EvaluationOptions& options,
                 PrepareModels prepare);
  ~EvaluationPass();
  ReadOptions batch_options() const;
  void begin();

  /// Loads this rank's next batch. False after the last.
  bool next_batch(Feed& feed);

  void leave() noexcept;
  std::vector<std::int64_t> indices(Feed& feed) const;
  void add_metric(std::string_view name, Aggregation aggregation, const Number& value, const Number& weight);
  void gather(std::string_view name, const at::Tensor& rows);

  /// Collective.
  EvaluationResult finish();

 private:
  std::int64_t current_batch() const;
  bool next_round(Feed& feed);

  Group group_;
  std::vector<ModelRef> models_;
  EvaluationOptions options_;
  PrepareModels prepare_;
  std::shared_ptr<void> prepared_;
  std::vector<MetricTerm> metrics_;
  std::unique_ptr<GatheredRows> rows_;
  std::unique_ptr<EvaluationScope> scope_;

  bool begun_ = false;
  bool complete_ = false;
  std::optional<StepShare> round_;
  std::int64_t first_batch_ = 0;  ///< This round's first batch, counted over all ranks.
  std::int64_t evaluated_ =
      0;                      ///< Batches of all ranks, up to the end of this round. Only for `max_batches`.
  std::int64_t wanted_ = 0;   ///< How many of this rank's batches in the round are evaluated.
  std::int64_t taken_ = 0;    ///< How many of the wanted batches the loop has had.
  std::int64_t samples_ = 0;  ///< The samples that this rank evaluates.
  std::optional<std::int64_t> batch_;  ///< The batch that the loop has, counted over all ranks.
};

}  // namespace detail

/// One pass over a dataset in which every sample counts once: nothing is padded, and batches are cut and
/// added up in the same way on any number of ranks. Iterate it for this rank's batches, then call `finish`.
template <detail::RequiredSource Source>
class Evaluation {
 public:
  using Batch = detail::BatchOf<Source>;

  /// Collective. `source` and `models` must outlive it.
  Evaluation(const Group& group, std::vector<ModelRef> models, Source& source,
             const EvaluationOptions& options, detail::PrepareModels prepare = {})
      : pass_(
            std::make_unique<detail::EvaluationPass>(group, std::move(models), options, std::move(prepare))),
        use_(std::make_unique<detail::StreamUse>(group, source, /*for_training=*/false)),
        feed_(std::make_unique<detail::Feed>(detail::any_source(source), group, pass_->batch_options())) {
    use_->begin();
    feed_->start({});
  }

  auto begin() {
    pass_->begin();
    return Iterator(*this);
  }
  std::default_sentinel_t end() const { return {}; }

  /// In the loop: the indices of this batch's samples. For a stream, their positions.
  std::vector<std::int64_t> indices() const { return pass_->indices(*feed_); }

  /// Adds this batch's mean over `weight` samples or tokens. The result is the weighted mean.
  void add_mean(std::string_view name, const Number& mean, const Number& weight) {
    pass_->add_metric(name, detail::Aggregation::weighted_mean, mean, weight);
  }
  void add_sum(std::string_view name, const Number& value) {
    pass_->add_metric(name, detail::Aggregation::sum, value, 0);
  }
  /// The same for each element of a vector, such as accuracy by class. On a GPU the host waits for the
  /// values.
  void add_vector_mean(std::string_view name, const at::Tensor& means, const at::Tensor& weights) {
    detail::for_each_element(name, means, weights, [&](const auto& element, double mean, double weight) {
      add_mean(element, mean, weight);
    });
  }
  void add_vector_sum(std::string_view name, const at::Tensor& values) {
    detail::for_each_element(name, values, {},
                             [&](const auto& element, double value, double) { add_sum(element, value); });
  }
  /// Keeps `rows`, one a sample, for the result.
  void gather(std::string_view name, const at::Tensor& rows) { pass_->gather(name, rows); }

  /// Collective: every rank must call this, once its loop has ended.
  EvaluationResult finish() { return pass_->finish(); }

 private:
  using Iterator = detail::LoopIterator<Evaluation, Batch>;
  friend Iterator;

  Batch* advance() { return pass_->next_batch(*feed_) ? &feed_->loaded<Batch>() : nullptr; }

  void leave() noexcept {
    feed_->unload();
    pass_->leave();
    feed_->stop();
    use_->end();
  }

  std::unique_ptr<detail::EvaluationPass> pass_;
  std::unique_ptr<detail::StreamUse> use_;
  std::unique_ptr<detail::Feed> feed_;
};

}  // namespace lockstep

#ifndef LOCKSTEP_COMPILED
#include <lockstep/train/evaluation_inl.hpp>
#endif

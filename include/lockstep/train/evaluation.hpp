#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/data/data_source.hpp>
#include <lockstep/detail/base/loop_iterator.hpp>
#include <lockstep/detail/loading/feed.hpp>
#include <lockstep/detail/loading/stream_use.hpp>
#include <lockstep/detail/step/control_message.hpp>
#include <lockstep/detail/step/evaluation_pass.hpp>
#include <lockstep/train/autocast.hpp>
#include <lockstep/train/evaluation_options.hpp>
#include <lockstep/train/evaluation_result.hpp>
#include <lockstep/train/model.hpp>
#include <lockstep/train/model_ref.hpp>
#include <lockstep/train/number.hpp>

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <iterator>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

namespace lockstep {

/// One pass over a dataset in which every sample counts once: nothing is padded, and batches are cut and
/// added up in the same way on any number of ranks. Iterate it for this rank's batches, then call `finish`.
template <DataSource Source>
class Evaluation {
 public:
  using Batch = typename detail::Feed<Source>::Batch;

  /// Collective. `source` and `models` must outlive it.
  Evaluation(const Group& group, std::vector<ModelRef> models, Source& source,
             const EvaluationOptions& options)
      : pass_(std::make_unique<detail::EvaluationPass>(group, std::move(models), options)),
        use_(std::make_unique<detail::StreamUse>(group, source, /*for_training=*/false)),
        feed_(std::make_unique<detail::Feed<Source>>(source, group, pass_->batch_options())) {
    use_->begin();
    feed_->start({});
  }

  auto begin() {
    pass_->begin();
    return Iterator(*this);
  }
  std::default_sentinel_t end() const { return {}; }

  /// Adds this batch's mean over `weight` samples or tokens. The result is the weighted mean.
  void add_mean(std::string_view name, const Number& mean, const Number& weight) {
    pass_->add_metric(name, detail::Aggregation::weighted_mean, mean, weight);
  }
  void add_sum(std::string_view name, const Number& value) {
    pass_->add_metric(name, detail::Aggregation::sum, value, 0);
  }
  /// Keeps `rows`, one a sample, for the result.
  void gather(std::string_view name, const at::Tensor& rows) { pass_->gather(name, rows); }

  /// Collective: every rank must call this, once its loop has ended.
  EvaluationResult finish() { return pass_->finish(); }

 private:
  using Iterator = detail::LoopIterator<Evaluation, Batch>;
  friend Iterator;

  Batch* advance() {
    batch_.reset();
    const bool more = pass_->next_batch([&] { return feed_->next(); },
                                        [&](std::int64_t local) { batch_.emplace(feed_->batch(local)); });
    return more ? &*batch_ : nullptr;
  }

  void leave() noexcept {
    batch_.reset();
    pass_->leave();
    feed_->stop();
    use_->end();
  }

  std::unique_ptr<detail::EvaluationPass> pass_;
  std::unique_ptr<detail::StreamUse> use_;
  std::unique_ptr<detail::Feed<Source>> feed_;
  std::optional<Batch> batch_;
};

}  // namespace lockstep

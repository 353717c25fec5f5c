#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/text.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/core/units.hpp>
#include <lockstep/data/detail/fetch.hpp>
#include <lockstep/data/detail/prefetcher.hpp>
#include <lockstep/data/detail/source.hpp>
#include <lockstep/data/detail/step_reader.hpp>
#include <lockstep/data/detail/transfer.hpp>
#include <lockstep/data/options.hpp>
#include <lockstep/plan/step_plan.hpp>

#include <ATen/Parallel.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <numeric>
#include <optional>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// Gives a load the same thread state on a worker as on the loop's thread, whatever scope the loop is in.
class LoadScope {
 public:
  LoadScope() { at::internal::lazy_init_num_threads(); }

 private:
  c10::InferenceMode no_inference_{false};
  c10::NoGradGuard no_gradients_;
  c10::impl::ExcludeDispatchKeyGuard no_autocast_{c10::autocast_dispatch_keyset};
};

/// This rank's micro-batches, step after step, loaded ahead. The source must outlive it.
template <class Source>
class Feed {
  using SampleRef = typename SourceKind<Source>::SampleRef;

 public:
  using Batch = decltype(SourceKind<Source>::load(std::declval<Source&>(), {}, Range(), SampleKeys()));

  Feed(Source& source, const Group& group, const BatchOptions& options)
      : source_(source),
        loader_(options.loader),
        micro_batch_(micro_batch_of(options, group.layout())),
        transfer_(group.device(), options.loader.workers > 0) {
    validate_batch_options(options);
    reader_ = SourceKind<Source>::make_reader(source, group, options);
  }

  Feed(const Feed&) = delete;
  Feed& operator=(const Feed&) = delete;
  ~Feed() { stop_queue(); }

  const StepOrder& order() const { return *reader_; }

  /// Before start(). Nothing is loaded for the steps whose numbers `is_unwanted` holds for.
  void pass_over(std::function<bool(std::int64_t)> is_unwanted) { is_unwanted_ = std::move(is_unwanted); }

  /// Before next(). The progress is all the state there is: nothing that was read ahead counts.
  void start(const Progress& progress) {
    stop_queue();
    current_.reset();
    reader_->start(progress);
    start_queue();
  }

  /// Returns once nothing reads the source any more. Only start() may follow.
  void stop() { stop_queue(); }

  /// Goes on epoch after epoch, and ends only with a stream that cannot restart. Collective if each rank has
  /// a stream of its own.
  std::optional<StepShare> next() {
    require<UsageError>(queue_.has_value(), "Feed: next() comes before start(); call start() first");
    for (; jobs_left_ > 0; --jobs_left_) queue_->drop();
    const auto* job = queue_->front();
    current_ = job != nullptr ? job->read : nullptr;
    if (!current_) return std::nullopt;
    jobs_left_ = job_count(*current_);

    auto step = current_->step;
    const auto agreement = reader_->agree(*current_, step);
    if (agreement == StepAgreement::ended) return std::nullopt;
    if (agreement == StepAgreement::reopen) {
      stop_queue();
      reader_->reopen(step);
      start_queue();
    }
    return step;
  }

  /// The current step's k-th micro-batch on this rank. Those asked for in order are ready; any other is
  /// loaded now, with the same result.
  Batch batch(std::int64_t k) {
    const auto local_micro_batches = current_ ? current_->step.local_micro_batches : 0;
    require<UsageError>(k >= 0 && k < local_micro_batches,
                        "Feed: micro-batch {} is asked for, but the step has {}", k, local_micro_batches);
    try {
      if (k < local_micro_batches - jobs_left_) return transfer_.receive(*load({current_, k}));
      for (; k > local_micro_batches - jobs_left_; --jobs_left_) queue_->drop();
      --jobs_left_;
      return transfer_.receive(*queue_->take());
    } catch (const SampleFailure& failure) {
      rethrow_with_samples(failure);
    }
  }

  /// Of that micro-batch's samples: their indices in a dataset, or their positions in a stream.
  std::vector<std::int64_t> indices(std::int64_t k) const {
    const auto part = part_of(*current_, k);
    std::vector<std::int64_t> all(static_cast<std::size_t>(part.size()));
    if constexpr (Dataset<Source>) {
      std::copy_n(current_->samples.begin() + part.begin, part.size(), all.begin());
    } else {
      std::iota(all.begin(), all.end(), current_->keys.first_position + part.begin);
    }
    return all;
  }

 private:
  struct Job {
    std::shared_ptr<const ReadStep<SampleRef>> read;
    std::int64_t k = 0;
  };
  using Loaded = std::optional<InTransit<Batch>>;

  /// A step in which this rank has no samples still goes through the queue, as one job that loads nothing.
  static std::int64_t job_count(const ReadStep<SampleRef>& read) {
    return std::max<std::int64_t>(read.step.local_micro_batches, 1);
  }

  void start_queue() {
    auto next_job = [this, job = Job()]() mutable -> std::optional<Job> {
      if (job.read && ++job.k < job_count(*job.read)) return job;
      const LoadScope scope;
      const auto stream_guard = transfer_.on_source_stream();
      auto read = reader_->read();
      if (!read) return std::nullopt;
      return job = {std::make_shared<const ReadStep<SampleRef>>(std::move(*read))};
    };
    transfer_.follow_current_stream();
    queue_.emplace(
        loader_.workers,
        static_cast<std::size_t>(loader_.workers) * static_cast<std::size_t>(loader_.prefetch),
        std::move(next_job), [this](const Job& job) { return load(job); },
        [this] { transfer_.bind_worker(); });
  }

  void stop_queue() {
    if (!queue_) return;
    queue_.reset();
    jobs_left_ = 0;
    transfer_.lead_current_stream();
  }

  Range part_of(const ReadStep<SampleRef>& read, std::int64_t k) const {
    return {k * micro_batch_, std::min((k + 1) * micro_batch_, std::ssize(read.samples))};
  }

  Loaded load(const Job& job) const {
    const auto& samples = job.read->samples;
    if (samples.empty() || (is_unwanted_ && is_unwanted_(job.read->step.plan.after.steps)))
      return std::nullopt;
    const auto part = part_of(*job.read, job.k);
    const LoadScope scope;
    return transfer_.send(
        [&] { return SourceKind<Source>::load(source_, samples, part, job.read->keys.from(part.begin)); });
  }

  Source& source_;
  LoaderOptions loader_;
  std::int64_t micro_batch_;
  std::function<bool(std::int64_t)> is_unwanted_;
  Transfer transfer_;
  std::unique_ptr<StepReader<SampleRef>> reader_;
  std::shared_ptr<const ReadStep<SampleRef>> current_;
  std::int64_t jobs_left_ = 0;  ///< Of the current step, still to come from the queue.
  std::optional<Prefetcher<Job, Loaded>> queue_;
};

}  // namespace lockstep::detail

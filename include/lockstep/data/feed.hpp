#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/data/prefetcher.hpp>
#include <lockstep/data/sample_failure.hpp>
#include <lockstep/data/source_kind.hpp>
#include <lockstep/data/step_reader.hpp>
#include <lockstep/data/transfer.hpp>

#include <ATen/Parallel.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <utility>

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
  using Unit = typename SourceKind<Source>::Unit;

 public:
  using Batch = decltype(SourceKind<Source>::load(std::declval<Source&>(), {}, Range(), SampleKeys()));

  Feed(Source& source, const Group& group, const FeedOptions& options)
      : source_(source), options_(options), transfer_(group.device()) {
    validate(options);
    reader_ = SourceKind<Source>::make_reader(source, group, options);
  }

  /// What must be equal on all ranks and on resume.
  NamedTexts identity() const { return reader_->identity(); }
  RunExtent extent(Amount length, std::optional<std::int64_t> tokens_per_sample) const {
    return reader_->extent(length, tokens_per_sample);
  }

  /// Before next(). The progress is all the state there is: nothing that was read ahead counts.
  void start(const Progress& progress) {
    stop_queue();
    current_.reset();
    reader_->start(progress);
    start_queue();
  }

  /// Goes on epoch after epoch, and ends only with a stream that cannot restart. Collective if each rank has
  /// a stream of its own.
  std::optional<FedStep> next() {
    require<UsageError>(queue_.has_value(), "Feed: next() comes before start(); call start() first");
    for (; jobs_left_ > 0; --jobs_left_) queue_->drop();
    const auto* job = queue_->front();
    current_ = job != nullptr ? job->read : nullptr;
    if (!current_) return std::nullopt;
    jobs_left_ = job_count(*current_);

    auto step = current_->step;
    const auto settled = reader_->settle(*current_, step);
    if (settled == Settled::ended) return std::nullopt;
    if (settled == Settled::reopen) {
      stop_queue();
      reader_->reopen(step);
      start_queue();
    }
    return step;
  }

  /// The current step's k-th micro-batch on this rank. Those asked for in order are ready; any other is
  /// loaded now, with the same result.
  Batch batch(std::int64_t k) {
    const auto present = current_ ? current_->step.present : 0;
    require<UsageError>(k >= 0 && k < present, "Feed: micro-batch {} is asked for, but the step has {}", k,
                        present);
    try {
      if (k < present - jobs_left_) return transfer_.receive(*load({current_, k}));
      for (; k > present - jobs_left_; --jobs_left_) queue_->drop();
      --jobs_left_;
      return transfer_.receive(*queue_->take());
    } catch (const SampleFailure& failure) {
      rethrow_with_samples(failure);
    }
  }

 private:
  struct Job {
    std::shared_ptr<const ReadStep<Unit>> read;
    std::int64_t k = 0;
  };
  using Loaded = std::optional<InTransit<Batch>>;

  /// A step in which this rank has no samples still goes through the queue, as one job that loads nothing.
  static std::int64_t job_count(const ReadStep<Unit>& read) {
    return std::max<std::int64_t>(read.step.present, 1);
  }

  void start_queue() {
    auto next_job = [this, job = Job()]() mutable -> std::optional<Job> {
      if (job.read && ++job.k < job_count(*job.read)) return job;
      const LoadScope scope;
      auto read = reader_->read();
      if (!read) return std::nullopt;
      return job = {std::make_shared<const ReadStep<Unit>>(std::move(*read))};
    };
    const auto& loader = options_.loader;
    transfer_.follow_current_stream();
    queue_.emplace(loader.workers,
                   static_cast<std::size_t>(loader.workers) * static_cast<std::size_t>(loader.prefetch),
                   std::move(next_job), [this](const Job& job) { return load(job); });
  }

  void stop_queue() {
    queue_.reset();
    jobs_left_ = 0;
  }

  Loaded load(const Job& job) const {
    const auto& units = job.read->units;
    if (units.empty()) return std::nullopt;
    const auto first = job.k * options_.micro_batch;
    const Range part{first, std::min(first + options_.micro_batch, std::ssize(units))};
    const LoadScope scope;
    return transfer_.send(
        [&] { return SourceKind<Source>::load(source_, units, part, job.read->keys.from(first)); });
  }

  Source& source_;
  FeedOptions options_;
  Transfer transfer_;
  std::unique_ptr<StepReader<Unit>> reader_;
  std::shared_ptr<const ReadStep<Unit>> current_;
  std::int64_t jobs_left_ = 0;                    ///< Of the current step, still to come from the queue.
  std::optional<Prefetcher<Job, Loaded>> queue_;  ///< Last, so that its workers stop before all else goes.
};

}  // namespace lockstep::detail

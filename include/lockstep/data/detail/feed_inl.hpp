#pragma once

#include <lockstep/core/detail/require.hpp>
#include <lockstep/data/detail/contents_digest.hpp>
#include <lockstep/data/detail/feed.hpp>
#include <lockstep/data/detail/fetch.hpp>
#include <lockstep/data/detail/prefetcher.hpp>
#include <lockstep/data/detail/reading.hpp>
#include <lockstep/data/detail/transfer.hpp>
#include <lockstep/plan/progress.hpp>
#include <lockstep/random/detail/generators.hpp>
#include <lockstep/random/detail/keyed_draws.hpp>
#include <lockstep/random/seed.hpp>

#include <ATen/Parallel.h>
#include <c10/core/GradMode.h>
#include <c10/core/InferenceMode.h>
#include <c10/core/impl/LocalDispatchKeySet.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <exception>
#include <stdexcept>
#include <utility>

namespace lockstep::detail {

/// Throws the very object that the dataset threw. The samples are added to its message, or are printed if
/// its type leaves no way to do that.
[[noreturn]] inline void rethrow_with_samples(const SampleFailure& failure) {
  const auto note = "while loading " + failure.samples;
  // Assigning to the standard base replaces the message and keeps the derived type.
  const auto append = [&]<class Base>(Base& error) {
    error = Base(fmt::format("{} ({})", error.Base::what(), note));
    return std::string_view(error.what()).find(note) != std::string_view::npos;
  };
  bool noted = true;
  try {
    std::rethrow_exception(failure.cause);
  } catch (c10::Error& error) {
    error.add_context(note);
  } catch (std::runtime_error& error) {
    noted = append(error);
  } catch (std::logic_error& error) {
    noted = append(error);
  } catch (...) {
    noted = false;
  }
  if (!noted) warn("an exception was thrown {}", note);
  std::rethrow_exception(failure.cause);
}

/// The loading of one micro-batch. A step in which this rank has no samples is one job that loads nothing.
struct Feed::Job {
  std::shared_ptr<const ReadStep> read;
  std::int64_t k = 0;

  static std::int64_t count_in(const ReadStep& step) {
    return std::max<std::int64_t>(step.step.local_micro_batches, 1);
  }

  InTransit run(Feed& feed) const;
};

struct Feed::Pipeline {
  Pipeline(c10::Device device, bool workers) : transfer(device, workers) {}

  Transfer transfer;
  std::optional<Prefetcher<Job, InTransit>> queue;
};

/// Gives the source the same thread state on a worker as on the loop's thread, whatever scope the loop is in.
class Feed::LoadScope {
 public:
  explicit LoadScope(Feed& feed)
      : feed_(feed),
        stream_guard_(feed.pipeline_->transfer.on_source_stream()),
        draws_(!feed.has_loaded_ || feed.source_seeds_) {
    at::internal::lazy_init_num_threads();
  }
  LoadScope(const LoadScope&) = delete;
  LoadScope& operator=(const LoadScope&) = delete;
  ~LoadScope() {
    if (draws_.was_reseeded()) feed_.source_seeds_ = true;
  }

 private:
  Feed& feed_;
  c10::InferenceMode no_inference_{false};
  c10::NoGradGuard no_gradients_;
  c10::impl::ExcludeDispatchKeyGuard no_autocast_{c10::autocast_dispatch_keyset};
  c10::OptionalStreamGuard stream_guard_;
  KeyedDraws draws_;
};

LOCKSTEP_INLINE InTransit Feed::Job::run(Feed& feed) const {
  if (!feed.is_wanted(*read)) return {};
  const LoadScope scope(feed);
  return feed.pipeline_->transfer.send(feed.source_->load(*read, read->step.samples_of(k)));
}

LOCKSTEP_INLINE Feed::Feed(std::unique_ptr<AnySource> source, const Group& group, const ReadOptions& options)
    : source_(std::move(source)), group_(group) {
  set_options(options);
  pipeline_ = std::make_unique<Pipeline>(group.device(), options_.loader.workers > 0);
}

LOCKSTEP_INLINE void Feed::set_options(const ReadOptions& options) {
  if (pipeline_) stop();
  options_ = source_->fitted(options);
  validate_batch_options(options_);
  options_.batch = options_.batch.value_or(options_.micro_batch.value_or(1));
  reader_ = source_->make_reader(group_, options_);
}

LOCKSTEP_INLINE Feed::~Feed() { stop(); }

LOCKSTEP_INLINE DataContents Feed::contents_in_memory() const {
  ContentsDigest digest;
  return source_->visit_all([&](const at::Tensor& tensor) { digest.add(tensor); }) ? digest.contents()
                                                                                   : DataContents();
}

LOCKSTEP_INLINE bool Feed::can_fetch_contents() const {
  return source_->samples_to_compare() > 0 && summary().digest.empty();
}

LOCKSTEP_INLINE DataContents Feed::fetch_contents() {
  const auto contents = fetch_contents_once();
  return contents.checksum == fetch_contents_once().checksum ? contents : DataContents();
}

LOCKSTEP_INLINE DataContents Feed::fetch_contents_once() {
  const auto generators = generator_state(group_.device());
  const auto afterwards = c10::make_scope_exit([&] { restore_generator_state(generators); });
  const LoadScope scope(*this);
  next_draw_key = 0;
  source_->set_epoch(0);
  const auto size = reader_->identity().shape.size.value_or(0);
  const auto count = std::min(size, source_->samples_to_compare());
  ContentsDigest digest;
  for (std::int64_t k = 0; k < count; ++k) {
    const ReadStep read{.indices = {size / count * k + size % count * k / count}, .keys = {0, k}};
    try {
      source_->load(read, {0, 1})->visit_tensors([&](const at::Tensor& tensor) { digest.add(tensor); });
    } catch (const SampleFailure&) {  // NOLINT(bugprone-empty-catch): the run may never ask for this sample.
    }
  }
  return digest.contents();
}

LOCKSTEP_INLINE void Feed::start(const Progress& progress, std::vector<Range> unwanted) {
  stop();
  unwanted_ = std::move(unwanted);
  current_.reset();
  {
    const LoadScope scope(*this);
    reader_->start(progress);
  }
  start_queue(progress.epoch);
}

LOCKSTEP_INLINE void Feed::stop() {
  is_started_ = false;
  if (!pipeline_->queue) return;
  pipeline_->queue.reset();
  jobs_left_ = 0;
  pipeline_->transfer.lead_current_stream();
}

LOCKSTEP_INLINE std::optional<StepShare> Feed::next() {
  require<UsageError>(is_started_, "Feed: next() comes before start(); call start() first");
  if (next_epoch_) {
    stop();
    {
      const LoadScope scope(*this);
      reader_->reopen();
    }
    start_queue(*next_epoch_);
  }
  auto& queue = pipeline_->queue;
  for (; jobs_left_ > 0; --jobs_left_) queue->drop();
  const auto* job = queue->front();
  current_ = job != nullptr ? job->read : nullptr;
  if (!current_) return std::nullopt;
  jobs_left_ = Job::count_in(*current_);

  auto step = current_->step;
  const auto agreement = reader_->agree(*current_, step);
  if (agreement == StepAgreement::ended) return std::nullopt;
  if (agreement == StepAgreement::reopen) {
    stop();
    is_started_ = true;
    const LoadScope scope(*this);
    reader_->close(step);
  }
  if (agreement == StepAgreement::reopen || current_->step.plan.ends_epoch())
    next_epoch_ = step.plan.after.epoch;
  return step;
}

LOCKSTEP_INLINE AnyBatch& Feed::load(std::int64_t k) {
  unload();
  const auto count = current_ ? current_->step.local_micro_batches : 0;
  require<UsageError>(k >= 0 && k < count, "Feed: micro-batch {} is asked for, but the step has {}", k,
                      count);
  auto& [transfer, queue] = *pipeline_;
  try {
    if (k < count - jobs_left_) {
      loaded_ = transfer.receive(Job{current_, k}.run(*this));
    } else {
      for (; k > count - jobs_left_; --jobs_left_) queue->drop();
      --jobs_left_;
      loaded_ = transfer.receive(queue->take());
      if (!has_loaded_) {
        has_loaded_ = true;
        start_workers();
      }
    }
  } catch (const SampleFailure& failure) {
    rethrow_with_samples(failure);
  }
  return *loaded_;
}

LOCKSTEP_INLINE std::vector<std::int64_t> Feed::indices(std::int64_t k) const {
  return source_->indices(*current_, current_->step.samples_of(k));
}

LOCKSTEP_INLINE void Feed::start_queue(std::int64_t epoch) {
  pipeline_->transfer.follow_current_stream();
  if (options_.tells_epochs) {
    const LoadScope scope(*this);
    next_draw_key = derive_seed(options_.seed, Purpose::stream, epoch);
    source_->set_epoch(epoch);
  }
  auto next_job = [this, job = Job()]() mutable -> std::optional<Job> {
    if (job.read && ++job.k < Job::count_in(*job.read)) return job;
    if (job.read && job.read->step.plan.ends_epoch()) return std::nullopt;
    const LoadScope scope(*this);
    auto read = reader_->read();
    if (!read) return std::nullopt;
    return job = {std::make_shared<const ReadStep>(std::move(*read))};
  };
  const auto& loader = options_.loader;
  pipeline_->queue.emplace(
      0, static_cast<std::size_t>(loader.workers) * static_cast<std::size_t>(loader.prefetch),
      std::move(next_job), [this](const Job& job) { return job.run(*this); });
  if (has_loaded_) start_workers();
  next_epoch_.reset();
  is_started_ = true;
}

LOCKSTEP_INLINE void Feed::start_workers() {
  if (!source_seeds_)
    pipeline_->queue->add_workers(options_.loader.workers, [this] { pipeline_->transfer.bind_worker(); });
}

LOCKSTEP_INLINE bool Feed::is_wanted(const ReadStep& read) const {
  const auto holds_it = [&](const Range& steps) { return steps.contains(read.step.plan.after.steps); };
  return !read.indices.empty() && std::ranges::none_of(unwanted_, holds_it);
}

}  // namespace lockstep::detail

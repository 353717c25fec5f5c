#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/core/detail/math.hpp>
#include <lockstep/data/detail/contents.hpp>
#include <lockstep/data/detail/fetch.hpp>
#include <lockstep/data/detail/source.hpp>
#include <lockstep/data/detail/step_reader.hpp>
#include <lockstep/data/options.hpp>
#include <lockstep/plan/progress.hpp>

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <type_traits>
#include <vector>

namespace lockstep::detail {

/// This rank's micro-batches, step after step, loaded ahead and moved to the device. `Run`, `Loader` and
/// `Evaluation` take their data through this alone. Nothing is loaded ahead across the end of an epoch, at
/// which the program may change its data.
class Feed {
 public:
  Feed(std::unique_ptr<AnySource> source, const Group& group, const ReadOptions& options);
  Feed(const Feed&) = delete;
  Feed& operator=(const Feed&) = delete;
  ~Feed();

  const StepReader& reader() const { return *reader_; }
  DataSummary summary() const { return source_->summary(); }

  /// Before `start`: reads with other options.
  void set_options(const ReadOptions& options);

  /// Nothing is known unless the source is a dataset in memory.
  DataContents contents_in_memory() const;

  /// True for a dataset that has no digest.
  bool can_fetch_contents() const;

  /// Before `start`. The contents of evenly spaced samples. Nothing is known if fetching them again gives
  /// others.
  DataContents fetch_contents();

  /// Begins to read after `progress`, which is all the state there is: nothing that was read ahead counts.
  /// Nothing is loaded for the steps whose numbers are in `unwanted`.
  void start(const Progress& progress, std::vector<Range> unwanted = {});

  /// Returns once nothing reads the source any more. Only start() may follow.
  void stop();

  /// The next step. Goes on epoch after epoch, and ends only with a stream that cannot restart. Collective if
  /// each rank has a stream of its own.
  std::optional<StepShare> next();

  /// Makes this rank's k-th micro-batch of the step the loaded one. Those asked for in order are ready; any
  /// other is loaded now, with the same result.
  AnyBatch& load(std::int64_t k);

  void unload() noexcept { loaded_.reset(); }

  /// The loaded micro-batch, as the type that the source gives.
  template <class Batch>
  std::remove_reference_t<Batch>& loaded() const {
    return static_cast<HeldBatch<Batch>&>(*loaded_).batch;
  }

  /// The indices in a dataset, or the positions in a stream, of the k-th micro-batch's samples.
  std::vector<std::int64_t> indices(std::int64_t k) const;

 private:
  struct Job;
  struct Pipeline;

  class LoadScope;

  void start_queue(std::int64_t epoch);
  void start_workers();
  DataContents fetch_contents_once();
  bool is_wanted(const ReadStep& read) const;

  std::unique_ptr<AnySource> source_;
  Group group_;
  ReadOptions options_;
  std::unique_ptr<StepReader> reader_;
  std::vector<Range> unwanted_;
  bool is_started_ = false;
  std::optional<std::int64_t> next_epoch_;  ///< Set while reading waits at the end of an epoch.
  /// Workers start after the first load, unless the source has seeded the default generator, which the loop
  /// uses too.
  bool has_loaded_ = false;
  bool source_seeds_ = false;
  std::shared_ptr<const ReadStep> current_;
  std::int64_t jobs_left_ = 0;  ///< The current step's jobs that are still to come from the queue.
  std::unique_ptr<AnyBatch> loaded_;
  std::unique_ptr<Pipeline> pipeline_;
};

}  // namespace lockstep::detail

#ifndef LOCKSTEP_COMPILED
#include <lockstep/data/detail/feed_inl.hpp>
#endif

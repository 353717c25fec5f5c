// Adaptors that put the components into `torch::data::make_data_loader`.
#pragma once

#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/model/detail/tensors.hpp>
#include <lockstep/plan/batch_schedule.hpp>
#include <lockstep/plan/iterable_shard.hpp>
#include <lockstep/plan/options.hpp>
#include <lockstep/plan/sampler.hpp>
#include <lockstep/random/seed.hpp>

#include <ATen/core/Generator.h>
#include <torch/data/dataloader.h>
#include <torch/data/datasets/base.h>
#include <torch/data/datasets/map.h>
#include <torch/data/worker_exception.h>

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <iterator>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

namespace lockstep {
namespace detail {

/// An ordinary dataset sees only the indices.
struct SampleRequest : std::vector<std::size_t> {
  std::uint64_t seed = 0;
  ShardBatch<std::int64_t> batch{};
};

/// False for a type of batch that this cannot empty.
template <class Batch>
bool make_empty(Batch& batch) {
  if constexpr (instance_of<Batch, std::vector>) {
    batch.clear();
    return true;
  } else if constexpr (ExampleLike<Batch>) {
    if constexpr (std::same_as<typename Batch::DataType, at::Tensor> &&
                  (std::same_as<typename Batch::TargetType, at::Tensor> ||
                   std::is_void_v<typename Batch::TargetType>)) {
      for_each_tensor(batch, [](at::Tensor& rows) { rows = rows.dim() > 0 ? rows.narrow(0, 0, 0) : rows; });
      return true;
    }
  }
  return false;
}

template <class D>
using SeededBatch = std::vector<decltype(std::declval<D&>().get(0, std::declval<at::Generator&>()))>;

}  // namespace detail

/// The batch that `TorchSampler::epoch_of` last gave.
struct LoadedBatch {
  std::int64_t samples = 0;  ///< In the whole step, over all replicas, padding aside.
  std::int64_t padding = 0;  ///< The last so many of this replica's samples are repeats.
};

/// A DistributedSampler for LibTorch's loader. Copies share one state, so the loader's cannot go stale.
/// That loader cannot deliver an empty batch, so it loads one sample of padding, which `epoch_of` takes out
/// of a vector or an Example.
class TorchSampler {
  struct Shared;

 public:
  using BatchRequestType = detail::SampleRequest;

  struct State {
    int version = 1;
    DistributedSampler::State sampler{};
    std::int64_t samples = 0;  ///< Consumed in all epochs.
    std::string schedule{};

    void fields(auto&& field) {
      field("version", version);
      field("sampler", sampler);
      field("samples", samples);
      field("schedule", schedule);
    }
    bool operator==(const State&) const = default;
  };

  /// What is left of an epoch. It counts the batches that reach the loop, not those that were fetched ahead.
  template <class Loader>
  class Epoch {
    using Inner = decltype(std::declval<Loader&>().begin());

   public:
    struct Iterator {
      Epoch* epoch;

      auto& operator*() const { return *epoch->inner_; }
      void operator++() {
        ++epoch->inner_;
        epoch->arrive();
      }
      bool operator==(std::default_sentinel_t) const { return epoch->ended_; }
    };

    Epoch(std::shared_ptr<Shared> shared, Loader& loader)
        : shared_(std::move(shared)), loader_(&loader), inner_(start()) {}
    Epoch(const Epoch&) = delete;
    Epoch& operator=(const Epoch&) = delete;

    /// After a `break`, waits for the workers: the loader refuses to begin while they have jobs.
    ~Epoch() {
      shared_->drained = true;
      while (!ended_) {
        try {
          ended_ = inner_ == loader_->end();
          if (!ended_) ++inner_;
        } catch (const torch::data::WorkerException&) {
          continue;  // Nobody wants that batch.
        } catch (...) {
          break;
        }
      }
      shared_->in_epoch_loop = false;
    }

    Iterator begin() {
      arrive();
      return {this};
    }
    std::default_sentinel_t end() const { return {}; }

   private:
    Inner start() {
      detail::require<UsageError>(!shared_->in_epoch_loop,
                                  "TorchSampler: another epoch is being iterated; let that loop end first");
      detail::require<UsageError>(loader_->options().enforce_ordering,
                                  "TorchSampler: the loader may reorder batches; leave enforce_ordering on");
      shared_->in_epoch_loop = true;
      try {
        return loader_->begin();
      } catch (...) {
        shared_->in_epoch_loop = false;
        throw;
      }
    }

    void arrive() {
      ended_ = inner_ == loader_->end();
      if (ended_) return shared_->finish_epoch();
      if (shared_->deliver() && detail::make_empty(*inner_)) shared_->last.padding = 0;
    }

    std::shared_ptr<Shared> shared_;
    Loader* loader_;
    Inner inner_;
    bool ended_ = false;
  };

  /// The loader's batch size applies.
  explicit TorchSampler(const SamplerOptions& options) : shared_(std::make_shared<Shared>(options)) {}

  /// The schedule gives each step's global batch, whatever the loader's batch size.
  TorchSampler(SamplerOptions options, const BatchSchedule& batch);

  /// `for (auto& batch : sampler.epoch_of(*loader))`
  template <class Loader>
  Epoch<Loader> epoch_of(Loader& loader) const {
    return {shared_, loader};
  }

  std::int64_t epoch() const { return state().sampler.epoch; }
  const LoadedBatch& last_batch() const { return shared_->last; }
  /// The step that the latest batch is a part of.
  StepSize last_step() const { return shared_->last_step; }

  /// Resumes after the batch that the loop has now.
  State state() const;

  void restore(const State& state);

  /// For the loader, which calls it as each pass begins.
  void reset(std::optional<std::size_t> = std::nullopt);

  /// For the loader.
  std::optional<BatchRequestType> next(std::size_t batch_size);

 private:
  struct Fetched {
    StepSize step;
    std::int64_t padding;
    bool is_empty;
  };

  struct Shared {
    explicit Shared(const SamplerOptions& options) : ahead(options), done{.sampler = ahead.state()} {}

    std::int64_t size_of_next(std::int64_t from_loader) const {
      if (schedule) return schedule->size_at(samples_ahead);
      const auto own = ahead.options().batch_size;
      detail::require(own == 1 || own == from_loader,
                      "TorchSampler: batch_size is {} here and {} in the loader; set it in the loader alone",
                      own, from_loader);

      return from_loader;
    }

    /// True if the batch stands for an empty one.
    bool deliver() {
      detail::require<UsageError>(!fetched.empty(),
                                  "TorchSampler: the loader has another sampler; make it with this one");
      last_step = fetched.front().step;
      last = {last_step.samples, fetched.front().padding};
      const bool is_empty = fetched.front().is_empty;
      fetched.pop_front();
      done.sampler.position += last.samples;
      done.samples += last.samples;
      return is_empty;
    }

    void finish_epoch() {
      ++done.sampler.epoch;
      done.sampler.position = 0;
    }

    DistributedSampler ahead;  // As far as the loader has fetched.
    State done;                // As far as the loop has come.
    std::optional<BatchSchedule> schedule;
    std::int64_t samples_ahead = 0;
    std::deque<Fetched> fetched;
    LoadedBatch last;
    StepSize last_step;
    bool in_epoch_loop = false;      // An Epoch is alive.
    bool iterated_directly = false;  // The loader's last pass began without one.
    bool drained = false;
  };

  std::shared_ptr<Shared> shared_;
};

/// A dataset whose `get(index, generator)` draws from the sample's own generator.
template <class D>
concept SeededSamples = requires(D dataset, at::Generator generator) {
  dataset.get(std::size_t{}, generator);
  { dataset.size() } -> std::convertible_to<std::optional<std::size_t>>;
};

/// Gives each sample its `seed_worker` generator, so that any number of workers loads the same data.
/// Its loader needs a TorchSampler, whose seed it uses.
template <SeededSamples D>
class SeededDataset : public torch::data::datasets::BatchDataset<SeededDataset<D>, detail::SeededBatch<D>,
                                                                 detail::SampleRequest> {
 public:
  explicit SeededDataset(D dataset) : dataset_(std::move(dataset)) {}

  detail::SeededBatch<D> get_batch(detail::SampleRequest request) override {
    detail::SeededBatch<D> samples;
    samples.reserve(request.size());
    for (std::size_t i = 0; i < request.size(); ++i) {
      auto generator = seed_worker(request.seed, request.batch.position(i));
      samples.push_back(dataset_.get(request[i], generator));
    }
    return samples;
  }

  std::optional<std::size_t> size() const override { return dataset_.size(); }

 private:
  D dataset_;
};

/// An IterableDatasetShard as a stateful dataset, for a loader with no workers. The shard must outlive it,
/// sets the batch size, and has the state to save.
template <class Source>
class TorchStream
    : public torch::data::datasets::BatchDataset<
          TorchStream<Source>, std::optional<std::vector<typename IterableDatasetShard<Source>::Item>>,
          std::size_t> {
  using Items = std::vector<typename IterableDatasetShard<Source>::Item>;

 public:
  explicit TorchStream(IterableDatasetShard<Source>& shard) : shard_(&shard) {}

  std::optional<Items> get_batch(std::size_t) override {
    detail::require<UsageError>(std::this_thread::get_id() == loop_thread_,
                                "TorchStream: workers would reorder the stream; give the loader workers(0)");
    auto batch = shard_->next_batch();
    return batch ? std::optional(std::move(batch->items)) : std::nullopt;
  }

  std::optional<std::size_t> size() const override { return std::nullopt; }
  void reset() { loop_thread_ = std::this_thread::get_id(); }

 private:
  IterableDatasetShard<Source>* shard_;
  std::thread::id loop_thread_;
};

}  // namespace lockstep

#ifndef LOCKSTEP_COMPILED
#include <lockstep/data/torch_loader_inl.hpp>
#endif

#pragma once

// Adaptors that put the components into `torch::data::make_data_loader`.

#include <lockstep/core/error.hpp>
#include <lockstep/data/torch_sampler.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/loading/sample_request.hpp>
#include <lockstep/plan/iterable_shard.hpp>
#include <lockstep/random/seed.hpp>

#include <ATen/core/Generator.h>
#include <torch/data/dataloader.h>
#include <torch/data/datasets/base.h>
#include <torch/data/datasets/map.h>

#include <concepts>
#include <cstddef>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

namespace lockstep {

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

#pragma once

#include <lockstep/core/detail/require.hpp>
#include <lockstep/data/dataset.hpp>
#include <lockstep/data/detail/fetch.hpp>
#include <lockstep/plan/shards.hpp>

#include <ATen/core/Generator.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace lockstep {

/// Consecutive samples of a dataset. It is read, collated and shuffled in the same way as the whole.
template <Dataset Whole>
class Subset {
 public:
  Subset(std::shared_ptr<Whole> whole, std::int64_t first, std::int64_t count)
      : whole_(std::move(whole)), first_(first), count_(count) {
    detail::require(whole_ != nullptr, "Subset: the dataset is null; give one");
    const auto total = detail::sample_count(*whole_);
    detail::require(first >= 0 && count >= 0 && count <= total - first,
                    "Subset: {} samples from {} on do not lie within the dataset's {}", count, first, total);
    if constexpr (detail::HasShards<Whole>) shards_ = clip(whole_->shards());
  }

  std::int64_t size() const { return count_; }
  const Shards& shards() const
    requires detail::HasShards<Whole>
  {
    return shards_;
  }

  std::string digest() const
    requires detail::HasDigest<Whole>
  {
    return whole_->digest() + from_first();
  }

  void set_epoch(std::int64_t epoch) const { detail::tell_epoch(*whole_, epoch); }

  auto get(std::int64_t index) const
    requires detail::GetsItems<Whole> && (!detail::GetsRandomItems<Whole>)
  {
    return detail::get_item(*whole_, shift(index), {});
  }
  auto get(std::int64_t index, at::Generator& generator) const
    requires detail::GetsRandomItems<Whole>
  {
    return whole_->get(shift(index), generator);
  }
  auto get_batch(std::span<const std::int64_t> indices) const
    requires detail::GetsBatches<Whole> || (detail::GetsTorchBatches<Whole> && !detail::GetsItems<Whole>)
  {
    if constexpr (detail::GetsBatches<Whole>) {
      return whole_->get_batch(detail::Indices(shift(indices)));
    } else {
      return detail::get_whole_batch(*whole_, shift(indices), {});
    }
  }
  auto get_batch(std::span<const std::int64_t> indices, std::span<at::Generator> generators) const
    requires detail::GetsRandomBatches<Whole>
  {
    return whole_->get_batch(detail::Indices(shift(indices)), generators);
  }
  template <class Item>
  auto collate(std::vector<Item> items) const {
    return detail::collate_for(*whole_, std::move(items));
  }

 private:
  friend bool wraps_files(const Subset& subset) { return detail::reads_files(*subset.whole_); }
  friend bool visit_rows(const Subset& subset, detail::Range rows, detail::TensorVisitor visit) {
    return detail::visit_if_in_memory(*subset.whole_, {subset.first_ + rows.begin, subset.first_ + rows.end},
                                      visit);
  }

  std::int64_t shift(std::int64_t index) const {
    detail::require(index >= 0 && index < count_, "Subset: index is {}; give 0 to {}", index, count_ - 1);
    return first_ + index;
  }
  std::vector<std::int64_t> shift(std::span<const std::int64_t> indices) const {
    std::vector<std::int64_t> shifted(indices.begin(), indices.end());
    for (auto& index : shifted) index = shift(index);
    return shifted;
  }

  std::string from_first() const { return first_ == 0 ? "" : " from sample " + std::to_string(first_); }

  Shards clip(const Shards& all) const {
    const auto start = [&](std::int64_t shard) {
      return std::clamp(all.start(shard), first_, first_ + count_);
    };
    std::vector<std::int64_t> sizes;
    sizes.reserve(static_cast<std::size_t>(all.count()));
    for (std::int64_t shard = 0; shard < all.count(); ++shard)
      sizes.push_back(start(shard + 1) - start(shard));
    auto origin = all.origin();
    if (!origin.digest.empty()) origin.digest += from_first();
    return Shards(sizes, all.shuffle(), origin);
  }

  std::shared_ptr<Whole> whole_;
  std::int64_t first_;
  std::int64_t count_;
  Shards shards_;
};

/// All but the last `count` samples, and those: `auto [training, validation] = hold_out(dataset, 1000);`.
template <Dataset Whole>
std::pair<Subset<Whole>, Subset<Whole>> hold_out(Whole dataset, std::int64_t count) {
  const auto whole = std::make_shared<Whole>(std::move(dataset));
  const auto total = detail::sample_count(*whole);
  detail::require(count >= 0 && count < total,
                  "hold_out: count is {}; give fewer than the dataset's {} samples", count, total);
  return {{whole, 0, total - count}, {whole, total - count, count}};
}

}  // namespace lockstep

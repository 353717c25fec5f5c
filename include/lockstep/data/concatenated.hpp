#pragma once

#include <lockstep/core/detail/require.hpp>
#include <lockstep/data/dataset.hpp>
#include <lockstep/data/detail/fetch.hpp>
#include <lockstep/model/detail/tensors.hpp>

#include <ATen/core/Generator.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace lockstep {

/// Datasets of one type, one after another, as a Mixture needs them. If they give items, the first one
/// collates those. If they give only batches, those are joined row by row.
template <Dataset Source>
class Concatenated {
  static constexpr bool by_items =
      !detail::GetsRandomBatches<Source> && (detail::GetsItems<Source> || detail::GetsRandomItems<Source>);

 public:
  explicit Concatenated(std::vector<Source> sources)
      : sources_(std::make_shared<std::vector<Source>>(std::move(sources))) {
    detail::require(!sources_->empty(), "Concatenated: there is no dataset; give 1 or more");
    for (auto& source : *sources_) starts_.push_back(starts_.back() + detail::sample_count(source));
  }

  std::int64_t size() const { return starts_.back(); }

  std::string digest() const {
    std::string all;
    for (const auto& source : *sources_) all += (all.empty() ? "" : " ") + detail::summarise(source).digest;
    return all;
  }

  void set_epoch(std::int64_t epoch) const {
    for (auto& source : *sources_) detail::tell_epoch(source, epoch);
  }

  auto get(std::int64_t index) const
    requires(by_items && !detail::GetsRandomItems<Source>)
  {
    const auto [source, within] = find(index);
    return detail::get_item(*source, within, {});
  }

  auto get(std::int64_t index, at::Generator& generator) const
    requires(by_items && detail::GetsRandomItems<Source>)
  {
    const auto [source, within] = find(index);
    return source->get(within, generator);
  }

  auto get_batch(detail::Indices indices) const
    requires(!by_items && !detail::GetsRandomBatches<Source>)
  {
    return join(indices, [](Source& source, detail::Indices own, const auto& /*rows*/) {
      return detail::get_whole_batch(source, own, {});
    });
  }

  auto get_batch(detail::Indices indices, std::span<at::Generator> generators) const
    requires detail::GetsRandomBatches<Source>
  {
    return join(indices, [&](Source& source, detail::Indices own, const std::vector<std::int64_t>& rows) {
      std::vector<at::Generator> theirs(rows.size());
      std::ranges::transform(rows, theirs.begin(),
                             [&](std::int64_t row) { return generators[static_cast<std::size_t>(row)]; });
      return source.get_batch(own, std::span(theirs));
    });
  }

  template <class Item>
  auto collate(std::vector<Item> items) const {
    return detail::collate_for(sources_->front(), std::move(items));
  }

 private:
  friend bool wraps_files(const Concatenated& all) {
    return std::ranges::any_of(*all.sources_,
                               [](const Source& source) { return detail::reads_files(source); });
  }

  friend bool visit_rows(const Concatenated& all, detail::Range rows, detail::TensorVisitor visit) {
    for (std::size_t index = 0; index < all.sources_->size(); ++index) {
      const auto within = [&](std::int64_t row) {
        return std::clamp(row, all.starts_[index], all.starts_[index + 1]) - all.starts_[index];
      };
      if (!detail::visit_if_in_memory((*all.sources_)[index], {within(rows.begin), within(rows.end)}, visit))
        return false;
    }
    return true;
  }

  std::pair<Source*, std::int64_t> find(std::int64_t index) const {
    detail::require(index >= 0 && index < size(), "Concatenated: index is {}; give 0 to {}", index,
                    size() - 1);
    const auto start = std::ranges::upper_bound(starts_, index) - 1;
    return {sources_->data() + (start - starts_.begin()), index - *start};
  }

  /// `load(source, indices, rows)` gives the batch that one source has for those rows of the whole.
  template <class Load>
  auto join(detail::Indices indices, const Load& load) const {
    detail::require(!indices.empty(), "Concatenated: there are no indices; give 1 or more");
    std::map<Source*, std::pair<std::vector<std::int64_t>, std::vector<std::int64_t>>> asked;
    for (std::int64_t row = 0; const auto index : indices) {
      const auto [source, within] = find(index);
      asked[source].first.push_back(within);
      asked[source].second.push_back(row++);
    }
    std::optional<decltype(load(sources_->front(), indices, std::vector<std::int64_t>()))> batch;
    std::vector<at::Tensor> whole;
    for (const auto& [source, request] : asked) {
      batch.emplace(load(*source, request.first, request.second));
      if (asked.size() == 1) break;
      const auto rows = at::tensor(request.second);
      std::size_t next = 0;
      detail::for_each_tensor(*batch, [&](at::Tensor& part) {
        auto shape = part.sizes().vec();
        if (!shape.empty()) shape[0] = std::ssize(indices);
        if (next == whole.size()) whole.push_back(part.new_empty(shape));
        const auto& target = whole[next++];
        detail::require(part.dim() > 0 && part.size(0) == rows.numel() && target.sizes() == shape &&
                            target.dtype() == part.dtype(),
                        "Concatenated: batches of {} {} and {} {} cannot be joined; give all datasets rows "
                        "of one type and shape",
                        c10::toString(target.scalar_type()), target.sizes().vec(),
                        c10::toString(part.scalar_type()), shape);
        part = target.index_put_({rows}, part);
      });
    }
    return *std::move(batch);
  }

  std::shared_ptr<std::vector<Source>> sources_;
  std::vector<std::int64_t> starts_{0};
};

}  // namespace lockstep

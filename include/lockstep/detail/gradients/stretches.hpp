#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/detail/order/ownership.hpp>
#include <lockstep/detail/transport/channel.hpp>
#include <lockstep/detail/transport/group_access.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/cat.h>
#include <c10/core/GradMode.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

namespace lockstep::detail {

inline void append_views(std::vector<at::Tensor>& views, const std::vector<at::Tensor>& flats,
                         const std::vector<Stretch>& stretches) {
  for (const auto& [item, range] : stretches) views.push_back(flats[item].slice(0, range.begin, range.end));
}

inline std::vector<at::Tensor> views_of(const std::vector<at::Tensor>& flats,
                                        const std::vector<Stretch>& stretches) {
  std::vector<at::Tensor> views;
  append_views(views, flats, stretches);
  return views;
}

/// A single view is not copied.
inline at::Tensor joined(const std::vector<at::Tensor>& views, const at::Tensor& like) {
  return views.empty() ? like.new_empty({0}) : views.size() == 1 ? views[0] : at::cat(views);
}

/// `row` in pieces with the sizes of `views`.
inline std::vector<at::Tensor> split_like(const at::Tensor& row, const std::vector<at::Tensor>& views) {
  std::vector<std::int64_t> sizes(views.size());
  std::ranges::transform(views, sizes.begin(), &at::Tensor::numel);
  return row.split_with_sizes(sizes);
}

/// Collective, on the step channel. Gives every rank the values that each tensor has on its owner.
inline void share_from_owners(const Group& group, const std::vector<at::Tensor>& tensors,
                              const std::vector<int>& owners, std::int64_t bucket_bytes) {
  const at::NoGradGuard no_grad;
  std::vector<at::Tensor> dense, bytes;
  OwnedStretches owned(group.size());
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    const auto tensor = tensors[index].detach();
    dense.push_back(tensor.is_non_overlapping_and_dense() ? tensor : tensor.contiguous());
    bytes.push_back(dense.back().as_strided({tensor.numel()}, {1}).view(at::kByte));
    owned[owners[index]].push_back({index, {0, bytes.back().numel()}});
  }
  auto& channel = step_channel(group);
  Pending under_way;
  for (const auto& round : cut_into_rounds(owned, divide_up(bucket_bytes, group.size()))) {
    const auto own = views_of(bytes, round[group.rank()]);
    std::vector<at::Tensor> copies, targets;
    std::vector<std::int64_t> to_each(round.size()), from_each(round.size());
    std::int64_t incoming = 0;
    for (int rank = 0; rank < group.size(); ++rank) {
      if (rank == group.rank()) continue;
      copies.insert(copies.end(), own.begin(), own.end());
      to_each[rank] = total_size(round[group.rank()]);
      append_views(targets, bytes, round[rank]);
      incoming += from_each[rank] = total_size(round[rank]);
    }
    const auto received = targets.size() == 1 ? targets[0] : bytes[0].new_empty({incoming});
    auto next =
        channel.all_to_all(received, joined(copies, received), std::move(from_each), std::move(to_each));
    under_way.wait();
    under_way = std::move(next);
    if (targets.size() <= 1) continue;
    under_way.wait();
    at::_foreach_copy_(targets, split_like(received, targets));
  }
  under_way.wait();
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    if (!dense[index].is_alias_of(tensors[index])) tensors[index].copy_(dense[index]);
  }
}

}  // namespace lockstep::detail

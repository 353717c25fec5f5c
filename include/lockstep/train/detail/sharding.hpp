#pragma once

#include <lockstep/comm/detail/channel.hpp>
#include <lockstep/comm/detail/collectives.hpp>
#include <lockstep/comm/detail/group_state.hpp>
#include <lockstep/comm/group.hpp>
#include <lockstep/core/detail/math.hpp>
#include <lockstep/train/detail/gradient_stack.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/cat.h>
#include <c10/core/GradMode.h>
#include <c10/util/FunctionRef.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <numeric>
#include <utility>
#include <vector>

namespace lockstep::detail {

// Which rank owns which tensor, and in what rounds their data travel.

/// An owner for each of `sizes`. Small ones stay with their neighbours; the largest are dealt first, each to
/// the rank with the least in `loads`.
inline std::vector<int> choose_owners(const std::vector<std::int64_t>& sizes,
                                      std::vector<std::int64_t>& loads) {
  struct Unit {
    std::size_t first;
    std::size_t count;
    std::int64_t size;
  };
  const auto total = std::accumulate(sizes.begin(), sizes.end(), std::int64_t{0});
  const auto small = std::min<std::int64_t>(total / (8 * std::ssize(loads)), 1 << 16);
  std::vector<Unit> units;
  for (std::size_t index = 0; index < sizes.size(); ++index) {
    if (units.empty() || units.back().size >= small) units.push_back({index, 0, 0});
    ++units.back().count;
    units.back().size += sizes[index];
  }
  std::ranges::stable_sort(units, std::greater(), &Unit::size);
  std::vector<int> owners(sizes.size());
  for (const auto& unit : units) {
    const auto least = std::ranges::min_element(loads);
    *least += unit.size;
    std::fill_n(&owners[unit.first], unit.count, static_cast<int>(least - loads.begin()));
  }
  return owners;
}

/// Some elements of one of a list of flat tensors.
struct Segment {
  std::size_t item;
  Range range;
};

/// The segments of each rank.
using OwnedSegments = std::vector<std::vector<Segment>>;

inline std::int64_t total_size(const std::vector<Segment>& segments) {
  return std::accumulate(segments.begin(), segments.end(), std::int64_t{0},
                         [](auto sum, const Segment& each) { return sum + each.range.size(); });
}

inline std::int64_t total_size(const OwnedSegments& owned, const std::vector<int>& owners) {
  return std::accumulate(owners.begin(), owners.end(), std::int64_t{0},
                         [&](auto sum, int owner) { return sum + total_size(owned[owner]); });
}

/// Joins `next` to the last segment if it continues that.
inline void append_segment(std::vector<Segment>& segments, const Segment& next) {
  if (!segments.empty() && segments.back().item == next.item &&
      segments.back().range.end == next.range.begin) {
    segments.back().range.end = next.range.end;
  } else {
    segments.push_back(next);
  }
}

/// Rounds that each take up to `length` elements from the front of every rank's segments, so that all links
/// are in use at once. Large segments go alone, since joining them would cost a copy.
inline std::vector<OwnedSegments> cut_into_rounds(const OwnedSegments& owned, std::int64_t length) {
  constexpr std::int64_t large = 1 << 18;
  std::vector<OwnedSegments> rounds;
  for (std::size_t rank = 0; rank < owned.size(); ++rank) {
    std::size_t next_round = 0;
    std::int64_t room = 0;
    for (auto [item, left] : owned[rank]) {
      while (left.size() > 0) {
        if (room == 0 || left.size() >= large) {
          if (next_round++ == rounds.size()) rounds.emplace_back(owned.size());
          room = length;
        }
        const auto taken = std::min(room, left.size());
        rounds[next_round - 1][rank].push_back({item, {left.begin, left.begin + taken}});
        left.begin += taken;
        room = taken >= large ? 0 : room - taken;
      }
    }
  }
  return rounds;
}

/// Which ranks need which of an arena's chunks when the optimizer is sharded. They get whole chunks, so that
/// the norm has the bits that it has otherwise.
struct OwnedChunks {
  OwnedSegments alone;          ///< The chunks that one rank needs.
  OwnedSegments shared;         ///< The chunks with parameters of several ranks.
  std::vector<int> counted_by;  ///< For each chunk, the one rank that gives its norm.

  OwnedChunks(const GradientStack& stack, std::size_t arena, const std::vector<int>& owners, int ranks)
      : alone(ranks), shared(ranks) {
    constexpr auto chunk = GradientStack::norm_chunk;
    std::vector<int> needing;
    const auto close_chunk = [&] {
      const auto begin = std::ssize(counted_by) * chunk;
      for (const int rank : needing)
        append_segment((needing.size() == 1 ? alone : shared)[rank], {arena, {begin, begin + chunk}});
      counted_by.push_back(needing.front());
      needing.clear();
    };
    for (std::size_t index = 0; index < owners.size(); ++index) {
      const auto& [slot_arena, range] = stack.slots()[index];
      if (slot_arena != arena || range.size() == 0) continue;
      for (auto number = range.begin / chunk; number * chunk < range.end; ++number) {
        if (number > std::ssize(counted_by)) close_chunk();
        if (std::ranges::count(needing, owners[index]) == 0) needing.push_back(owners[index]);
      }
    }
    if (!needing.empty()) close_chunk();
  }
};

inline void append_views(std::vector<at::Tensor>& views, const std::vector<at::Tensor>& flats,
                         const std::vector<Segment>& segments) {
  for (const auto& [item, range] : segments) views.push_back(flats[item].slice(0, range.begin, range.end));
}

inline std::vector<at::Tensor> views_of(const std::vector<at::Tensor>& flats,
                                        const std::vector<Segment>& segments) {
  std::vector<at::Tensor> views;
  append_views(views, flats, segments);
  return views;
}

/// The views as one tensor. A single view is not copied.
inline at::Tensor joined(const std::vector<at::Tensor>& views, const at::Tensor& like) {
  return views.empty() ? like.new_empty({0}) : views.size() == 1 ? views[0] : at::cat(views);
}

/// `row` in pieces with the sizes of `views`.
inline std::vector<at::Tensor> split_like(const at::Tensor& row, const std::vector<at::Tensor>& views) {
  std::vector<std::int64_t> sizes(views.size());
  std::ranges::transform(views, sizes.begin(), &at::Tensor::numel);
  return row.split_with_sizes(sizes);
}

/// Collective, on the step channel. `owners_sent(from, to)` names the owners whose segments one rank sends to
/// another.
inline void pass_on(const Group& group, const std::vector<at::Tensor>& flats,
                    const std::vector<OwnedSegments>& rounds,
                    c10::function_ref<std::vector<int>(int from, int to)> owners_sent) {
  std::vector<std::vector<int>> outgoing(group.size()), incoming(group.size());
  for (int rank = 0; rank < group.size(); ++rank) {
    if (rank == group.rank()) continue;
    outgoing[rank] = owners_sent(group.rank(), rank);
    incoming[rank] = owners_sent(rank, group.rank());
  }
  Pending under_way;
  for (const auto& round : rounds) {
    std::vector<at::Tensor> sources, targets;
    std::vector<std::int64_t> to_each, from_each;
    for (int rank = 0; rank < group.size(); ++rank) {
      for (const int owner : outgoing[rank]) append_views(sources, flats, round[owner]);
      for (const int owner : incoming[rank]) append_views(targets, flats, round[owner]);
      to_each.push_back(total_size(round, outgoing[rank]));
      from_each.push_back(total_size(round, incoming[rank]));
    }
    const auto received =
        targets.size() == 1
            ? targets[0]
            : flats[0].new_empty({std::accumulate(from_each.begin(), from_each.end(), std::int64_t{0})});
    auto next = step_channel(group).all_to_all(received, joined(sources, received), std::move(from_each),
                                               std::move(to_each));
    under_way.wait();
    under_way = std::move(next);
    if (targets.size() <= 1) continue;
    under_way.wait();
    at::_foreach_copy_(targets, split_like(received, targets));
  }
  under_way.wait();
}

/// Collective, on the step channel. Gives every rank the values that each tensor has on its owner. They cross
/// the network once for each host.
inline void share_from_owners(const Group& group, const std::vector<at::Tensor>& tensors,
                              const std::vector<int>& owners, std::int64_t bucket_bytes) {
  const at::NoGradGuard no_grad;
  std::vector<at::Tensor> dense, bytes;
  OwnedSegments owned(group.size());
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    const auto tensor = tensors[index].detach();
    dense.push_back(tensor.is_non_overlapping_and_dense() ? tensor : tensor.contiguous());
    bytes.push_back(dense.back().as_strided({tensor.numel()}, {1}).view(at::kByte));
    owned[owners[index]].push_back({index, {0, bytes.back().numel()}});
  }
  const auto rounds = cut_into_rounds(owned, divide_up(bucket_bytes, group.size()));
  const auto& hosts = state_of(group).hosts;
  if (hosts.count() > 1) {
    pass_on(group, bytes, rounds, [&](int from, int to) {
      return hosts.relay(hosts.host_of(to), from) == to ? std::vector{from} : std::vector<int>();
    });
  }
  if (hosts.has_neighbours()) {
    pass_on(group, bytes, rounds, [&](int from, int to) {
      return hosts.host_of(from) == hosts.host_of(to) ? hosts.relayed_by(from) : std::vector<int>();
    });
  }
  for (std::size_t index = 0; index < tensors.size(); ++index) {
    if (!dense[index].is_alias_of(tensors[index])) tensors[index].copy_(dense[index]);
  }
}

}  // namespace lockstep::detail

#pragma once

#include <lockstep/comm/detail/hosts.hpp>
#include <lockstep/core/detail/math.hpp>
#include <lockstep/plan/detail/partial_sum.hpp>
#include <lockstep/plan/detail/shares.hpp>

#include <cstdint>
#include <vector>

namespace lockstep::detail {

/// One all-to-all of a sum in the tree's order, as one rank sees it. Every element has an owner, the rank
/// that is to get its sum. A rank sends all the nodes that it holds, and adds up those that it receives.
struct Hop {
  std::vector<std::vector<int>> owners_for;  ///< By rank: the owners whose elements go there.
  std::vector<std::int64_t> nodes_from;      ///< By rank.
  PartialSum sum{};

  /// Call in rising order of `rank`.
  void receive(int rank, const std::vector<Range>& nodes, std::vector<Range>& row) {
    nodes_from[rank] = std::ssize(nodes);
    row.insert(row.end(), nodes.begin(), nodes.end());
  }
};

/// The ranks of a host first finish the subtrees that they hold between them, each for the owners that it
/// relays. So the network carries a host's nodes, and not those of each rank.
inline std::vector<Hop> route_of_sum(const Hosts& hosts, int rank, int ranks, std::int64_t leaves) {
  const SumTree tree(leaves);
  const auto nodes_of = [&](int holder) { return tree.nodes_in(share_of(leaves, holder, ranks)); };
  const auto nodes_of_host = [&](int host) {
    std::vector<Range> row, nodes;
    for (const int holder : hosts.ranks_on(host)) {
      for (const auto& node : nodes_of(holder)) row.push_back(node);
    }
    for (const auto& result : PartialSum(tree, row).results) nodes.push_back(result.node);
    return nodes;
  };
  const Hop none{std::vector<std::vector<int>>(ranks), std::vector<std::int64_t>(ranks)};

  std::vector<Hop> hops;
  if (hosts.has_neighbours()) {
    auto& within_host = hops.emplace_back(none);
    std::vector<Range> row;
    for (const int neighbour : hosts.ranks_on(hosts.host_of(rank))) {
      within_host.owners_for[neighbour] = hosts.relayed_by(neighbour);
      within_host.receive(neighbour, nodes_of(neighbour), row);
    }
    within_host.sum = {tree, row};
  }
  if (hosts.count() > 1) {
    auto& between_hosts = hops.emplace_back(none);
    std::vector<Range> row;
    for (const int owner : hosts.relayed_by(rank)) between_hosts.owners_for[owner] = {owner};
    for (int sender = 0; sender < ranks; ++sender) {
      const int host = hosts.host_of(sender);
      if (hosts.relay(host, rank) == sender) between_hosts.receive(sender, nodes_of_host(host), row);
    }
    between_hosts.sum = {tree, row};
  }
  return hops;
}

}  // namespace lockstep::detail

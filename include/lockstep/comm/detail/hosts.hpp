#pragma once

#include <cstddef>
#include <map>
#include <string>
#include <vector>

namespace lockstep::detail {

/// Which ranks share a host. Data between hosts travel among ranks of equal local number where the hosts are
/// equal, so each network card talks to one card of every other host.
class Hosts {
 public:
  /// The name of each rank's host.
  explicit Hosts(const std::vector<std::string>& names = {""}) {
    std::map<std::string, int> numbers;
    for (const auto& name : names) {
      const auto [entry, is_new] = numbers.try_emplace(name, count());
      if (is_new) ranks_.emplace_back();
      auto& ranks = ranks_[entry->second];
      places_.push_back({entry->second, ranks.size()});
      ranks.push_back(static_cast<int>(places_.size()) - 1);
    }
  }

  int count() const { return static_cast<int>(ranks_.size()); }
  int host_of(int rank) const { return places_[rank].host; }
  const std::vector<int>& ranks_on(int host) const { return ranks_[host]; }

  /// True if some host has several ranks.
  bool has_neighbours() const { return ranks_.size() < places_.size(); }

  /// The rank of `host` that handles its traffic with `rank`. On the host of `rank`, that is itself.
  int relay(int host, int rank) const { return ranks_[host][places_[rank].local_rank % ranks_[host].size()]; }

  /// The ranks whose traffic with its host `relaying` handles, in rising order.
  std::vector<int> relayed_by(int relaying) const {
    std::vector<int> ranks;
    for (int rank = 0; rank < std::ssize(places_); ++rank) {
      if (relay(host_of(relaying), rank) == relaying) ranks.push_back(rank);
    }
    return ranks;
  }

 private:
  struct Place {
    int host;
    std::size_t local_rank;
  };

  std::vector<Place> places_;
  std::vector<std::vector<int>> ranks_;
};

}  // namespace lockstep::detail

#include <lockstep/train/detail/sum_route.hpp>

#include <fmt/format.h>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <string>
#include <vector>

namespace sum_route_test {
using namespace lockstep;
using namespace lockstep::detail;
using Sums = std::vector<std::string>;

/// One letter for each rank's host.
Hosts hosts_of(const std::string& letters) {
  std::vector<std::string> names;
  for (const char letter : letters) names.emplace_back(1, letter);
  return Hosts(names);
}

/// What a rank's stack holds after its leaves, with each addition in brackets.
Sums stack_of(std::int64_t leaves, Range share) {
  Sums stack;
  for (auto leaf = share.begin; leaf < share.end; ++leaf) {
    stack.push_back(std::to_string(leaf));
    for (int merges = SumTree(leaves).merges_after({leaf, leaf + 1}, share.begin); merges > 0; --merges) {
      stack.end()[-2] = fmt::format("({} {})", stack.end()[-2], stack.back());
      stack.pop_back();
    }
  }
  return stack;
}

Sums add_up(Sums row, const PartialSum& sum) {
  REQUIRE(std::ssize(row) == sum.row_size);
  for (const auto& level : sum.levels) {
    for (const auto [left, right] : level) row[left] = fmt::format("({} {})", row[left], row[right]);
  }
  Sums results;
  for (const auto& result : sum.results) results.push_back(row[result.position]);
  return results;
}

/// Follows the elements of one owner through all ranks' routes. Counts the nodes that cross between hosts.
Sums follow(const std::string& placement, std::int64_t leaves, int owner, std::int64_t& crossings) {
  const int ranks = static_cast<int>(placement.size());
  std::vector<std::vector<Hop>> routes;
  std::vector<Sums> held;
  for (int rank = 0; rank < ranks; ++rank) {
    routes.push_back(route_of_sum(hosts_of(placement), rank, ranks, leaves));
    held.push_back(stack_of(leaves, share_of(leaves, rank, ranks)));
  }
  for (std::size_t hop = 0; hop < routes[0].size(); ++hop) {
    std::vector<Sums> next(ranks);
    for (int to = 0; to < ranks; ++to) {
      for (int from = 0; from < ranks; ++from) {
        if (std::ranges::count(routes[from][hop].owners_for[to], owner) == 0) continue;
        REQUIRE(routes[to][hop].nodes_from[from] == std::ssize(held[from]));
        next[to].insert(next[to].end(), held[from].begin(), held[from].end());
        if (placement[from] != placement[to]) crossings += std::ssize(held[from]);
      }
      if (!next[to].empty()) next[to] = add_up(next[to], routes[to][hop].sum);
    }
    held = next;
  }
  return held[owner];
}

TEST_CASE("every owner gets the sum in the tree's order, on any placement of ranks", "[train]") {
  const std::string placement =
      GENERATE("aaa", "abc", "aabb", "abab", "abbccc", "aaaaab", "abcabca", "baabbcab");
  for (std::int64_t leaves = 1; leaves <= 24; ++leaves) {
    for (int owner = 0; owner < std::ssize(placement); ++owner) {
      CAPTURE(placement, leaves, owner);
      std::int64_t crossings = 0;
      CHECK(follow(placement, leaves, owner, crossings) == stack_of(leaves, {0, leaves}));
    }
  }
}

TEST_CASE("a power of two of equal hosts sends each owner one node from every other host", "[train]") {
  const std::string placement = GENERATE("aabb", "aaabbb", "aabbccdd", "aaabbbcccddd");
  const std::int64_t leaves = GENERATE(12, 13, 100, 1024);
  std::int64_t crossings = 0;
  follow(placement, leaves, 1, crossings);
  CHECK(crossings == hosts_of(placement).count() - 1);
}

TEST_CASE("between equal hosts, only ranks of equal local number exchange nodes", "[train]") {
  const auto between_hosts = route_of_sum(hosts_of("aaabbbccc"), 4, 9, 9).back();
  for (int rank = 0; rank < 9; ++rank) {
    CHECK(between_hosts.owners_for[rank].empty() == (rank % 3 != 1));
    CHECK((between_hosts.nodes_from[rank] == 0) == (rank % 3 != 1));
  }
}

}  // namespace sum_route_test

#include <lockstep/core/detail/math.hpp>
#include <lockstep/plan/detail/shares.hpp>

#include <catch2/catch_test_macros.hpp>

#include <bit>
#include <string>
#include <utility>

namespace shares_test {
using namespace lockstep::detail;

/// The tree by its definition, written out with brackets.
std::string written_out(std::int64_t leaves, int depth = 0, std::int64_t index = 0) {
  const Range node{index * leaves >> depth, (index + 1) * leaves >> depth};
  if (node.size() <= 1) return node.size() == 0 ? "" : std::to_string(node.begin);
  const auto left = written_out(leaves, depth + 1, 2 * index);
  const auto right = written_out(leaves, depth + 1, 2 * index + 1);
  return left.empty() || right.empty() ? left + right : fmt::format("({}+{})", left, right);
}

void push(std::vector<std::string>& stack, const std::string& term, int merges) {
  stack.push_back(term);
  for (int merge = 0; merge < merges; ++merge) {
    stack[stack.size() - 2] = fmt::format("({}+{})", stack[stack.size() - 2], stack.back());
    stack.pop_back();
  }
}

TEST_CASE("any number of ranks adds the micro-batches in the same order", "[train]") {
  CHECK(written_out(5) == "((0+1)+(2+(3+4)))");
  for (std::int64_t leaves = 1; leaves <= 70; ++leaves) {
    for (int ranks = 1; ranks <= 17; ++ranks) {
      CAPTURE(leaves, ranks);
      const SumTree tree(leaves);
      std::vector<std::string> all;
      for (int rank = 0; rank < ranks; ++rank) {
        const auto share = share_of(leaves, rank, ranks);
        std::vector<std::string> own;
        std::size_t deepest = 0;
        for (auto leaf = share.begin; leaf < share.end; ++leaf) {
          push(own, std::to_string(leaf), tree.merges_after({leaf, leaf + 1}, share.begin));
          deepest = std::max(deepest, own.size());
        }
        const auto nodes = tree.nodes_in(share);
        REQUIRE(own.size() == nodes.size());
        REQUIRE(std::cmp_less_equal(deepest, 2 * std::bit_width(static_cast<std::uint64_t>(share.size()))));
        if (std::has_single_bit(static_cast<unsigned>(ranks))) REQUIRE(nodes.size() <= 1);
        for (std::size_t node = 0; node < nodes.size(); ++node)
          push(all, own[node], tree.merges_after(nodes[node]));
      }
      REQUIRE(all == std::vector{written_out(leaves)});
    }
  }
}

TEST_CASE("the largest tree does not overflow", "[train]") {
  const auto leaves = SumTree::most_leaves;
  CHECK(SumTree(leaves).merges_after({leaves - 1, leaves}) == 30);
}

TEST_CASE("with max_ranks, any number of ranks adds in one order, in few buffers", "[train]") {
  const auto added = [](std::int64_t micro_batches, int max_ranks, int ranks, std::size_t& deepest) {
    const StepChains chains(micro_batches, max_ranks);
    const SumTree tree(chains.count());
    std::vector<std::string> whole;
    for (int rank = 0; rank < ranks; ++rank) {
      const auto share = chains.share(rank, ranks);
      std::vector<std::string> own;
      for (auto index = share.begin; index < share.end; ++index) {
        REQUIRE(chains.rank_of(index, ranks) == rank);
        push(own, std::to_string(index), chains.merges_after(index, share.begin));
        deepest = std::max(deepest, own.size());
      }
      const auto nodes = tree.nodes_in(share_of(chains.count(), rank, ranks));
      REQUIRE(nodes.size() == own.size());
      for (std::size_t node = 0; node < nodes.size(); ++node)
        push(whole, own[node], tree.merges_after(nodes[node]));
    }
    return whole.at(0);
  };
  std::size_t unused = 0;
  CHECK(added(7, 2, 1, unused) == "(((0+1)+2)+(((3+4)+5)+6))");
  for (const std::int64_t micro_batches : {1, 5, 8, 13, 100}) {
    CHECK(added(micro_batches, 100, 3, unused) == written_out(micro_batches));
    for (const int max_ranks : {1, 6, 8}) {
      for (int ranks = 1; ranks <= 9; ++ranks) {
        std::size_t deepest = 0;
        CHECK(added(micro_batches, max_ranks, ranks, deepest) == added(micro_batches, max_ranks, 1, unused));
        if (max_ranks == 8 && 8 % ranks == 0) CHECK(std::cmp_less_equal(deepest, std::bit_width(8U / ranks)));
      }
    }
  }
}

}  // namespace shares_test

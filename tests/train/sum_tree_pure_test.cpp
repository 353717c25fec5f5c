#include <lockstep/detail/base/range.hpp>
#include <lockstep/detail/gradients/sum_tree.hpp>

#include <catch2/catch_test_macros.hpp>

#include <bit>
#include <string>

namespace sum_tree_test {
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

}  // namespace sum_tree_test

#include <lockstep/plan/detail/sample_order.hpp>
#include <lockstep/plan/iterable_shard.hpp>
#include <lockstep/plan/sampler.hpp>

#include <numeric>
#include <set>

#include "parity/vectors.hpp"

namespace parity::sampling {
using namespace lockstep;

/// PyTorch reads a negative seed as its two's complement.
std::uint64_t seed_of(const Json& inputs) { return inputs.at("seed").get<std::uint64_t>(); }
Layout layout_of(const Json& inputs, int rank) { return {rank, inputs.at("world_size").get<int>()}; }

void check_randperm(bool heavy) {
  for_each_case("randperm", [&](const Json& inputs, const Json& expected) {
    if (flag(inputs, "heavy") != heavy) return;
    Counts head;
    std::uint64_t checksum = 0;
    std::uint64_t place = 0;
    for (const auto index : detail::pytorch_order(count(inputs, "size"), seed_of(inputs))) {
      if (++place <= 6) head.push_back(index);
      checksum += place * index;
    }
    CHECK(head == expected.at("head").get<Counts>());
    CHECK(checksum == expected.at("checksum").get<std::uint64_t>());
  });
}

TEST_CASE("the PyTorch order is torch.randperm", "[parity]") { check_randperm(false); }

TEST_CASE("the PyTorch order is torch.randperm for hundreds of millions", "[.][heavy]") {
  check_randperm(true);
}

TEST_CASE("the sampler gives the indices of Python's DistributedSampler", "[parity]") {
  for_each_case("distributed_sampler", [](const Json& inputs, const Json& expected) {
    const auto indices = [&](int rank, std::uint64_t seed, std::int64_t epoch) {
      DistributedSampler sampler({.size = count(inputs, "size"),
                                  .layout = layout_of(inputs, rank),
                                  .seed = seed,
                                  .shuffle = flag(inputs, "shuffle"),
                                  .remainder = flag(inputs, "drop_last") ? Remainder::drop : Remainder::pad,
                                  .order = Order::pytorch});
      sampler.set_epoch(epoch);
      Counts all;
      for (const auto index : sampler) all.push_back(index);
      CHECK(sampler.size() == std::ssize(all));
      return all;
    };
    const auto seed = seed_of(inputs);
    const auto epoch = count(inputs, "epoch");
    if (count(inputs, "size") < 1 || count(inputs, "world_size") < 1) {
      CHECK_THROWS_AS(indices(0, seed, epoch), OptionError);
    } else if (expected.is_null()) {  // Python's seed + epoch may not pass 2^64. Ours wraps.
      const auto wrapped = seed + static_cast<std::uint64_t>(epoch);
      CHECK(wrapped < seed);
      CHECK(indices(0, seed, epoch) == indices(0, wrapped, 0));
    } else {
      for (int rank = 0; rank < count(inputs, "world_size"); ++rank) {
        CHECK(indices(rank, seed, epoch) == expected.at(rank).get<Counts>());
      }
    }
  });
}

using BatchesByRank = std::vector<std::vector<Counts>>;

BatchesByRank deal(const Json& inputs, auto&& make) {
  BatchesByRank by_rank;
  for (int rank = 0; rank < std::max<std::int64_t>(count(inputs, "world_size"), 1); ++rank) {
    auto dealer = make(layout_of(inputs, rank));
    auto& batches = by_rank.emplace_back();
    while (const auto batch = dealer.next_batch()) batches.push_back(batch->items);
    CHECK(dealer.batches() == std::ssize(batches));
  }
  return by_rank;
}

bool is_invalid(const Json& inputs) {
  return count(inputs, "batch_size") < 1 || count(inputs, "world_size") < 1;
}

/// Accelerate refuses these, or gives nothing. We split them as evenly as they go.
bool splits_unevenly(const Json& inputs) {
  return flag(inputs, "split_batches") && count(inputs, "batch_size") % count(inputs, "world_size") != 0;
}

void check_uneven_split(const Json& inputs, const BatchesByRank& by_rank, bool padded) {
  const auto size = count(inputs, "size");
  const auto batch = count(inputs, "batch_size");
  Counts dealt;
  for (std::size_t step = 0; step < static_cast<std::size_t>(size); ++step) {
    for (const auto& batches : by_rank) {
      if (step < batches.size()) dealt.insert(dealt.end(), batches[step].begin(), batches[step].end());
    }
  }
  const auto total = flag(inputs, "drop_last") ? size / batch * batch
                     : padded                  ? (size + batch - 1) / batch * batch
                                               : size;
  Counts in_order;
  for (std::int64_t position = 0; position < total; ++position) in_order.push_back(position % size);
  CHECK(dealt == in_order);
}

TEST_CASE("the sampler gives the batches of Accelerate's BatchSamplerShard", "[parity]") {
  for_each_case("batch_sampler_shard", [](const Json& inputs, const Json& expected) {
    const auto make = [&](const Layout& layout) {
      return DistributedSampler(
          {.size = count(inputs, "size"),
           .layout = layout,
           .shuffle = false,
           .remainder = flag(inputs, "drop_last")      ? Remainder::drop
                        : flag(inputs, "even_batches") ? Remainder::pad
                                                       : Remainder::uneven,
           .batch_size = count(inputs, "batch_size"),
           .sharding = flag(inputs, "split_batches") ? Sharding::split_batches : Sharding::batches});
    };
    if (is_invalid(inputs) || count(inputs, "size") < 1) {
      CHECK_THROWS_AS(deal(inputs, make), OptionError);
      return;
    }
    auto by_rank = deal(inputs, make);
    if (splits_unevenly(inputs)) return check_uneven_split(inputs, by_rank, flag(inputs, "even_batches"));
    REQUIRE(!expected.is_null());
    // Accelerate gives no batch to a rank with no sample left. An empty one keeps the ranks in step.
    for (auto& batches : by_rank) CHECK(batches.size() == by_rank[0].size());
    for (auto& batches : by_rank) std::erase(batches, Counts());
    CHECK(by_rank == expected.at("batches").get<BatchesByRank>());
    // Accelerate's length counts the empty share of a short split batch.
    if (flag(inputs, "split_batches") && !flag(inputs, "even_batches") && !flag(inputs, "drop_last")) return;
    for (std::size_t rank = 0; rank < by_rank.size(); ++rank) {
      CHECK(by_rank[rank].size() == expected.at("len").at(rank).get<std::size_t>());
    }
  });
}

TEST_CASE("the stream shard gives the items of Accelerate's and Transformers'", "[parity]") {
  for_each_case("iterable_shard", [](const Json& inputs, const Json& expected) {
    Counts source(static_cast<std::size_t>(count(inputs, "size")));
    std::iota(source.begin(), source.end(), 0);
    const auto make = [&](const Layout& layout) {
      return IterableDatasetShard(source, {.batch_size = count(inputs, "batch_size"),
                                           .layout = layout,
                                           .drop_last = flag(inputs, "drop_last"),
                                           .split_batches = flag(inputs, "split_batches")});
    };
    if (is_invalid(inputs)) {
      CHECK_THROWS_AS(deal(inputs, make), OptionError);
      return;
    }
    const auto by_rank = deal(inputs, make);
    if (splits_unevenly(inputs)) return check_uneven_split(inputs, by_rank, true);
    REQUIRE(!expected.is_null());
    for (std::size_t rank = 0; rank < by_rank.size(); ++rank) {
      Counts items;
      for (const auto& batch : by_rank[rank]) items.insert(items.end(), batch.begin(), batch.end());
      CHECK(items == expected.at("items").at(rank).get<Counts>());
      if (flag(inputs, "split_batches"))
        continue;  // Transformers cannot, and Accelerate's length ignores it.
      CHECK(items == expected.at("transformers_items").at(rank).get<Counts>());
      CHECK(items.size() == expected.at("len").at(rank).get<std::size_t>());
    }
  });
}

TEST_CASE("every file of vectors has a test", "[parity]") {
  std::set<std::string> found;
  for (const auto& entry : std::filesystem::directory_iterator(vectors_folder())) {
    if (entry.path().extension() == ".json") found.insert(entry.path().stem());
  }
  CHECK(found == std::set<std::string>{"accelerated_scheduler", "batch_sampler_shard", "distributed_sampler",
                                       "grad_scaler", "iterable_shard", "lr_megatron", "lr_schedules",
                                       "rampup_maxtext", "rampup_megatron", "randperm",
                                       "step_batch_megatron"});
}

}  // namespace parity::sampling

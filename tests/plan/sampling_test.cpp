#include <lockstep/plan/sampler.hpp>

#include <cmath>
#include <numeric>
#include <random>
#include <set>

#include "support/errors.hpp"

namespace sampling_test {
using namespace lockstep;
using support::Says;
using Counts = std::vector<std::int64_t>;

TEST_CASE("each source of a mixture is within 2 samples of its share, at any point", "[plan]") {
  std::mt19937_64 random(1);
  double worst = 0;
  for (int trial = 0; trial < 60; ++trial) {
    std::vector<MixtureSource> sources(1 + random() % 40);
    double sum = 0;
    for (int name = 0; auto& source : sources) {
      source = {std::to_string(name++), 5,
                trial % 3 == 0 ? std::pow(1.618, name) : std::pow(1 + random() % 100, trial % 3)};
      sum += source.weight;
    }
    const Mixture mixture(sources);
    for (const std::int64_t start : {std::int64_t{0}, std::int64_t{1} << 40}) {
      auto counts = mixture.counts(start);
      for (auto position = start; position < start + 500; ++position) {
        ++counts[mixture.source_of(mixture.at(position, 7))];
        for (std::size_t source = 0; source < sources.size(); ++source)
          worst = std::max(worst, std::abs(static_cast<double>(counts[source]) -
                                           static_cast<double>(position + 1) * sources[source].weight / sum));
      }
      REQUIRE(counts == mixture.counts(start + 500));
    }
  }
  CHECK(worst < 2);
}

TEST_CASE("a source goes through epochs of its own, across the stages of a mixture", "[plan]") {
  const std::vector<MixtureSource> sources{{"small", 7, 3}, {"large", 100, 1}, {"late", 9, 0}};
  const Mixture staged(sources, {{40, {1, 0, 1}}, {100, {1, 8, 1}}});
  CHECK(staged.counts(40) == Counts{30, 10, 0});
  CHECK(staged.counts(100) == Counts{60, 10, 30});
  CHECK(staged.counts(400) == Counts{90, 250, 60});
  std::vector<Counts> seen(3);
  for (std::int64_t position = 0; position < 400; ++position) {
    const auto index = staged.at(position, 7);
    seen[staged.source_of(index)].push_back(index);
    if (position < 40) REQUIRE(index == Mixture(sources).at(position, 7));
  }
  for (std::size_t source = 0; source < 3; ++source) {
    const auto size = sources[source].size;
    for (auto epoch = seen[source].begin(); seen[source].end() - epoch >= size; epoch += size)
      CHECK(std::ssize(std::set(epoch, epoch + size)) == size);
    CHECK(!std::equal(seen[source].begin(), seen[source].begin() + size, seen[source].begin() + size));
  }
}

TEST_CASE("the orders of a mixture and of weights never change", "[plan]") {
  const Mixture mixture({{"a", 1000, 0.6}, {"b", 50, 0.3}, {"c", 5, 0.1}});
  const SampleWeights weights({1, 2, 3, 4, 0.5});
  Counts mixed, drawn;
  for (std::int64_t position = 1000; position < 1008; ++position) {
    mixed.push_back(mixture.at(position, 42));
    drawn.push_back(weights.at(position, 42));
  }
  CHECK(mixed == Counts{389, 1046, 316, 1052, 851, 955, 1010, 696});
  CHECK(drawn == Counts{2, 2, 3, 3, 1, 1, 4, 3});
}

TEST_CASE("samples and classes are drawn in proportion to their weights", "[plan]") {
  const auto check = [](const SampleWeights& weights, const std::vector<double>& shares) {
    constexpr int draws = 40'000;
    std::vector<double> found(shares.size());
    for (int position = 0; position < draws; ++position) found.at(weights.at(position, 3)) += 1.0 / draws;
    for (std::size_t index = 0; index < shares.size(); ++index)
      CHECK(std::abs(found[index] - shares[index]) <= (shares[index] == 0 ? 0 : 0.01));
  };
  check(SampleWeights({0, 1, 0, 3, 0}), {0, 0.25, 0, 0.75, 0});
  check(SampleWeights::by_class({5, 5, 2, 5, 5}), {0.125, 0.125, 0.5, 0.125, 0.125});
  check(SampleWeights::by_class({0, 2, 2}, {1, 0, 4}), {0.2, 0.4, 0.4});
}

TEST_CASE("a sampler shares out a mixture, and resumes it on another layout", "[plan]") {
  const Mixture mixture({{"a", 9, 1}, {"b", 3, 2}});
  const auto sampler = [&](int rank, int ranks) {
    return DistributedSampler({.size = 12, .layout = {rank, ranks}, .seed = 5, .sampling = mixture});
  };
  auto first = sampler(1, 2);
  first.set_epoch(1);
  CHECK(first.next_batch(3)->items == Counts{mixture.at(13, 5), mixture.at(15, 5), mixture.at(17, 5)});
  auto second = sampler(2, 3);
  second.restore(first.state());
  CHECK(second.next_batch(2)->items == Counts{mixture.at(20, 5), mixture.at(23, 5)});
  CHECK_THROWS_MATCHES(DistributedSampler({.size = 12, .seed = 5}).restore(first.state()), OptionError,
                       Says({"by 1:2"}));
}

TEST_CASE("a wrong mixture or weight is named", "[plan]") {
  const auto refuses = [](const std::function<void()>& call, const Says& message) {
    CHECK_THROWS_MATCHES(call(), OptionError, message);
  };
  refuses([] { Mixture({{"a", 1}, {"a", 1}}); }, {"\"a\" is empty or taken"});
  refuses([] { Mixture({{"a", 1}, {"b", 0}}); }, {"b has 0 samples"});
  refuses([] { Mixture({{"a", 1}, {"b", 1, -1}}); }, {"weight 1 is -1"});
  refuses([] { Mixture({{"a", 1}}, {{0, {1}}}); }, {"begins at sample 0"});
  refuses([] { Mixture({{"a", 1}}, {{5, {1, 1}}}); }, {"has 2 weights"});
  refuses([] { SampleWeights({0, 0}); }, {"add up to 0"});
  refuses([] { SampleWeights::by_class({0, 2}, {1, 1}); }, {"label is 2"});
  refuses([] { SampleWeights::by_class({0}, {1, 1}); }, {"class 1", "no sample"});
  refuses([] { DistributedSampler({.size = 3, .sampling = SampleWeights({1, 1})}); },
          {"for 2 samples", "has 3"});
  refuses([] { DistributedSampler({.size = 2, .shuffle = false, .sampling = SampleWeights({1, 1})}); },
          {"shuffle is off"});
}

}  // namespace sampling_test

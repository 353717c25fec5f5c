// Which samples each step takes. All ranks are played in one process.
#include <lockstep/data/detail/dataset_readers_inl.hpp>
#include <lockstep/data/detail/step_reader.hpp>
#include <lockstep/data/detail/stream_reader.hpp>
#include <lockstep/plan/shards.hpp>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <set>

#include "support/errors.hpp"

namespace step_reader_test {
using namespace lockstep;
using namespace lockstep::detail;
using support::Says;
using Numbers = std::vector<std::int64_t>;

Numbers up_to(std::int64_t end) {
  Numbers numbers(static_cast<std::size_t>(end));
  std::iota(numbers.begin(), numbers.end(), 0);
  return numbers;
}

Numbers sorted(Numbers numbers) {
  std::sort(numbers.begin(), numbers.end());
  return numbers;
}

void append(Numbers& to, const Numbers& more) { to.insert(to.end(), more.begin(), more.end()); }

struct OnePass {
  std::int64_t end = 0;
  std::int64_t at = 0;
  std::int64_t reads = 0;

  std::optional<std::int64_t> next() {
    ++reads;
    return at < end ? std::optional(at++) : std::nullopt;
  }
};

struct Restartable : OnePass {
  void reset() { at = 0; }
};

struct Seekable : Restartable {
  std::int64_t skip(std::int64_t count) {
    count = std::min(count, end - at);
    at += count;
    return count;
  }
};

struct Epoch {
  Numbers samples{};
  std::vector<StepShare> steps{};
};

/// The items of a stream, or the indices into a dataset.
Numbers samples_of(const ReadStep& read) {
  return read.items ? *static_cast<const Numbers*>(read.items.get()) : read.indices;
}

Epoch read_epoch(StepReader& reader) {
  Epoch epoch;
  while (epoch.steps.empty() || !epoch.steps.back().plan.ends_epoch()) {
    const auto read = reader.read().value();
    append(epoch.samples, samples_of(read));
    epoch.steps.push_back(read.step);
  }
  return epoch;
}

TEST_CASE("a block shuffle visits each sample once, with few files in use at a time", "[data]") {
  const Shards shards({1000, 3, 0, 417, 64, 64, 129, 1}, {.block_size = 32, .blocks = 3});
  IndexReader reader(shards.total(), &shards, {}, BatchOptions{.seed = 1, .batch = 50, .micro_batch = 50});
  const auto first = read_epoch(reader).samples;
  const auto second = read_epoch(reader).samples;
  CHECK(sorted(first) == up_to(shards.total()));
  CHECK(sorted(second) == up_to(shards.total()));
  CHECK(first != second);

  std::map<std::pair<std::int64_t, std::int64_t>, std::int64_t> unread_in_open_blocks;
  std::int64_t neighbours = 0;
  for (std::size_t i = 0; i < first.size(); ++i) {
    const auto [shard, row] = shards.locate(first[i]);
    const auto block_size = std::min<std::int64_t>(32, shards.size(shard) - row / 32 * 32);
    const auto block = unread_in_open_blocks.try_emplace({shard, row / 32}, block_size).first;
    REQUIRE(unread_in_open_blocks.size() <= 3);
    if (--block->second == 0) unread_in_open_blocks.erase(block);
    neighbours += i > 0 && first[i] == first[i - 1] + 1 ? 1 : 0;
  }
  CHECK(neighbours < 60);
}

TEST_CASE("the block shuffle of a seed never changes, and empty files do not count", "[data]") {
  const auto sizes = GENERATE(Numbers{5, 3, 4}, Numbers{0, 5, 0, 3, 4, 0});
  const Shards shards(sizes, {.block_size = 2, .blocks = 2});
  IndexReader reader(12, &shards, {}, BatchOptions{.seed = 7, .batch = 5, .micro_batch = 5});
  CHECK(read_epoch(reader).samples == Numbers{7, 4, 10, 9, 8, 11, 2, 0, 3, 1, 5, 6});
  CHECK(describe_shards(shards) == describe_shards(Shards({5, 3, 4}, shards.shuffle())));
  CHECK(describe_shards(shards) != describe_shards(Shards({3, 5, 4}, shards.shuffle())));
}

TEST_CASE("the global order of many files is the same on any ranks and from any resume", "[data]") {
  const Shards shards({40, 3, 0, 17}, {.block_size = 4, .blocks = 2});
  const BatchOptions options{.seed = 3,
                             .batch = BatchSchedule::parse("0:4 20:14"),
                             .micro_batch = 3,
                             .epoch_end = GENERATE(EpochEnd::short_step, EpochEnd::drop, EpochEnd::carry)};
  const int ranks = GENERATE(2, 7);
  IndexReader whole(60, &shards, {}, options);
  for (int step = 0; step < 20; ++step) {
    const auto expected = whole.read().value();
    Numbers joined;
    for (int rank = 0; rank < ranks; ++rank) {
      IndexReader part(60, &shards, {.rank = rank, .world_size = ranks}, options);
      part.start(expected.step.plan.before);
      const auto read = part.read().value();
      REQUIRE(read.keys.first_position == expected.keys.first_position + std::ssize(joined));
      append(joined, read.indices);
    }
    REQUIRE(joined == expected.indices);
  }
}

TEST_CASE("a stream has the steps of a dataset with its items, from any resume", "[data]") {
  const std::int64_t size = GENERATE(6, 12, 13, 31);
  const BatchOptions options{.batch = BatchSchedule::parse("0:2 10:6"),
                             .micro_batch = 2,
                             .epoch_end = GENERATE(EpochEnd::short_step, EpochEnd::drop, EpochEnd::carry),
                             .max_steps_per_epoch = GENERATE(std::optional<std::int64_t>(), 3),
                             .loader = {.shuffle = false}};
  const auto layout = GENERATE(Layout{}, Layout{.rank = 1, .world_size = 2});
  IndexReader indexed(size, nullptr, layout, options);
  Restartable source{{size}};
  StreamReader streamed(source, layout, options);
  streamed.start({});
  for (int step = 0; step < 25; ++step) {
    const auto expected = indexed.read().value();
    const auto read = streamed.read().value();
    auto plan = read.step.plan;
    for (auto* progress : {&plan.before, &plan.after}) progress->position += progress->epoch * size;
    REQUIRE(plan == expected.step.plan);
    REQUIRE(samples_of(read) == expected.indices);

    Restartable fresh{{size}};
    StreamReader resumed(fresh, layout, options);
    resumed.start(read.step.plan.before);
    REQUIRE(samples_of(resumed.read().value()) == expected.indices);
  }
}

TEST_CASE("a stream that cannot restart ends the run, also after a resume", "[data]") {
  const BatchOptions options{
      .batch = 4, .micro_batch = 4, .epoch_end = GENERATE(EpochEnd::short_step, EpochEnd::carry)};
  OnePass source{10};
  StreamReader reader(source, {}, options);
  reader.start({});
  const auto epoch = read_epoch(reader);
  CHECK(epoch.samples == up_to(10));
  CHECK_FALSE(reader.read());

  OnePass fresh{10};
  StreamReader resumed(fresh, {}, options);
  resumed.start(epoch.steps.back().plan.after);
  CHECK_FALSE(resumed.read());

  OnePass shorter{3};
  CHECK_THROWS_MATCHES(StreamReader(shorter, {}, options).start(epoch.steps[0].plan.after), OptionError,
                       Says({"fewer than the 4 items"}));
  OnePass empty{0};
  StreamReader nothing(empty, {}, options);
  nothing.start({});
  CHECK_THROWS_MATCHES(nothing.read(), OptionError, Says({"has 0 items"}));
}

TEST_CASE("a cap cuts an endless stream into epochs without losing an item", "[data]") {
  OnePass source{std::numeric_limits<std::int64_t>::max()};
  StreamReader reader(source, {}, BatchOptions{.batch = 2, .micro_batch = 2, .max_steps_per_epoch = 2});
  reader.start({});
  CHECK(read_epoch(reader).samples == Numbers{0, 1, 2, 3});
  CHECK(read_epoch(reader).samples == Numbers{4, 5, 6, 7});
}

TEST_CASE("a resumed shuffle buffer gives the same remaining items in the same order", "[data]") {
  const BatchOptions options{.seed = 5, .loader = {.shuffle_buffer = GENERATE(8, 2, 49, 50, 1'000'000'000)}};
  Restartable source{{50}};
  StreamReader reader(source, {}, options);
  reader.start({});
  const auto first = read_epoch(reader);
  const auto second = read_epoch(reader);
  CHECK(sorted(first.samples) == up_to(50));
  CHECK(first.samples != up_to(50));
  CHECK(first.samples != second.samples);

  for (const auto& epoch : {first, second}) {
    for (const auto& step : epoch.steps) {
      Restartable fresh{{50}};
      StreamReader resumed(fresh, {}, options);
      resumed.start(step.plan.before);
      REQUIRE(read_epoch(resumed).samples ==
              Numbers(epoch.samples.begin() + step.plan.before.position, epoch.samples.end()));
    }
  }
}

TEST_CASE("a stream that can skip refills its shuffle buffer without being replayed", "[data]") {
  Seekable source{{{1'000'000'000}}};
  StreamReader reader(source, {}, BatchOptions{.loader = {.shuffle_buffer = 100}});
  reader.start({.steps = 900'000'000, .samples = 900'000'000, .position = 900'000'000});
  CHECK(source.reads <= 200);
}

TEST_CASE("files read per rank give equal steps, and each row is seen once or reported", "[data]") {
  const Shards shards({1000, 3, 0, 417, 64}, {.block_size = 100, .blocks = 2});
  const int ranks = GENERATE(1, 2, 3, 4, 5, 6);
  const auto imbalance = GENERATE(Imbalance::drain, Imbalance::stop_early);
  const BatchOptions options{.batch = BatchSchedule::parse("0:16 2000:50"),
                             .micro_batch = 4,
                             .max_steps_per_epoch = GENERATE(std::optional<std::int64_t>(), 9),
                             .loader = {.reading = Reading::per_rank, .imbalance = imbalance}};
  std::vector<RankFilesReader> readers;
  readers.reserve(static_cast<std::size_t>(ranks));
  for (int rank = 0; rank < ranks; ++rank) readers.emplace_back(shards, Layout{rank, ranks}, options);

  for (int number = 1; number <= 6; ++number) {
    std::set<std::int64_t> seen;
    std::map<std::int64_t, const void*> owners;
    std::optional<Epoch> first;
    for (auto& reader : readers) {
      const auto epoch = read_epoch(reader);
      if (!first) first = epoch;
      REQUIRE(epoch.steps.back().plan == first->steps.back().plan);
      REQUIRE(std::all_of(epoch.samples.begin(), epoch.samples.end(), [&](auto index) {
        return seen.insert(index).second &&
               owners.emplace(shards.locate(index).shard, &reader).first->second == &reader;
      }));
      auto resumed = reader;
      resumed.start(epoch.steps[epoch.steps.size() / 2].plan.before);
      const auto rest = read_epoch(resumed).samples;
      REQUIRE(std::equal(rest.rbegin(), rest.rend(), epoch.samples.rbegin()));
    }
    const auto& last = first->steps.back();
    CHECK(std::ssize(seen) == last.plan.after.samples - first->steps.front().plan.before.samples);
    CHECK(std::ssize(seen) + last.left_unused == shards.total());
    if (imbalance == Imbalance::drain && !options.max_steps_per_epoch) CHECK(last.left_unused == 0);
    CHECK(readers[0].extent(epochs(number), {}, {}).updates == last.plan.after.steps);
    CHECK(readers[0].extent(steps(last.plan.after.steps), 3, {}).tokens == 3 * last.plan.after.samples);
    CHECK(readers[0].extent(samples(last.plan.after.samples), {}, {}).updates == last.plan.after.steps);
  }
}

TEST_CASE("files are balanced by length, and twice the ranks halve each one's part of an epoch", "[data]") {
  Numbers sizes;
  for (std::uint64_t file = 0; file < 64; ++file)
    sizes.push_back(static_cast<std::int64_t>(500 + mix(file) % 500));
  const Shards shards(sizes);
  for (const int ranks : {2, 4, 8}) {
    const auto loads = balance_shards(shards, ranks);
    CHECK(loads.front().samples >= loads.back().samples);
    CHECK(loads.front().samples <= shards.total() / ranks * 101 / 100);
  }
}

TEST_CASE("reading per rank refuses what it cannot do", "[data]") {
  const Shards shards({5, 5});
  CHECK_THROWS_MATCHES(RankFilesReader(shards, {0, 4}, BatchOptions{.batch = 3}), OptionError,
                       Says({"batch of 3", "4 ranks"}));
  CHECK_THROWS_MATCHES(RankFilesReader(shards, {}, BatchOptions{.epoch_end = EpochEnd::drop}), OptionError,
                       Says({"epoch_end"}));
  CHECK(RankFilesReader(shards, {0, 2}, BatchOptions{.batch = 4}).identity() !=
        RankFilesReader(shards, {}, BatchOptions{.batch = 4}).identity());
}

TEST_CASE("the shape of every kind of source comes back from its stored settings", "[data]") {
  using Kind = SourceShape::Kind;
  const SourceShape::PerRank draining{3, Imbalance::drain}, stopping{1, Imbalance::stop_early};
  for (const auto& shape : std::vector<SourceShape>{{},
                                                    {Kind::dataset, 12},
                                                    {Kind::dataset, 12, draining},
                                                    {Kind::stream},
                                                    {Kind::stream, 0},
                                                    {Kind::stream, std::nullopt, stopping}})
    CHECK(parse_source_shape(settings_of({shape, {{"shuffle", "on"}}})) == shape);
}

}  // namespace step_reader_test

#include <lockstep/data/file_list.hpp>
#include <lockstep/data/in_memory.hpp>
#include <lockstep/data/loader.hpp>
#include <lockstep/data/padding.hpp>
#include <lockstep/data/subset.hpp>
#include <lockstep/data/text_lines.hpp>
#include <lockstep/data/token_files.hpp>

#include "support/files.hpp"

namespace data_guides_test {

TEST_CASE("a loader without Run", "[data]") {
  const auto images = torch::rand({100, 28, 28});
  const auto labels = torch::randint(10, {100});
  std::int64_t seen = 0;

  const lockstep::InMemory dataset(std::pair(images, labels));
  auto [training, validation] = lockstep::hold_out(dataset, 20);
  lockstep::Loader loader(training, {.seed = 42, .batch = 32, .loader = {.workers = 2}});
  for (auto& step : loader) {  // one epoch
    for (auto& [x, y] : step) seen += x.size(0);
  }
  const auto saved = loader.state();
  CHECK(seen == 80);
  CHECK(validation.size() == 20);
  STATIC_CHECK(lockstep::Dataset<decltype(training)>);
  STATIC_CHECK(lockstep::DataSource<decltype(training)>);
  STATIC_CHECK(!lockstep::DataSource<torch::Tensor>);

  const lockstep::BatchOptions options{
      .seed = 42,
      .batch = 32,
      .micro_batch = 8,
      .epoch_end = lockstep::EpochEnd::short_step,
      .max_steps_per_epoch = 1,
      .loader = {.prefetch = 4, .shuffle = true, .reading = lockstep::Reading::global}};
  lockstep::Loader resumed(training, options, lockstep::Group::single());
  resumed.restore(saved);
  for (auto& step : resumed)
    CHECK(std::tuple(step.epoch(), step.size(), step.left_unused()) == std::tuple(1, 32, 48));
  CHECK(resumed.state().progress.steps == 4);

  const lockstep::Subset middle(std::make_shared<std::vector<int>>(10, 7), 2, 3);
  CHECK(lockstep::collate(std::vector{middle.get(0)}).item<int>() == 7);
}

struct Sentences {
  lockstep::TextLines lines;

  std::int64_t size() const { return lines.size(); }
  const lockstep::Shards& shards() const { return lines.shards(); }
  torch::Tensor get(std::int64_t index) const {
    const auto line = lines.get(index);
    return torch::tensor(std::vector<std::uint8_t>(line.begin(), line.end()), torch::kLong);
  }
  lockstep::Padded collate(const std::vector<torch::Tensor>& items) const {
    return lockstep::pad_sequences(items, {.value = 0, .multiple_of = 8});
  }
};

TEST_CASE("files as datasets", "[data]") {
  const support::TempDir temporary;
  const auto& folder = temporary.path();
  support::write_file(folder / "a.txt", "one\nthree\n");
  support::write_file(folder / "a.bin", std::string(4100, '\1'));
  CHECK(lockstep::list_files(folder, {".txt"}).size() == 1);

  const lockstep::TokenFiles tokens(
      folder, {.context = 1024, .raw = lockstep::RawTokens::uint16, .vocabulary = 50257});
  CHECK(tokens.get_batch(std::vector<std::int64_t>{1}).size(1) == 1025);
  const lockstep::BlockShuffle shuffle{.block_size = 64, .blocks = 4};
  for (const auto raw : {lockstep::RawTokens::uint8, lockstep::RawTokens::uint32}) {
    const lockstep::TokenFilesOptions options{
        .context = 8, .raw = raw, .extensions = {".bin"}, .shuffle = shuffle};
    const lockstep::TokenFiles other(folder, options);
    CHECK(other.size() == other.shards().total());
  }

  const lockstep::TextLinesOptions text{.extensions = {".txt"}, .shuffle = shuffle};
  const Sentences sentences{lockstep::TextLines(folder, text)};
  const lockstep::LoaderOptions per_rank{
      .workers = 2, .reading = lockstep::Reading::per_rank, .imbalance = lockstep::Imbalance::stop_early};
  lockstep::Loader loader(sentences, {.batch = 2, .loader = per_rank});
  for (auto& step : loader) {
    for (auto& [values, mask, lengths] : step) CHECK(mask.sum().equal(lengths.sum()));
  }
  for (const auto side : {lockstep::PadSide::left, lockstep::PadSide::right}) {
    CHECK(lockstep::pad_sequences({torch::ones(2)}, lockstep::PadOptions{.side = side}).values.size(1) == 2);
  }

  const lockstep::Shards shards({1000, 3, 0, 417}, {.block_size = 256, .blocks = 8});
  const lockstep::Shards::Place place = shards.locate(1005);  // shard 3, row 2
  CHECK(shards.start(place.shard) + place.row == 1005);
  CHECK(shards.size(shards.count() - 1) == 417);
  CHECK(shards.shuffle().blocks == 8);
}

struct Readings {
  std::int64_t done = 0;

  std::optional<float> next() {
    return done < 1000 ? std::optional(static_cast<float>(done++)) : std::nullopt;
  }
  void reset() { done = 0; }
  torch::Tensor prepare(float reading, at::Generator& generator) const {
    return reading + torch::randn({}, generator);
  }
};

TEST_CASE("a stream as a source", "[data]") {
  Readings stream;
  const lockstep::LoaderOptions options{
      .workers = 2, .shuffle_buffer = 100, .imbalance = lockstep::Imbalance::drain};
  lockstep::Loader loader(stream, {.batch = 300, .loader = options});
  std::int64_t seen = 0;
  for (auto& step : loader) {
    for (auto& batch : step) seen += batch.size(0);
  }
  CHECK(seen == 1000);
}

}  // namespace data_guides_test

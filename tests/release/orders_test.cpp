// Stored runs depend on which sample comes when, and on the keys of its generators.
// format1/orders.json is what the first release gave for every kind of source.
#include "support/training.hpp"

namespace release_orders_test {
using namespace lockstep;
using namespace support;

/// A sample shows its number, its generator's key, and that generator's first draw.
std::string show(std::int64_t number, at::Generator& generator) {
  return fmt::format("{}:{:016x}:{}", number, generator.current_seed(),
                     torch::randint(1000, {}, generator).item<int>());
}

std::string default_key() {
  return fmt::format("{:016x}", at::globalContext().defaultGenerator(torch::kCPU).current_seed());
}

struct Rows {
  std::int64_t length;

  std::int64_t size() const { return length; }
  std::string get(std::int64_t index, at::Generator& generator) const { return show(index, generator); }
};

struct Files : Rows {
  Shards files{{5, 0, 11, 2, 3}, {.block_size = 2, .blocks = 3}};

  const Shards& shards() const { return files; }
};

struct OnePass {
  std::int64_t end;
  std::int64_t at = 0;

  std::optional<std::int64_t> next() { return at < end ? std::optional(at++) : std::nullopt; }
  std::string prepare(std::int64_t item, at::Generator& generator) const { return show(item, generator); }
};

struct Restartable : OnePass {
  void reset() { at = 0; }
};

std::string text_of(const std::vector<std::string>& batch) { return fmt::to_string(fmt::join(batch, " ")); }
std::string text_of(const Positions& batch) { return fmt::format("{}+{}", batch.first, batch.size); }

/// A line for each step: this rank's micro-batches, the default generator's keys, and the progress before it.
Json read_in_a_run(const Group& group, RunOptions options, auto... source) {
  options.seed = 0xfeed'0000'0007;
  options.batch = BatchSchedule::parse("0:4 8:6");
  options.micro_batch = 2;
  options.length = steps(6);
  Run run(group, quiet(options));
  OneWeight model(torch::kCPU);
  torch::optim::SGD optimizer(model.parameters(), 0.0);
  run.attach("model", model, optimizer);
  Json lines;
  for (auto& step : run.steps(source...)) {
    auto line = fmt::format("at {} of epoch {}: {}", run.progress().position, step.epoch(), default_key());
    for (auto& batch : step) {
      line += fmt::format(" [{} {}]", default_key(), text_of(batch));
      step.backward_sum(model.weight * 1, 1);
    }
    lines.push_back(line + " " + default_key());
    step.update();
  }
  if constexpr (sizeof...(source) == 1) {
    lines.push_back(Loader(source..., {.batch = 4, .loader = options.loader}, group).state().settings);
  }
  return lines;
}

Json evaluate(const Group& group) {
  const Rows rows{7};
  Evaluation evaluation(group, {}, rows, {.micro_batch = 2, .seed = 5});
  Json lines;
  for (auto& batch : evaluation) lines.push_back(default_key() + " " + text_of(batch));
  evaluation.finish();
  return lines;
}

const RankProgram read_all("released orders", [](Group& group, const Json&) {
  const auto run = [&](const RunOptions& options, const auto&... source) {
    return read_in_a_run(group, options, source...);
  };
  const LoaderOptions drain{.reading = Reading::per_rank};
  const LoaderOptions stop_early{.reading = Reading::per_rank, .imbalance = Imbalance::stop_early};
  const std::int64_t own = 7 + 4 * group.rank();
  return Json{{"no data", run({})},
              {"dataset", run({}, Rows{17})},
              {"dataset, large", run({}, Rows{10'000'000'019})},
              {"dataset, drop", run({.epoch_end = EpochEnd::drop}, Rows{17})},
              {"dataset, carry", run({.epoch_end = EpochEnd::carry}, Rows{17})},
              {"dataset, capped", run({.max_steps_per_epoch = 2}, Rows{17})},
              {"dataset, in sequence", run({.loader = {.shuffle = false}}, Rows{17})},
              {"files", run({}, Files{{21}})},
              {"files, carry", run({.epoch_end = EpochEnd::carry}, Files{{21}})},
              {"files, in sequence", run({.loader = {.shuffle = false}}, Files{{21}})},
              {"files by rank", run({.loader = drain}, Files{{21}})},
              {"files by rank, stop early", run({.loader = stop_early}, Files{{21}})},
              {"files by rank, in sequence",
               run({.loader = {.shuffle = false, .reading = Reading::per_rank}}, Files{{21}})},
              {"stream", run({}, Restartable{{17}})},
              {"stream, drop", run({.epoch_end = EpochEnd::drop}, Restartable{{17}})},
              {"stream, shuffled", run({.loader = {.shuffle_buffer = 5}}, Restartable{{17}})},
              {"one pass, shuffled", run({.loader = {.shuffle_buffer = 5}}, OnePass{17})},
              {"stream by rank",
               run({.loader = {.shuffle_buffer = 3, .reading = Reading::per_rank}}, Restartable{{own}})},
              {"stream by rank, stop early", run({.loader = stop_early}, Restartable{{own}})},
              {"one pass by rank", run({.loader = drain}, OnePass{own})},
              {"evaluation", evaluate(group)}};
});

TEST_CASE("every kind of source gives the samples and the generator keys that it gave in format 1",
          "[release]") {
  const auto released = Json::parse(read_file(source_path("tests/release/format1/orders.json")));
  const auto by_rank = read_all.run(2);
  for (std::size_t rank = 0; rank < by_rank.size(); ++rank) {
    // parity/stored_orders.cpp has the other five.
    REQUIRE(by_rank[rank].size() + 5 == released[rank].size());
    for (const auto& [kind, lines] : by_rank[rank].items()) {
      CAPTURE(rank, kind);
      CHECK(lines == released[rank].at(kind));
    }
  }
}

}  // namespace release_orders_test

#include "support/toy.hpp"

namespace stream_use_test {
using namespace lockstep;
using namespace support;

struct Counter {
  float at = 0;
  float end = INFINITY;
  bool own = false;

  std::optional<float> next() { return at < end ? std::optional(at++) : std::nullopt; }
  bool sharded() const { return own; }
};

struct Restarting : Counter {
  void reset() { at = 0; }
};

double sum_of(Run& run, auto& stream) {
  auto evaluation = run.evaluate(stream, {.max_batches = 2});
  for (auto& batch : evaluation) evaluation.add_sum("sum", batch.sum());
  return evaluation.finish().metrics["sum"];
}

TEST_CASE("the training stream cannot be evaluated, nor a stream twice that cannot restart", "[run][data]") {
  Toy toy(Group::single(), {.batch = 2, .micro_batch = 2, .length = steps(2)});
  Restarting training, validation;
  for (auto& step : toy.run.steps(training)) {
    toy.train(step);
    CHECK_THROWS_MATCHES(sum_of(toy.run, training), UsageError, Says({"read for training", "its own"}));
    CHECK(sum_of(toy.run, validation) == 6);
    Counter fresh;
    CHECK(told_by([&] { CHECK(sum_of(toy.run, fresh) == 6); }).empty());
    CHECK_THROWS_MATCHES(sum_of(toy.run, fresh), UsageError, Says({"read before", "reset()"}));
  }
  CHECK(sum_of(toy.run, training) == 6);
}

TEST_CASE("a used stream is refused however it is passed", "[run][data]") {
  Toy toy(Group::single(), {.batch = 2, .micro_batch = 2});
  Counter used;
  for (auto& step : toy.run.steps(used)) {
    toy.train(step);
    break;
  }
  CHECK_THROWS_MATCHES(toy.run.steps(Counter(used)), UsageError, Says({"read before"}));
  CHECK_THROWS_MATCHES(sum_of(toy.run, used), UsageError, Says({"read before"}));
  // NOLINTNEXTLINE(performance-move-const-arg): the move is what is tested.
  CHECK_THROWS_MATCHES(toy.run.steps(std::move(used)), UsageError, Says({"read before"}));
}

TEST_CASE("a copy of a used stream is refused whatever its padding holds, and a new one is not",
          "[run][data]") {
  Toy toy(Group::single(), {.batch = 2, .micro_batch = 2});
  Counter used;
  for (auto& step : toy.run.steps(used)) {
    toy.train(step);
    break;
  }
  Counter copy = used;
  reinterpret_cast<unsigned char*>(&copy)[sizeof(Counter) - 1] =
      reinterpret_cast<unsigned char*>(&used)[sizeof(Counter) - 1] ^ 1U;
  // NOLINTNEXTLINE(performance-move-const-arg): only a temporary is taken a second time.
  CHECK_THROWS_MATCHES(toy.run.steps(std::move(copy)), UsageError, Says({"read before"}));
  CHECK_NOTHROW(toy.run.steps(Counter()));
}

TEST_CASE("a new run takes a stream that begins where an earlier one ended", "[run][data]") {
  for (const float first : {0.0F, 4.0F}) {
    Toy toy(Group::single(), {.batch = 2, .micro_batch = 2});
    for (auto& step : toy.run.steps(Counter{.at = first, .end = first + 4})) toy.train(step);
    CHECK(toy.run.progress().samples == 4);
  }
}

/// Rank 0 has 2 samples, and rank 1 has 4 or 12.
const RankProgram uneven_streams("uneven_streams", [](Group& group, const Json&) {
  const auto evaluate = [&](float count, const EvaluationOptions& options) {
    Counter stream{.at = 100.0F * static_cast<float>(group.rank()),
                   .end = group.rank() == 0 ? 2 : 100 + count,
                   .own = true};
    Evaluation evaluation(group, {}, stream, options);
    for (auto& batch : evaluation) evaluation.gather("seen", batch);
    const auto result = evaluation.finish();
    return Json{result.samples, values_of(result.rows.at("seen"))};
  };
  return Json{evaluate(4, {.micro_batch = 4, .drop_last = true}),
              evaluate(12, {.micro_batch = 4, .max_batches = 3})};
});

TEST_CASE("over streams of each rank, an evaluation drops the short batch and counts real ones",
          "[data][device]") {
  const auto result = agreed(uneven_streams.run(2));
  CHECK(result[0] == Json{4, {100, 101, 102, 103}});
  CHECK(result[1] == Json{10, {0, 1, 100, 101, 102, 103, 104, 105, 106, 107}});
}

}  // namespace stream_use_test

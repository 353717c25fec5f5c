#include "support/toy.hpp"

namespace concatenated_test {
using namespace lockstep;
using namespace support;
using Indices = std::vector<std::int64_t>;

struct Noisy {
  std::int64_t size() const { return 2; }
  at::Tensor get(std::int64_t index, at::Generator& generator) const {
    return base + index + torch::rand({}, generator);
  }
  int base;
};

TEST_CASE("datasets of items are concatenated too, and what cannot be mixed is refused", "[data]") {
  auto generator = seed_worker(0, 0);
  CHECK(Concatenated(std::vector{Noisy{10}, Noisy{20}}).get(3, generator).item<int>() == 21);
  const Concatenated unlike(std::vector{numbers(2), InMemory(torch::ones({2, 3}))});
  CHECK_THROWS_MATCHES(unlike.get_batch(Indices{0, 2}), OptionError, Says({"[2] and Float [2, 3]"}));
  Toy toy(Group::single(), {.micro_batch = 1, .loader = {.sampling = SampleWeights({1, 1})}});
  CHECK_THROWS_MATCHES(toy.run.steps(), OptionError, Says({"sampling is set"}));
  CHECK_THROWS_MATCHES(toy.run.steps(numbers(3)), OptionError, Says({"for 2 samples"}));
}

TEST_CASE("a resume with other files of the same lengths is refused, however their datasets are joined",
          "[data]") {
  const TempDir folder;
  const auto joined = [&] {
    return Concatenated(std::vector{TextLines(folder / "a.txt"), TextLines(folder / "b.txt")});
  };
  const auto check = [&](const auto& open) {
    const TempDir saved;
    const auto resume = [&] {
      Toy toy(Group::single(), {.micro_batch = 1, .checkpoints = {.directory = saved.path()}});
      (void)toy.run.steps(open());
      toy.run.checkpoint();
    };
    write_file(folder / "a.txt", "one\ntwo\n");
    write_file(folder / "b.txt", "three\n");
    resume();
    CHECK_NOTHROW(resume());
    auto before = open();
    const auto state = Loader(before, {}).state();

    write_file(folder / "b.txt", "other\n");
    auto after = open();
    CHECK_THROWS_MATCHES(resume(), OptionError, Says({"data is ", "--allow-change data"}));
    CHECK_THROWS_MATCHES(Loader(after, {}).restore(state), OptionError, Says({"digest"}));
  };
  check(joined);
  check([&] { return hold_out(joined(), 1).first; });
}

}  // namespace concatenated_test

#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/seed.hpp>

#include <catch2/generators/catch_generators.hpp>

#include <fmt/format.h>

#include <regex>

#include "data/npy_bytes.hpp"
#include "support/errors.hpp"
#include "support/process.hpp"

namespace data_test {
using namespace support;
namespace fs = std::filesystem;

std::string noise(std::size_t count, unsigned limit) {
  std::string bytes(count, '\0');
  for (std::size_t i = 0; i < count; ++i)
    bytes[i] = static_cast<char>(lockstep::detail::mix(count + i) % limit);
  return bytes;
}

std::string idx_file(const std::vector<char>& shape, const std::string& values) {
  std::string bytes{0, 0, 8, static_cast<char>(shape.size())};
  for (const char size : shape) bytes += {0, 0, 0, size};
  return bytes + values;
}

/// 50 training images, so that the steps cross a short end of an epoch, and 37 to test on.
Arguments small_fashion_mnist(const fs::path& data) {
  write_file(data / "train-images-idx3-ubyte", idx_file({50, 28, 28}, noise(50 * 28 * 28, 256)));
  write_file(data / "train-labels-idx1-ubyte", idx_file({50}, noise(50, 10)));
  write_file(data / "t10k-images-idx3-ubyte", idx_file({37, 28, 28}, noise(37 * 28 * 28, 256)));
  write_file(data / "t10k-labels-idx1-ubyte", idx_file({37}, noise(37, 10)));
  return {example("fashion_mnist"), "--data", data, "--batch", "20", "--micro-batch", "4", "--steps", "5"};
}

Arguments small_gpt(const fs::path& data) {
  write_file(data / "a.npy", npy_header("|u1", "(300,)") + noise(300, 50));
  write_file(data / "b.bin", "");
  write_file(data / "c.npy", npy_header("|u1", "(150,)") + noise(150, 50));
  return Arguments{example("gpt"), "--data", data, "--batch", "20", "--micro-batch", "4", "--steps", "5"} +
         Arguments{"--vocabulary", "50", "--context",       "8", "--width", "16",
                   "--layers",     "1",  "--sample-length", "0"};
}

struct Setting {
  int ranks = 1;
  int workers = 0;
  bool resumed = false;  ///< After two steps on one rank with two workers.
};

/// The exported weights, and the line that gives the result on held-out data.
std::pair<std::string, std::string> outcome_of(const Arguments& program, const Setting& setting) {
  const TempDir folder;
  auto command = program + Arguments{"--device", "cpu", "--full-determinism", "--export", folder / "weights"};
  if (setting.resumed) {
    command = command + Arguments{"--checkpoint-dir", folder / "checkpoints"};
    run_ok(command + Arguments{"--workers", "2", "--stop-after", "2"});
  }
  const auto output = run_ok(command + Arguments{"--nproc", std::to_string(setting.ranks), "--workers",
                                                 std::to_string(setting.workers)});
  INFO(output);
  CHECK((output.find("resumed after step 2") != std::string::npos) == setting.resumed);
  std::smatch result;
  REQUIRE(
      std::regex_search(output, result, std::regex(R"(\d+ of 37 test images correct|validation loss \S+)")));
  return {read_file(folder / "weights"), result.str()};
}

void check_all_equal(const Arguments& program, const std::vector<Setting>& settings) {
  const auto [weights, result] = outcome_of(program, {});
  for (const auto& setting : settings) {
    CAPTURE(program.front(), setting.ranks, setting.workers, setting.resumed);
    const auto outcome = outcome_of(program, setting);
    CHECK((outcome.first == weights));
    CHECK(outcome.second == result);
  }
}

TEST_CASE("fashion_mnist gives the same weights and score on other ranks and workers", "[examples][data]") {
  const TempDir data;
  check_all_equal(small_fashion_mnist(data.path()), {{2, 3, true}, {3, 1, false}, {7, 0, true}});
}

TEST_CASE("gpt gives the same weights from token files on other ranks and workers", "[examples][data]") {
  const TempDir data;
  check_all_equal(small_gpt(data.path()), {{2, 1, false}, {3, 3, true}});
}

TEST_CASE("gpt and fashion_mnist agree on every mix of workers, ranks and resume", "[.][grid]") {
  std::vector<Setting> settings;
  for (const int ranks : {1, 2, 3, 7}) {
    for (const int workers : {0, 1, 3}) {
      for (const bool resumed : {false, true}) settings.push_back({ranks, workers, resumed});
    }
  }
  const TempDir data;
  check_all_equal(small_fashion_mnist(data / "images"), settings);
  check_all_equal(small_gpt(data / "tokens"), settings);
}

TEST_CASE("fashion_mnist reads its files gzipped or renamed, and says what is wrong with one",
          "[examples][data]") {
  const TempDir data;
  const auto program = small_fashion_mnist(data.path());
  const auto plain = outcome_of(program, {});
  run_ok({"gzip", data / "train-images-idx3-ubyte"});
  fs::rename(data / "t10k-labels-idx1-ubyte", data / "T10K-labels.idx1-ubyte");
  CHECK((outcome_of(program, {}) == plain));

  const auto refusal = [&](const Says& says) {
    const auto outcome = run(program);
    CHECK(outcome.status != 0);
    CHECK_THAT(outcome.output, says);
  };
  write_file(data / "train-labels-idx1-ubyte", idx_file({50}, noise(49, 10)));
  refusal({"train-labels-idx1-ubyte, byte 4", "cut short"});
  fs::resize_file(data / "train-images-idx3-ubyte.gz", 1000);
  refusal({"train-images-idx3-ubyte.gz", "cut short"});
  fs::remove(data / "train-labels-idx1-ubyte");
  refusal({"no train-labels-idx1-ubyte"});
}

TEST_CASE("hdf5_shards reaches its checkpoints on uneven files, in both ways of reading",
          "[examples][data]") {
  const TempDir folder;
  run_ok({peer("python"), source_path("examples/hdf5_shards/make_shards.py"), folder / "data"});
  const auto command = [&](const std::string& name, const Arguments& more) {
    const Arguments common{
        example("hdf5_shards"), "--data", folder / "data", "--vocabulary", "64", "--device", "cpu"};
    return common +
           Arguments{"--full-determinism", "--steps", "12", "--batch", "300", "--micro-batch", "50"} +
           Arguments{"--checkpoint-dir",          folder / name, "--checkpoint-every", "5", "--export",
                     folder / (name + ".weights")} +
           more;
  };

  CHECK_THAT(run_ok(command("one", {})), Says({"epoch 1: 1484 rows seen, 0 left"}));
  run_ok(command("many", {"--nproc", "2", "--workers", "2", "--stop-after", "7"}));
  CHECK_THAT(run_ok(command("many", {"--nproc", "3"})), Says({"epoch 1: 1484 rows seen, 0 left"}));
  CHECK((read_file(folder / "many.weights") == read_file(folder / "one.weights")));

  run_ok(command("drain", {"--nproc", "3", "--per-rank", "--stop-after", "7"}));
  const auto refused = run(command("drain", {"--per-rank"}));
  CHECK(refused.status != 0);
  CHECK_THAT(refused.output, Says({"ranks", "3"}));
  CHECK_THAT(run_ok(command("drain", {"--nproc", "3", "--per-rank"})),
             Says({"epoch 0: 1484 rows seen, 0 left"}));
  CHECK_THAT(run_ok(command("early", {"--nproc", "2", "--per-rank", "--stop-early"})),
             Says({"epoch 1: 1084 rows seen, 400 left"}));
}

}  // namespace data_test

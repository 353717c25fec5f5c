#include <lockstep/data/loader.hpp>
#include <lockstep/data/subset.hpp>
#include <lockstep/data/token_files.hpp>
#include <lockstep/lockstep.hpp>
#include <lockstep/run/number_flags.hpp>

#include <sys/resource.h>

#include "data/npy_bytes.hpp"
#include "support/errors.hpp"
#include "support/files.hpp"
#include "support/ranks.hpp"

namespace token_files_test {
using namespace lockstep;
using support::bytes_of;
using support::Json;
using support::Says;

at::Tensor all_windows(const auto& dataset) {
  std::vector<std::int64_t> indices(static_cast<std::size_t>(dataset.size()));
  std::iota(indices.begin(), indices.end(), 0);
  return dataset.get_batch(indices);
}

TEST_CASE("token windows overlap by one token and never span files", "[data]") {
  const support::TempDir root;
  support::write_file(root / "a.BIN", bytes_of<std::uint16_t>({0, 1, 2, 3, 4, 5, 60000, 7}));
  support::write_file(root / "b.bin", "");
  support::write_file(root / "c.bin", bytes_of<std::uint16_t>({8, 9}));
  support::write_file(root / "ü.npy",
                      support::npy_header("<u4", "(3,)") + bytes_of<std::uint32_t>({70000, 11, 12}));
  support::write_file(root / "._a.bin", "odd");
  const TokenFiles dataset(root.path(), {.context = 2, .shuffle = {.block_size = 2, .blocks = 1}});
  const auto expected = torch::tensor({{0, 1, 2}, {2, 3, 4}, {4, 5, 60000}, {70000, 11, 12}});
  CHECK(all_windows(dataset).equal(expected));

  const auto [training, validation] = hold_out(dataset, 2);
  CHECK(all_windows(validation).equal(expected.slice(0, 2)));
  CHECK(validation.shards().size(0) == 1);
  CHECK(training.shards().total() == 2);

  CHECK_THROWS_MATCHES(all_windows(TokenFiles(root.path(), {.context = 2, .vocabulary = 50257})), FileError,
                       Says({"a.BIN, byte 12", "token 60000", "50257"}));
  CHECK_THROWS_MATCHES(TokenFiles(root.path(), {.context = 8}), FileError, Says({"more than 8 tokens"}));
  CHECK_THROWS_MATCHES(TokenFiles(root.path(), {}), OptionError, Says({"context is 0"}));
  const TokenFiles shrinking(root / "a.BIN", {.context = 2});
  std::filesystem::resize_file(root / "a.BIN", 4);
  CHECK_THROWS_MATCHES(all_windows(shrinking), FileError, Says({"a.BIN", "has 4 bytes"}));
}

TEST_CASE("llm.c's 32-bit files and Megatron's give their windows with no option", "[data]") {
  using namespace std::string_literals;
  const support::TempDir root;
  std::vector<std::int32_t> tokens(4097);
  std::iota(tokens.begin(), tokens.end(), 100'000);
  support::write_file(root / "llmc.bin", bytes_of<std::int32_t>({20240801, 7, 4097}) +
                                             std::string(1012, '\0') + bytes_of(tokens));
  support::write_file(root / "megatron.bin", bytes_of(tokens));
  support::write_file(root / "megatron.idx", "MMIDIDX\0\0\1\0\0\0\0\0\0\0\4"s);
  const auto windows = at::arange(100'000, 104'097).unfold(0, 65, 64);
  CHECK(all_windows(TokenFiles(root.path(), {.context = 64})).equal(windows.repeat({2, 1})));
}

TEST_CASE("a Megatron folder gives its tokens and not its sample orders, unless it is cut short", "[data]") {
  using namespace std::string_literals;
  const support::TempDir root;
  const std::vector<std::uint16_t> tokens(200 * 8, 300);
  const auto counts = GENERATE(std::vector<std::int64_t>{2, 0}, std::vector<std::int64_t>{2});
  support::write_file(root / "text.bin", bytes_of(tokens));
  support::write_file(root / "text.idx", "MMIDIDX\0\0\1\0\0\0\0\0\0\0\10"s + bytes_of(counts) +
                                             bytes_of<std::int32_t>({1000, 600}) +
                                             bytes_of<std::int64_t>({0, 2000}));
  for (const auto* name : {"text_train_indexmap_shuffle_idx.npy", "cache/a1-GPTDataset-sample_index.npy"})
    support::write_file(root / name, bytes_of(tokens));
  CHECK(TokenFiles(root.path(), {.context = 8}).size() == 199);
  std::filesystem::resize_file(root / "text.bin", 3198);
  CHECK_THROWS_MATCHES(TokenFiles(root.path(), {.context = 8}), FileError,
                       Says({"text.bin", "3198 bytes", "cut short"}));
}

TEST_CASE("a bare array that is named .npy is read as raw tokens", "[data]") {
  const support::TempDir root;
  support::write_file(root / "part-00.npy", bytes_of<std::uint32_t>({70'000, 1, 2}));
  CHECK(all_windows(TokenFiles(root.path(), {.context = 2, .raw = RawTokens::uint32}))
            .equal(at::tensor({70'000L, 1L, 2L}).view({1, 3})));
}

TEST_CASE("arrays that NumPy saved give their tokens", "[data]") {
  const support::TempDir root;
  support::run_ok({support::peer("python"), "-c", R"(
import sys, numpy
for i, (type, shape, version) in enumerate([("u1", 6, 1), ("<u2", 6, 2), (">u4", 6, 3), ("i4", (2, 3), 1), ("i8", 6, 1)]):
    with open(f"{sys.argv[1]}/{i}.npy", "wb") as file:
        numpy.lib.format.write_array(file, numpy.arange(6).astype(type).reshape(shape), (version, 0))
numpy.save(f"{sys.argv[1]}/empty.npy", numpy.array([]))
)",
                   root.path()});
  CHECK(all_windows(TokenFiles(root.path(), {.context = 5})).equal(at::arange(6).repeat({5, 1})));
}

std::int64_t peak_kilobytes() {
  const auto status = support::read_file("/proc/self/status");
  return std::stoll(status.substr(status.find("VmHWM:") + 6));
}

/// In a process of its own, so that its limit and its peak memory are its own.
const support::RankProgram large_data("data at scale", [](Group& group, const Json& arguments) {
  const std::filesystem::path root = arguments.at("root").get<std::string>();
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  limit.rlim_cur = 256;
  Json results{{"limited", ::setrlimit(RLIMIT_NOFILE, &limit) == 0}};

  for (const auto* name : {"1GB.bin", "10GB.bin"}) {
    const auto start = std::chrono::steady_clock::now();
    const TokenFiles dataset(root / name, {.context = 1024});
    Loader loader(dataset, {.batch = 64, .max_steps_per_epoch = 600}, group);
    for (auto& step : loader) {
      step.begin();
      const std::chrono::duration<double> waited = std::chrono::steady_clock::now() - start;
      if (loader.state().progress.steps == 1) results[name]["seconds_to_first_batch"] = waited.count();
    }
    results[name]["peak_kilobytes"] = peak_kilobytes();
  }

  const TokenFiles dataset(root / "many", {.context = 1});
  for (const auto reading : {Reading::global, Reading::per_rank}) {
    Loader loader(dataset, {.batch = 500, .loader = {.workers = 3, .reading = reading}}, group);
    std::vector<at::Tensor> batches;
    for (auto& step : loader) batches.push_back(*step.begin());
    results["each_once"].push_back(
        std::get<0>(at::cat(batches).select(1, 0).sort()).cpu().equal(at::arange(10'000)));
  }
  return results;
});

TEST_CASE("memory is flat from 1 GB to 10 GB of tokens, and 10,000 files need few descriptors",
          "[data][extra]") {
  const support::TempDir root;
  for (const std::uintmax_t gigabytes : {1U, 10U}) {
    const auto sparse = root / fmt::format("{}GB.bin", gigabytes);
    support::write_file(sparse, "");
    std::filesystem::resize_file(sparse, gigabytes << 30);
  }
  for (std::uint16_t file = 0; file < 10'000; ++file) {
    support::write_file(root / "many" / fmt::format("{}.bin", file), bytes_of<std::uint16_t>({file, 0}));
  }
  const auto results = large_data.run(1, {{"root", root.path().string()}}).front();
  INFO(results.dump());
  CHECK(results["limited"] == true);
  CHECK(results["10GB.bin"]["peak_kilobytes"] < results["1GB.bin"]["peak_kilobytes"].get<int>() + 20'000);
  CHECK(results["each_once"] == Json::array({true, true}));
}

TEST_CASE("some of a folder's files", "[data]") {
  const support::TempDir temporary;
  const auto& folder = temporary.path();
  support::write_file(folder / "train_0.bin", std::string(32, '\0'));
  const lockstep::TokenFiles training(folder / "train_*.bin",
                                      {.context = 1, .raw = lockstep::RawTokens::uint64});
  const lockstep::ShardsOrigin& origin = training.shards().origin();
  CHECK(origin.digest.size() == 16);
  CHECK(lockstep::list_files(lockstep::Paths{folder, folder / "train_0.bin"}).size() == 2);
}

}  // namespace token_files_test

#include <lockstep/data/hdf5_shards.hpp>
#include <lockstep/data/loader.hpp>

#include <set>

#include "support/errors.hpp"
#include "support/faults.hpp"
#include "support/files.hpp"
#include "support/ranks.hpp"

namespace hdf5_shards_test {
using namespace lockstep;
using support::Json;
using support::Says;
using Numbers = std::vector<std::int64_t>;

struct Files : support::TempDir {
  Files() {
    support::run_ok({support::peer("python"), support::source_path("tests/data/hdf5_files.py"), path()});
  }
};

TEST_CASE("HDF5 files as h5py writes them are one dataset", "[data]") {
  const Files files;
  const Hdf5Shards dataset(files / "uneven",
                           {.extensions = {".h5", ".hdf5"}, .shuffle = {.block_size = 100, .blocks = 2}});
  REQUIRE(dataset.size() == 1484);
  CHECK(dataset.shards().size(3) == 417);
  const Numbers indices{1483, 0, 999, 1000, 1002, 1003, 1419, 1420, 99, 100};
  const Hdf5Shards::Batch batch = dataset.get_batch(indices);
  const auto ids = torch::tensor(indices);
  CHECK(batch.at("id").equal(ids));
  CHECK(batch.at("input_ids").equal((ids.unsqueeze(1) + at::arange(4)).to(at::kInt)));
  CHECK(batch.at("odd").equal(ids % 2 == 1));

  const auto kinds = Hdf5Shards(files / "kinds.h5", {.arrays = {"a/half", "a/byte"}}).get_batch(Numbers{1});
  CHECK(kinds.at("a/half").equal(at::ones({1, 2, 3})));
  CHECK(kinds.at("a/byte").equal(at::full({1}, 200, at::kByte)));

  const std::lock_guard lock(hdf5_mutex());
  CHECK(H5Fget_obj_count(H5F_OBJ_ALL, H5F_OBJ_FILE) == 0);
}

TEST_CASE("an HDF5 file that cannot be read is refused with its name, the place and the cause", "[data]") {
  const Files files;
  const auto refusal = [&](const std::string& name, const std::vector<std::string>& arrays,
                           const Says& says) {
    CHECK_THROWS_MATCHES(Hdf5Shards(files / name, {.arrays = arrays}).get_batch(Numbers{0}), FileError, says);
  };
  refusal("kinds.h5", {}, {"kinds.h5", "'text'", "not numbers"});
  refusal("kinds.h5", {"b/c"}, {"kinds.h5", "no array 'b/c'", "a, text"});
  refusal("shapes", {}, {"1.h5", "'x'", "[5]", "[4]", "0.h5"});
  refusal("lengths.h5", {}, {"lengths.h5", "'y' has 3 rows", "'x' has 2"});
  refusal("lzf.h5", {}, {"lzf.h5", "'lzf'", "gzip"});
  refusal("cut.h5", {}, {"cut.h5", "damaged"});
  refusal("damaged.h5", {}, {"damaged.h5", "rows 0 to 31 of array 'x'"});
  refusal("uneven/._0.h5", {}, {"._0.h5", "not HDF5"});
  refusal("uneven/2.h5", {}, {"2.h5", "any rows"});
  refusal("virtual_gone", {}, {"all.h5", "virtual", "source.data", "gone"});
  refusal("rounded", {}, {"0.h5", "123456789", "float32"});
  refusal("huge.h5", {}, {"huge.h5", "uint64"});
  refusal("labels", {}, {"1.h5", "'cat' is 7", "200"});
}

std::int64_t resident_bytes() {
  return std::stoll(support::read_file("/proc/self/statm")
                        .substr(support::read_file("/proc/self/statm").find(' '))) *
         ::getpagesize();
}

TEST_CASE("virtual arrays, enums, mixed types and large rows are read exactly, also with no locks",
          "[data]") {
  const Files files;
  const auto rows = [&](const std::string& name, const Numbers& indices) {
    return Hdf5Shards(files / name).get_batch(indices).at("x");
  };
  CHECK(rows("virtual", {0, 3}).equal(torch::tensor({5, 8})));
  CHECK(rows("mixed", {1, 4}).equal(torch::tensor({3.0, 0.5})));
  CHECK(rows("labels/0.h5", {0, 1}).equal(torch::tensor({200, 1}, at::kByte)));

  const auto before = resident_bytes();
  const Hdf5Shards images(files / "images.h5");
  CHECK(images.get_batch(Numbers{300, 7}).at("x").amax({1, 2, 3}).equal(torch::tensor({0.0, 7.0})));
  CHECK(resident_bytes() - before < 64 << 20);

  const support::FailingLocks failing(524);
  CHECK_THAT(support::told_by([&] { CHECK(rows("mixed", {1}).item<double>() == 3); }),
             Says({"no locks", "524"}));
}

/// For each way of reading and each of two epochs: the ids that this rank saw, the steps, and what was left.
const support::RankProgram read_shards("data hdf5", [](Group& group, const Json& arguments) {
  const Hdf5Shards dataset(arguments.at("folder").get<std::string>(),
                           {.shuffle = {.block_size = 64, .blocks = 3}});
  auto epochs = Json::array();
  for (const auto& way :
       {LoaderOptions{.workers = 3}, LoaderOptions{.workers = 2, .reading = Reading::per_rank},
        LoaderOptions{.reading = Reading::per_rank, .imbalance = Imbalance::stop_early}}) {
    Loader loader(dataset, {.batch = 64, .micro_batch = 8, .loader = way}, group);
    for (int epoch = 0; epoch < 2; ++epoch) {
      Numbers ids;
      std::int64_t left = 0;
      for (auto& step : loader) {
        for (auto& batch : step) {
          const auto seen = batch.at("id").cpu();
          ids.insert(ids.end(), seen.data_ptr<std::int64_t>(), seen.data_ptr<std::int64_t>() + seen.numel());
        }
        left = step.left_unused();
      }
      group.barrier();
      epochs.push_back({{"ids", ids},
                        {"steps", loader.state().progress.steps},
                        {"left", left},
                        {"stops_early", way.imbalance == Imbalance::stop_early}});
    }
  }
  return epochs;
});

TEST_CASE("uneven HDF5 files give all ranks the same steps, and each row once or reported", "[data][extra]") {
  const Files files;
  for (const int ranks : {1, 2, 3, 4, 5, 6}) {
    const auto results = read_shards.run(ranks, {{"folder", (files / "uneven").string()}});
    for (std::size_t epoch = 0; epoch < results[0].size(); ++epoch) {
      CAPTURE(ranks, epoch);
      const auto& first = results[0][epoch];
      std::multiset<std::int64_t> seen;
      for (const auto& rank : results) {
        CHECK(rank[epoch]["steps"] == first["steps"]);
        for (const auto& id : rank[epoch]["ids"]) seen.insert(id.get<std::int64_t>());
      }
      CHECK(std::ranges::adjacent_find(seen) == seen.end());
      CHECK(std::ssize(seen) + first["left"].get<std::int64_t>() == 1484);
      CHECK((first["left"] > 0) == (first["stops_early"] == true && ranks > 1));
    }
  }
}

TEST_CASE("files that HighFive wrote under the shared lock are read", "[data]") {
  const support::TempDir temporary;
  const auto& folder = temporary.path();
  {
    const std::lock_guard lock(lockstep::hdf5_mutex());
    HighFive::File file((folder / "0.h5").string(), HighFive::File::Create);
    for (const auto* name : {"input_ids", "input_mask"}) file.createDataSet(name, std::vector{1, 2, 3});
  }

  const lockstep::Hdf5Shards rows(folder, {.arrays = {"input_ids", "input_mask"}});
  const lockstep::Hdf5Shards::Batch batch = rows.get_batch(std::vector<std::int64_t>{2});
  CHECK(batch.at("input_ids").item<int>() == 3);
  const lockstep::Hdf5ShardsOptions options{.extensions = {".h5"}, .shuffle = {.block_size = 2}};
  CHECK(lockstep::Hdf5Shards(folder, options).shards().total() == rows.size());
}

}  // namespace hdf5_shards_test

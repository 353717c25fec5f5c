#include <lockstep/data/hdf5_shards.hpp>

#include "support/files.hpp"

namespace hdf5_api {

TEST_CASE("api: HDF5 shards", "[api][data]") {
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

}  // namespace hdf5_api

// Opt-in: a program that includes this header links HighFive.
#pragma once

#include <lockstep/core/detail/file.hpp>
#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/data/detail/block_cache.hpp>
#include <lockstep/data/detail/data_digest.hpp>
#include <lockstep/data/detail/file_selection.hpp>
#include <lockstep/data/detail/hdf5.hpp>
#include <lockstep/data/paths.hpp>
#include <lockstep/plan/shards.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/ScalarType.h>
#include <fmt/format.h>
#include <fmt/ranges.h>
#include <highfive/highfive.hpp>

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace lockstep {

struct Hdf5ShardsOptions {
  /// Names, or paths in the file. None: all at the top of the first file.
  std::vector<std::string> arrays{};
  std::vector<std::string> extensions{".h5", ".hdf5", ".hdf"};  ///< The files to take from a directory.
  BlockShuffle shuffle{};
  /// For all readers of the process together; the largest that is asked for counts. Rows too large for it are
  /// read one at a time.
  std::int64_t cache_bytes = detail::default_cache_bytes;
};

/// The rows of named arrays in HDF5 files. A sample is one row of each array. A file is open only while a
/// block is read from it, and only the blocks being mixed are in memory. Copies share them.
class Hdf5Shards {
 public:
  using Batch = std::map<std::string, at::Tensor>;

  explicit Hdf5Shards(const Paths& paths, const Hdf5ShardsOptions& options = {}) : names_(options.arrays) {
    const detail::FileSelection selection(paths, options.extensions);
    files_ = selection.taken();
    std::vector<std::int64_t> sizes;
    sizes.reserve(files_.size());
    for (const auto& name : files_) {
      const auto survey_file = [&](const HighFive::File& file) { return survey(file); };
      sizes.push_back(detail::File(name).size() == 0 ? 0 : detail::with_hdf5_file(name, survey_file));
    }
    shards_ = Shards(sizes, options.shuffle);
    detail::require<FileError>(size() > 0, "Hdf5Shards: no file in {} has any rows", selection.places());
    shards_ = Shards(sizes, options.shuffle, {sample_files(), selection.summary()});

    std::int64_t row_bytes = 0;
    for (const auto& [name, row] : allocate(1)) row_bytes += static_cast<std::int64_t>(row.nbytes());
    const auto& shuffle = shards_.shuffle();
    const auto block_bytes = row_bytes * std::min(shuffle.block_size, std::ranges::max(sizes));
    if (block_bytes <= options.cache_bytes / 2 / shuffle.blocks)
      cache_ = std::make_shared<detail::BlockCache<Batch>>(block_bytes, options.cache_bytes);
  }

  std::int64_t size() const { return shards_.total(); }
  const Shards& shards() const { return shards_; }

  /// Each array by name: [indices, the rest of its shape].
  Batch get_batch(std::span<const std::int64_t> indices) const {
    if (!cache_) return read_directly(indices);
    auto batch = allocate(std::ssize(indices));
    std::int64_t filled = 0;
    for (const auto index : indices) {
      const auto [block, row] = cache_->find(shards_, index, [&](std::int64_t shard, detail::Range rows) {
        auto read = allocate(rows.size());
        with_shard(shard, [&](const HighFive::File& file) { read_into(read, 0, file, rows); });
        return read;
      });
      for (const auto& [name, out] : batch) copy_row(block->at(name), row, out, filled);
      ++filled;
    }
    return batch;
  }

 private:
  struct Array {
    std::vector<std::int64_t> row_shape;
    at::ScalarType type = at::kFloat;
    std::string first_file;
    std::map<std::string, std::uint64_t> labels;
  };

  /// The rows of a file, whose arrays must fit those of the files before it.
  std::int64_t survey(const HighFive::File& file) {
    const auto objects = file.listObjectNames();
    if (objects.empty()) return 0;
    if (names_.empty()) {
      for (const auto& name : objects) {
        if (file.getObjectType(name) == HighFive::ObjectType::Dataset) names_.push_back(name);
      }
      detail::require<FileError>(!names_.empty(),
                                 "there are only groups at the top ({}); give paths in `arrays`",
                                 fmt::format("{}", fmt::join(objects, ", ")));
    }

    std::int64_t rows = -1;
    for (const auto& name : names_) {
      if (!file.exist(name) || file.getObjectType(name) != HighFive::ObjectType::Dataset) {
        detail::fail<FileError>("there is no array '{}'; the file has {}", name,
                                fmt::format("{}", fmt::join(objects, ", ")));
      }
      const auto array = file.getDataSet(name);
      const auto dimensions = array.getDimensions();
      const std::vector<std::int64_t> shape(dimensions.begin(), dimensions.end());
      detail::require<FileError>(!shape.empty(), "array '{}' has no rows; leave it out of `arrays`", name);
      detail::require<FileError>(
          rows < 0 || rows == shape[0],
          "array '{}' has {} rows, but '{}' has {}; name only arrays with a row for each "
          "sample in `arrays`",
          name, shape[0], names_.front(), rows);
      rows = shape[0];
      // An empty array often has a default type and shape.
      if (rows == 0) continue;
      detail::require_filters(array);
      detail::require_stored(array);
      merge(name, {{shape.begin() + 1, shape.end()},
                   detail::tensor_type(array),
                   file.getName(),
                   detail::enum_labels(array)});
    }
    return rows;
  }

  void merge(const std::string& name, const Array& found) {
    auto& known = arrays_.try_emplace(name, found).first->second;
    if (found.row_shape != known.row_shape) {
      detail::fail<FileError>("array '{}' has rows of shape {}, but {} in {}; give files of one shape", name,
                              c10::str(at::IntArrayRef(found.row_shape)),
                              c10::str(at::IntArrayRef(known.row_shape)), known.first_file);
    }
    for (const auto& [label, value] : found.labels) {
      detail::require<FileError>(
          known.labels.try_emplace(label, value).first->second == value,
          "in array '{}' the label '{}' is {}, but {} in an earlier file; number the labels alike", name,
          label, value, known.labels[label]);
    }
    known.type = c10::promoteTypes(known.type, found.type);
  }

  Batch allocate(std::int64_t rows) const {
    Batch batch;
    for (const auto& [name, array] : arrays_) {
      auto shape = array.row_shape;
      shape.insert(shape.begin(), rows);
      batch[name] = at::empty(shape, array.type);
    }
    return batch;
  }

  template <std::invocable<const HighFive::File&> Use>
  void with_shard(std::int64_t shard, const Use& use) const {
    detail::with_hdf5_file(files_[static_cast<std::size_t>(shard)], use);
  }

  /// An error names the whole block that the rows are in.
  void read_into(const Batch& batch, std::int64_t first, const HighFive::File& file,
                 detail::Range rows) const {
    for (const auto& [name, out] : batch) {
      try {
        detail::read_rows(file.getDataSet(name), rows.begin, out.narrow(0, first, rows.size()));
      } catch (const HighFive::Exception& error) {
        const auto block_size = shards_.shuffle().block_size;
        const auto block = rows.begin - rows.begin % block_size;
        detail::fail<FileError>("rows {} to {} of array '{}' are damaged or have gone: {}", block,
                                block + block_size - 1, name, std::string(error.what()));
      }
    }
  }

  Batch read_directly(std::span<const std::int64_t> indices) const {
    auto batch = allocate(std::ssize(indices));
    std::map<std::int64_t, std::vector<std::pair<std::int64_t, std::int64_t>>> by_shard;
    for (std::int64_t slot = 0; const auto index : indices) {
      const auto [shard, row] = shards_.locate(index);
      by_shard[shard].emplace_back(slot++, row);
    }
    for (const auto& wanted : by_shard) {
      with_shard(wanted.first, [&](const HighFive::File& file) {
        for (const auto& [slot, row] : wanted.second) read_into(batch, slot, file, {row, row + 1});
      });
    }
    return batch;
  }

  /// Returns a digest of each file's first, middle and last row. Checks integers that will be read as
  /// reals.
  std::string sample_files() const {
    detail::DataDigest digest;
    const auto sample = allocate(1);
    for (std::int64_t shard = 0; shard < shards_.count(); ++shard) {
      const auto rows = shards_.size(shard);
      if (rows == 0) continue;
      digest.add(rows);
      with_shard(shard, [&](const HighFive::File& file) {
        for (const auto& [name, array] : arrays_) {
          const auto stored = file.getDataSet(name);
          if (c10::isFloatingType(array.type) && c10::isIntegralType(detail::tensor_type(stored), false))
            detail::require_exact_as(stored, array.type);
        }
        for (const auto row : {std::int64_t{0}, rows / 2, rows - 1}) {
          read_into(sample, 0, file, {row, row + 1});
          for (const auto& [name, values] : sample) digest.add(values.const_data_ptr(), values.nbytes());
        }
      });
    }
    return digest.text();
  }

  static void copy_row(const at::Tensor& from, std::int64_t from_row, const at::Tensor& to,
                       std::int64_t to_row) {
    const auto bytes = from.numel() / from.size(0) * from.element_size();
    if (bytes == 0) return;
    std::memcpy(static_cast<char*>(to.data_ptr()) + to_row * bytes,
                static_cast<const char*>(from.const_data_ptr()) + from_row * bytes,
                static_cast<std::size_t>(bytes));
  }

  std::vector<std::filesystem::path> files_;
  std::vector<std::string> names_;
  std::map<std::string, Array> arrays_;
  Shards shards_;
  std::shared_ptr<detail::BlockCache<Batch>> cache_;  ///< Null if blocks are too large.
};

}  // namespace lockstep

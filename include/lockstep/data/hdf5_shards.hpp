#pragma once

// Opt-in: a program that includes this header links HighFive.

#include <lockstep/core/error.hpp>
#include <lockstep/core/file.hpp>
#include <lockstep/data/block_cache.hpp>
#include <lockstep/data/file_list.hpp>
#include <lockstep/data/shards.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <fmt/ranges.h>
#include <highfive/H5Utility.hpp>
#include <highfive/highfive.hpp>

#include <cstdint>
#include <cstring>
#include <filesystem>
#include <map>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace lockstep {

/// The HDF5 library is one for the process and is not thread-safe, so every call of ours is made under this
/// lock. Hold it for your own calls while loader workers run.
inline std::mutex& hdf5_mutex() {
  static std::mutex mutex;
  return mutex;
}

struct Hdf5ShardsOptions {
  /// Names, or paths in the file. None: all at the top of the first file.
  std::vector<std::string> arrays{};
  std::vector<std::string> extensions{".h5", ".hdf5", ".hdf"};  ///< Of the files to take from a directory.
  BlockShuffle shuffle{};
};

namespace detail {

/// The tensor type that holds an array's values. Unsigned types widen, since LibTorch can do little with
/// them.
inline at::ScalarType tensor_type(const HighFive::DataSet& array) {
  const auto type = array.getDataType();
  const auto bytes = type.getSize();
  const auto kind = type.getClass();
  if (kind == HighFive::DataTypeClass::Float) return bytes <= 4 ? at::kFloat : at::kDouble;
  if (kind == HighFive::DataTypeClass::Enum && type == HighFive::create_datatype<bool>()) return at::kBool;
  require<FileError>(kind == HighFive::DataTypeClass::Integer,
                     "array '{}' holds {}, not numbers of a fixed shape; leave it out of `arrays`",
                     array.getPath().substr(1), type.string());
  const bool is_signed = H5Tget_sign(type.getId()) != H5T_SGN_NONE;
  if (bytes == 1) return is_signed ? at::kChar : at::kByte;
  const auto needed = is_signed ? bytes : 2 * bytes;
  return needed <= 2 ? at::kShort : needed <= 4 ? at::kInt : at::kLong;
}

inline void require_filters(const HighFive::DataSet& array) {
  const auto properties = array.getCreatePropertyList();
  for (int i = 0; i < H5Pget_nfilters(properties.getId()); ++i) {
    char name[64] = {};
    const auto filter = H5Pget_filter2(properties.getId(), static_cast<unsigned>(i), nullptr, nullptr,
                                       nullptr, sizeof name - 1, name, nullptr);
    require<FileError>(
        H5Zfilter_avail(filter) > 0,
        "array '{}' is compressed with '{}', which this HDF5 library lacks; write it with gzip, "
        "or put the filter's plugin on HDF5_PLUGIN_PATH",
        array.getPath().substr(1), std::string(name));
  }
}

/// Reads as many rows as `out` has, converted to its type.
inline void read_rows(const HighFive::DataSet& array, std::int64_t first_row, const at::Tensor& out) {
  if (out.numel() == 0) return;
  const std::vector<std::size_t> count(out.sizes().begin(), out.sizes().end());
  std::vector<std::size_t> offset(count.size());
  offset[0] = static_cast<std::size_t>(first_row);
  const auto read = [&]<class T>(T) { array.select(offset, count).read_raw(out.data_ptr<T>()); };
  switch (out.scalar_type()) {
    case at::kBool:
      return read(bool{});
    case at::kByte:
      return read(std::uint8_t{});
    case at::kChar:
      return read(std::int8_t{});
    case at::kShort:
      return read(std::int16_t{});
    case at::kInt:
      return read(std::int32_t{});
    case at::kLong:
      return read(std::int64_t{});
    case at::kFloat:
      return read(float{});
    default:
      return read(double{});
  }
}

/// Opens the file for one call, under the lock, and puts its name in any error.
template <class Use>
auto with_hdf5_file(const std::filesystem::path& path, const Use& use) {
  const std::lock_guard lock(hdf5_mutex());
  const HighFive::SilenceHDF5 silence;
  try {
    return use(HighFive::File(path.string(), HighFive::File::ReadOnly));
  } catch (const HighFive::Exception& error) {
    fail<FileError>("{}: {}; the file is damaged, is not HDF5, or is still being written", path.string(),
                    std::string(error.what()));
  } catch (const FileError& error) {
    fail<FileError>("{}: {}", path.string(), std::string(error.what()));
  }
}

}  // namespace detail

/// The rows of named arrays in HDF5 files. A sample is one row of each array. A file is open only while a
/// block is read from it, and only the blocks being mixed are in memory. Copies share them.
class Hdf5Shards {
 public:
  using Batch = std::map<std::string, at::Tensor>;

  /// A file, or a directory of them.
  explicit Hdf5Shards(const std::filesystem::path& path, const Hdf5ShardsOptions& options = {})
      : files_(list_files(path, options.extensions)), names_(options.arrays) {
    std::vector<std::int64_t> sizes;
    sizes.reserve(files_.size());
    for (const auto& name : files_) {
      const auto survey_file = [&](const HighFive::File& file) { return survey(file); };
      sizes.push_back(detail::File(name).size() == 0 ? 0 : detail::with_hdf5_file(name, survey_file));
    }
    shards_ = Shards(sizes, options.shuffle);
    detail::require<FileError>(size() > 0, "Hdf5Shards: no file in {} has any rows", path.string());
  }

  std::int64_t size() const { return shards_.total(); }
  const Shards& shards() const { return shards_; }

  /// Each array by name: [indices, the rest of its shape].
  Batch get_batch(std::span<const std::int64_t> indices) const {
    auto batch = allocate(std::ssize(indices));
    std::int64_t filled = 0;
    for (const auto index : indices) {
      const auto [block, row] = cache_->find(shards_, index, [&](std::int64_t shard, detail::Range rows) {
        return read_block(files_[static_cast<std::size_t>(shard)], rows);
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
      merge(name, {{shape.begin() + 1, shape.end()}, detail::tensor_type(array), file.getName()});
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

  Batch read_block(const std::filesystem::path& path, detail::Range rows) const {
    auto block = allocate(rows.size());
    detail::with_hdf5_file(path, [&](const HighFive::File& file) {
      for (const auto& entry : block) {
        try {
          detail::read_rows(file.getDataSet(entry.first), rows.begin, entry.second);
        } catch (const HighFive::Exception& error) {
          detail::fail<FileError>("rows {} to {} of array '{}' are damaged or have gone: {}", rows.begin,
                                  rows.end - 1, entry.first, std::string(error.what()));
        }
      }
    });
    return block;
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
  std::shared_ptr<detail::BlockCache<Batch>> cache_ = std::make_shared<detail::BlockCache<Batch>>();
};

}  // namespace lockstep

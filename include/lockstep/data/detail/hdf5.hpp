#pragma once

#include <lockstep/core/detail/file.hpp>
#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/ScalarType.h>
#include <highfive/H5Utility.hpp>
#include <highfive/highfive.hpp>

#include <sys/file.h>

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <map>
#include <mutex>
#include <optional>
#include <sstream>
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

namespace detail {

/// The tensor type that holds an array's values. Unsigned types widen, since LibTorch can do little with
/// them.
inline at::ScalarType tensor_type(const HighFive::DataSet& array) {
  const auto type = array.getDataType();
  const auto bytes = type.getSize();
  const auto kind = type.getClass();
  if (kind == HighFive::DataTypeClass::Float) return bytes <= 4 ? at::kFloat : at::kDouble;
  if (kind == HighFive::DataTypeClass::Enum && type == HighFive::create_datatype<bool>()) return at::kBool;
  require<FileError>(kind == HighFive::DataTypeClass::Integer || kind == HighFive::DataTypeClass::Enum,
                     "array '{}' holds {}, not numbers of a fixed shape; leave it out of `arrays`",
                     array.getPath().substr(1), type.string());
  const bool is_signed = H5Tget_sign(type.getId()) != H5T_SGN_NONE;
  if (bytes == 1) return is_signed ? at::kChar : at::kByte;
  const auto needed = is_signed ? bytes : 2 * bytes;
  return needed <= 2 ? at::kShort : needed <= 4 ? at::kInt : at::kLong;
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
      read(std::int64_t{});
      // HDF5 clips what does not fit.
      return require<FileError>(
          H5Tget_sign(array.getDataType().getId()) != H5T_SGN_NONE ||
              out.max().item<std::int64_t>() < max_count,
          "array '{}' holds a uint64 of 2^63 - 1 or more, which no tensor can; store it as int64",
          array.getPath().substr(1));
    case at::kFloat:
      return read(float{});
    default:
      return read(double{});
  }
}

/// HDF5 takes a file that it cannot lock for a bad one, and some file systems have no locks.
inline HighFive::File open_hdf5(const std::filesystem::path& path) {
  try {
    return HighFive::File(path.string(), HighFive::File::ReadOnly);
  } catch (const HighFive::Exception&) {
    const File file(path);
    if (::flock(file.descriptor(), LOCK_SH | LOCK_NB) == 0 || errno == EWOULDBLOCK) throw;
    if (static bool warned = false; !std::exchange(warned, true))
      warn(
          "the file system of {} has no locks (error {}), so an HDF5 file that is still being written would "
          "go unnoticed",
          path.string(), int{errno});
  }
  struct NoLocks {
    static void apply(hid_t list) { H5Pset_file_locking(list, false, true); }
  };
  HighFive::FileAccessProps access;
  access.add(NoLocks());
  return HighFive::File(path.string(), HighFive::File::ReadOnly, access);
}

/// Opens the file for one call, under the lock, and puts its name in any error.
template <class Use>
auto with_hdf5_file(const std::filesystem::path& path, const Use& use) {
  const std::lock_guard lock(hdf5_mutex());
  const HighFive::SilenceHDF5 silence;
  try {
    return use(open_hdf5(path));
  } catch (const HighFive::Exception& error) {
    fail<FileError>("{}: {}; the file is damaged, is not HDF5, or is still being written", path.string(),
                    std::string(error.what()));
  } catch (const FileError& error) {
    fail<FileError>("{}: {}", path.string(), std::string(error.what()));
  }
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

/// Where HDF5 looks for a source of a virtual array in `file`, in its order.
inline std::vector<std::filesystem::path> source_candidates(const std::filesystem::path& file,
                                                            std::filesystem::path source) {
  if (source == ".") return {file};
  std::vector<std::filesystem::path> candidates;
  if (source.is_absolute()) candidates.push_back(std::exchange(source, source.filename()));
  const char* variable = std::getenv("HDF5_VDS_PREFIX");
  std::istringstream prefixes(variable != nullptr ? variable : "");
  for (std::string prefix; std::getline(prefixes, prefix, ':');) {
    if (prefix.starts_with("${ORIGIN}")) prefix.replace(0, 9, std::filesystem::absolute(file).parent_path());
    candidates.push_back(prefix / source);
  }
  candidates.insert(candidates.end(), {file.parent_path() / source, source,
                                       std::filesystem::canonical(file).parent_path() / source});
  return candidates;
}

/// HDF5 gives the fill value, and no error, for an array that was never written or whose source is gone.
inline void require_stored(const HighFive::DataSet& array, int depth = 0) {
  constexpr int deepest = 8;
  const auto properties = array.getCreatePropertyList();
  const auto list = properties.getId();
  const auto name = array.getPath().substr(1);
  const auto file = array.getFile().getName();
  if (H5Pget_layout(list) != H5D_VIRTUAL) {
    require<FileError>(array.getStorageSize() > 0 || array.getElementCount() == 0,
                       "array '{}' of {} was never written, and holds only its fill value; write it, or "
                       "leave it out of `arrays`",
                       name, file);
    return;
  }
  require<FileError>(depth < deepest, "array '{}' is virtual, and is its own source; write it again", name);
  std::size_t count = 0;
  H5Pget_virtual_count(list, &count);
  for (std::size_t i = 0; i < count; ++i) {
    const auto text_from = [&](auto get) {
      std::string text(static_cast<std::size_t>(std::max<ssize_t>(get(list, i, nullptr, 0), 0)), '\0');
      get(list, i, text.data(), text.size() + 1);
      return text;
    };
    const auto source_file = text_from(H5Pget_virtual_filename);
    const auto source_array = text_from(H5Pget_virtual_dsetname);
    // With a pattern, the array ends where its sources do.
    if ((source_file + source_array).find('%') != std::string::npos) continue;
    const auto candidates = source_candidates(file, source_file);
    const auto found =
        std::ranges::find_if(candidates, [](const auto& path) { return std::filesystem::exists(path); });
    const auto source = found != candidates.end() ? std::optional(open_hdf5(*found)) : std::nullopt;
    require<FileError>(source && source->exist(source_array),
                       "array '{}' is virtual, and its source '{}' in {} is gone; put that file back, or its "
                       "folder on HDF5_VDS_PREFIX",
                       name, source_array, source_file);
    require_stored(source->getDataSet(source_array), depth + 1);
  }
}

/// The values of an enum by their names, as bytes that are widened with zeros. Empty for any other type.
inline std::map<std::string, std::uint64_t> enum_labels(const HighFive::DataSet& array) {
  const auto type = array.getDataType();
  std::map<std::string, std::uint64_t> labels;
  if (type.getClass() != HighFive::DataTypeClass::Enum || type.getSize() > sizeof(std::uint64_t))
    return labels;
  for (int i = 0; i < H5Tget_nmembers(type.getId()); ++i) {
    char* name = H5Tget_member_name(type.getId(), static_cast<unsigned>(i));
    H5Tget_member_value(type.getId(), static_cast<unsigned>(i), &labels[name]);
    H5free_memory(name);
  }
  return labels;
}

/// Reads a whole array of integers, to see that the floating-point `type` holds each exactly.
inline void require_exact_as(const HighFive::DataSet& array, at::ScalarType type) {
  const auto dimensions = array.getDimensions();
  std::vector<std::int64_t> shape(dimensions.begin(), dimensions.end());
  const auto rows = shape[0];
  const auto at_a_time = std::max<std::int64_t>(
      (rows << 20) / std::max<std::int64_t>(static_cast<std::int64_t>(array.getElementCount()), 1), 1);
  for (std::int64_t first = 0; first < rows; first += at_a_time) {
    shape[0] = std::min(at_a_time, rows - first);
    const auto values = at::empty(shape, at::kLong);
    read_rows(array, first, values);
    const auto rounded = values.masked_select(values.to(type).to(at::kLong).ne(values));
    if (rounded.numel() == 0) continue;
    fail<FileError>(
        "array '{}' holds the integer {}, which would be rounded, since other files hold it as {}; store it "
        "in one type in all files",
        array.getPath().substr(1), rounded[0].item<std::int64_t>(),
        type == at::kFloat ? "float32" : "float64");
  }
}

}  // namespace detail
}  // namespace lockstep

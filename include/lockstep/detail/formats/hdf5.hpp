#pragma once

#include <lockstep/core/error.hpp>
#include <lockstep/data/hdf5_mutex.hpp>
#include <lockstep/detail/base/counts.hpp>
#include <lockstep/detail/base/file.hpp>
#include <lockstep/detail/base/require.hpp>

#include <ATen/core/Tensor.h>
#include <c10/core/ScalarType.h>
#include <sys/file.h>
#include <highfive/H5Utility.hpp>
#include <highfive/highfive.hpp>

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

namespace lockstep::detail {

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

}  // namespace lockstep::detail

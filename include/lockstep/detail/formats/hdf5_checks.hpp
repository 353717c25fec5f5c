#pragma once

#include <lockstep/core/error.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/formats/hdf5.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <highfive/highfive.hpp>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <filesystem>
#include <map>
#include <optional>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

namespace lockstep::detail {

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
    if (array.getStorageSize() == 0 && array.getElementCount() > 0)
      warn("{}: array '{}' was never written, so it holds only its fill value", file, name);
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

}  // namespace lockstep::detail

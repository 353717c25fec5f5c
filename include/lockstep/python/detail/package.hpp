#pragma once

#include <lockstep/core/detail/crc32c.hpp>
#include <lockstep/core/detail/file.hpp>
#include <lockstep/core/detail/json.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/text.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/model/detail/device.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/ScalarType.h>
#include <c10/util/FunctionRef.h>
#include <fmt/format.h>
#include <torch/version.h>

#include <caffe2/serialize/inline_container.h>
#include <sys/utsname.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep::detail {

inline at::ScalarType dtype_named(const std::string& name) { return c10::getStringToDtypeMap().at(name); }
inline std::string name_of(at::ScalarType type) { return std::string(c10::getDtypeNames(type).first); }

/// A file that lockstep_export wrote. Once it is constructed, its code is undamaged and can run on the
/// device.
class Package {
 public:
  Package(const std::filesystem::path& path, c10::Device device) : path_(path.string()), device_(device) {
    const auto bytes = File(path).size();
    try {
      archive_.emplace(path_);
    } catch (const c10::Error&) {
      fail<FileError>(
          "CompiledModel: {} ({} bytes) is cut short, or is no .pt2 archive; write it with "
          "lockstep_export.export",
          path_, bytes);
    }
    require<FileError>(
        archive_->hasRecord(checksums_record),
        "CompiledModel: {} was not written by lockstep_export.export; export the model with that, "
        "or load a TorchScript file with ScriptModel",
        path_);
    require_modest_size(bytes);
    checksums_ = parse_json_object(read(checksums_record), path_);
    description_ = parse_json_object(read_checked("extra/lockstep.json"), path_);
    require<FileError>(
        description_["format"] == 1,
        "CompiledModel: {} has format {}, and this release reads 1; use the exporter of this release", path_,
        json_excerpt(description_["format"]));
    require_runs_on(device);
    for (const auto& name : archive_->getAllRecords()) {
      if (name.starts_with("data/")) read_checked(name);
    }
  }

  const std::string& path() const { return path_; }
  c10::Device device() const { return device_; }
  const Json& description() const { return description_; }

  /// A stored weight, on the CPU.
  at::Tensor weight(std::size_t index) {
    const auto& form = description_["weights"][index];
    auto tensor = at::empty(form["shape"].get<std::vector<std::int64_t>>(), dtype_named(form["dtype"]));
    const auto name = fmt::format("extra/weights/{}", index);
    reading(name, [&] { archive_->getRecord(name, tensor.mutable_data_ptr(), tensor.nbytes()); });
    require_checksum(name, tensor.const_data_ptr(), tensor.nbytes());
    return tensor;
  }

 private:
  static constexpr const char* checksums_record = "extra/checksums.json";

  [[noreturn]] void fail_as_damaged(std::string_view record) const {
    fail<FileError>("CompiledModel: {} is damaged in {}; copy or export it again", path_, record);
  }

  /// The exporter compresses nothing.
  void require_modest_size(std::int64_t file_bytes) {
    const auto limit = 16 * static_cast<std::size_t>(file_bytes) + (std::size_t{64} << 20);
    std::size_t total = 0;
    for (const auto& name : archive_->getAllRecords()) {
      reading(name, [&] { total += std::min(archive_->getRecordSize(name), limit + 1); });
      require<FileError>(total <= limit,
                         "CompiledModel: {} unpacks to more than its limit of {} bytes, 16 times its size "
                         "and 64 MiB; export it again",
                         path_, limit);
    }
  }

  void reading(const std::string& name, c10::function_ref<void()> read) const {
    try {
      read();
    } catch (const c10::Error&) {
      fail_as_damaged(name);
    }
  }

  std::string read(const std::string& name) {
    std::string bytes;
    reading(name, [&] {
      const auto [data, size] = archive_->getRecord(name);
      bytes.assign(static_cast<const char*>(data.get()), size);
    });
    return bytes;
  }

  std::string read_checked(const std::string& name) {
    auto bytes = read(name);
    require_checksum(name, bytes.data(), bytes.size());
    return bytes;
  }

  void require_checksum(const std::string& name, const void* data, std::size_t size) const {
    if (json_member(checksums_, name) != zip_crc32(data, size)) fail_as_damaged(name);
  }

  void require_runs_on(c10::Device device) const {
    const auto require_same = [&](const char* key, const char* what, const std::string& here,
                                  const char* fix) {
      require(description_[key] == here,
              "CompiledModel: {} was compiled for {} {}, and this is {}; export it {}", path_, what,
              description_[key].get<std::string>(), here, fix);
    };
    constexpr const char* elsewhere = "on a machine like this one";
    utsname system{};
    ::uname(&system);
    require_same("torch", "PyTorch", fmt::format("{}.{}", TORCH_VERSION_MAJOR, TORCH_VERSION_MINOR),
                 "with LibTorch's version");
    require_same("device", "the device", device_kind(device), "with the model on that device");
    require_same("machine", "the processor", system.machine, elsewhere);
    require_same("capability", "compute capability", compute_capability(device), elsewhere);

    std::ifstream processors("/proc/cpuinfo");
    const std::set<std::string> words(std::istream_iterator<std::string>(processors), {});
    auto lacking = description_["instructions"].get<std::vector<std::string>>();
    std::erase_if(lacking, [&](const std::string& name) { return words.contains(name); });
    require(lacking.empty(),
            "CompiledModel: {} was compiled for a CPU with {}, which this one lacks; export it {}", path_,
            first_few(lacking), elsewhere);
  }

  std::string path_;
  c10::Device device_;
  std::optional<caffe2::serialize::PyTorchStreamReader> archive_;
  Json checksums_;
  Json description_;
};

}  // namespace lockstep::detail

#pragma once

#include <lockstep/checkpoint/detail/manifest.hpp>
#include <lockstep/checkpoint/options.hpp>
#include <lockstep/core/better.hpp>
#include <lockstep/core/detail/file.hpp>
#include <lockstep/core/detail/json.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/text.hpp>
#include <lockstep/core/error.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <cerrno>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <system_error>
#include <tuple>
#include <utility>
#include <vector>

namespace lockstep::detail {

inline constexpr const char* manifest_file_name = "manifest.json";
inline constexpr const char* tensors_file_name = "tensors.safetensors";

/// True if `folder` is a checkpoint, and not a directory of checkpoints.
inline bool has_manifest(const std::filesystem::path& folder) {
  std::error_code absent;
  return std::filesystem::exists(folder / manifest_file_name, absent);
}

/// A folder that is named like a checkpoint. A step that is saved again gets a higher revision.
struct CheckpointFolder {
  std::filesystem::path path{};
  std::int64_t step = 0;
  std::int64_t revision = 0;
};

inline std::string checkpoint_name(std::int64_t step, std::int64_t revision = 0) {
  return fmt::format("step-{:010}", step) + (revision > 0 ? fmt::format(".{}", revision) : "");
}

inline std::optional<CheckpointFolder> as_checkpoint_folder(const std::filesystem::path& path) {
  const auto name = path.filename().string();
  if (!name.starts_with("step-")) return std::nullopt;
  const auto dot = name.find('.');
  const auto step = parse_integer<std::int64_t>(name.substr(5, dot - 5)).value_or(-1);
  const int revision = dot == std::string::npos ? 0 : parse_integer<int>(name.substr(dot + 1)).value_or(0);
  if (step < 0 || name != checkpoint_name(step, revision)) return std::nullopt;
  return CheckpointFolder{path, step, revision};
}

/// Nothing if the directory does not exist.
inline std::vector<std::filesystem::path> directory_entries(const std::filesystem::path& directory) {
  std::vector<std::filesystem::path> entries;
  std::error_code error;
  for (std::filesystem::directory_iterator next(directory, error), end; !error && next != end;
       next.increment(error)) {
    entries.push_back(next->path());
  }
  if (error && error != std::errc::no_such_file_or_directory) fail_on_file("list", directory, error.value());
  return entries;
}

/// The checkpoints' folders, newest first.
inline std::vector<CheckpointFolder> checkpoint_folders(const std::filesystem::path& directory) {
  std::vector<CheckpointFolder> folders;
  for (const auto& path : directory_entries(directory)) {
    if (auto folder = as_checkpoint_folder(path)) folders.push_back(std::move(*folder));
  }
  std::sort(folders.begin(), folders.end(), [](const CheckpointFolder& a, const CheckpointFolder& b) {
    return std::tie(a.step, a.revision) > std::tie(b.step, b.revision);
  });
  return folders;
}

inline Manifest read_manifest(const std::filesystem::path& checkpoint) {
  const File file(checkpoint / manifest_file_name);
  const auto size = static_cast<std::size_t>(file.size());
  require_json_size(size, file.path().string());
  return parse_manifest(file.read_at(0, size), file.path().string());
}

inline Manifest read_manifest(const CheckpointFolder& folder) {
  auto manifest = read_manifest(folder.path);
  require<FileError>(manifest.step == folder.step, "{}: its manifest is that of step {}",
                     folder.path.string(), manifest.step);
  return manifest;
}

/// Only wrong contents or a missing file are damage. After any other failure the checkpoint may be valid.
inline bool is_damage(const FileError& error) {
  const auto* system = dynamic_cast<const SystemError*>(&error);
  return system == nullptr || system->code() == ENOENT || system->code() == ENOTDIR;
}

struct KnownCheckpoint : CheckpointInfo {
  bool diverged = false;
};

/// Nothing if the manifest is damaged, or not one that this release reads.
inline std::optional<KnownCheckpoint> describe_checkpoint(const CheckpointFolder& folder) {
  try {
    const auto manifest = read_manifest(folder);
    return KnownCheckpoint{{folder.path, folder.step, manifest.score}, manifest.diverged};
  } catch (const FileError& error) {
    if (!is_damage(error)) throw;
    return std::nullopt;
  }
}

inline void require_checksum(const File& file, const FileChecksum& found, const FileChecksum& expected) {
  require<FileError>(found == expected,
                     "{}: it has {} bytes with checksum {:08x}, but {} with {:08x} were saved",
                     file.path().string(), found.bytes, found.crc, expected.bytes, expected.crc);
}

inline void verify_file(const File& file, const FileChecksum& expected) {
  constexpr std::int64_t chunk_bytes = 1 << 20;
  FileChecksum found;
  for (const auto size = file.size(); found.bytes < size;) {
    const auto chunk =
        file.read_at(found.bytes, static_cast<std::size_t>(std::min(chunk_bytes, size - found.bytes)));
    found.add(chunk.data(), chunk.size());
  }
  require_checksum(file, found, expected);
}

/// Opens a checkpoint's tensors, and throws a FileError if they are damaged.
using CheckpointOpener = std::function<void(const std::filesystem::path& checkpoint, const Manifest&)>;

inline void verify_checkpoint(const std::filesystem::path& checkpoint, const Manifest& manifest) {
  verify_file(File(checkpoint / tensors_file_name), manifest.tensors);
}

/// The first of the candidates that is valid. Warns of those before it, and throws if all are damaged.
inline std::optional<CheckpointInfo> first_valid_checkpoint(const std::vector<CheckpointFolder>& candidates,
                                                            const CheckpointOpener& open) {
  std::vector<std::string> damage;
  for (const auto& folder : candidates) {
    try {
      const auto manifest = read_manifest(folder);
      open(folder.path, manifest);
      for (const auto& reason : damage) warn("passing over a damaged checkpoint: {}", reason);
      return CheckpointInfo{folder.path, folder.step, manifest.score};
    } catch (const NewerFormatError&) {
      throw;
    } catch (const FileError& error) {
      require<FileError>(is_damage(error),
                         "{}; the checkpoint may be whole, so it is not passed over. Fix the cause and "
                         "start again, or move it away",
                         error.what());
      damage.emplace_back(error.what());
    }
  }
  if (candidates.empty()) return std::nullopt;
  std::string reasons;
  for (const auto& reason : damage) reasons += "\n  " + reason;
  fail<FileError>("{} has checkpoints, but none is whole; repair one, or move them away to start afresh:{}",
                  candidates.front().path.parent_path().string(), reasons);
}

/// The checkpoints that have a score, best first. Among equal scores the earlier step wins.
inline std::vector<CheckpointInfo> ranked_by_score(std::vector<CheckpointInfo> checkpoints, Better better) {
  std::erase_if(checkpoints, [&](const CheckpointInfo& checkpoint) {
    return !checkpoint.score || std::isnan(*checkpoint.score);
  });
  const double sign = better == Better::lower ? 1 : -1;
  std::sort(checkpoints.begin(), checkpoints.end(), [&](const CheckpointInfo& a, const CheckpointInfo& b) {
    return std::pair(sign * *a.score, a.step) < std::pair(sign * *b.score, b.step);
  });
  return checkpoints;
}

/// The steps that rotation spares among `checkpoints`, which are newest first: the `keep` newest, as many of
/// those that have not diverged, and the best.
inline std::set<std::int64_t> steps_to_keep(const std::vector<KnownCheckpoint>& checkpoints, int keep,
                                            std::optional<Better> keep_best) {
  std::set<std::int64_t> kept;
  int seen = 0, sound = 0;
  for (const auto& checkpoint : checkpoints) {
    if (seen++ < keep) kept.insert(checkpoint.step);
    if (!checkpoint.diverged && sound++ < keep) kept.insert(checkpoint.step);
  }
  for (const auto better : {Better::lower, Better::higher}) {
    const auto ranked = ranked_by_score({checkpoints.begin(), checkpoints.end()}, better);
    if (!ranked.empty() && keep_best.value_or(better) == better) kept.insert(ranked.front().step);
  }
  return kept;
}

}  // namespace lockstep::detail

#pragma once

#include <lockstep/checkpoint/options.hpp>
#include <lockstep/core/detail/crc32c.hpp>
#include <lockstep/core/detail/json.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/resume_changes.hpp>
#include <lockstep/core/detail/text.hpp>
#include <lockstep/core/error.hpp>

#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// A list of `RunSettings`, with its name in a manifest.
struct SettingList {
  const char* name;
  NamedTexts RunSettings::* member;
};

inline constexpr std::array<SettingList, 4> setting_lists{{{"must_match", &RunSettings::must_match},
                                                           {"affect_bits", &RunSettings::affect_bits},
                                                           {"match_if_saved", &RunSettings::match_if_saved},
                                                           {"may_change", &RunSettings::may_change}}};

/// The list that a setting is in now decides what a difference means. The checkpoint may have it in another.
inline void compare_settings(const RunSettings& saved, const RunSettings& current, ResumeChanges& changes) {
  std::map<std::string, std::string> gone(saved.must_match.begin(), saved.must_match.end());
  for (const auto& list : setting_lists) {
    std::map<std::string, std::string> old((saved.*list.member).begin(), (saved.*list.member).end());
    for (const auto& other : setting_lists)
      old.insert((saved.*other.member).begin(), (saved.*other.member).end());
    for (const auto& [name, value] : current.*list.member) {
      gone.erase(name);
      const auto found = old.find(name);
      if (found == old.end()) {
        if (list.member == &RunSettings::must_match) changes.compare(name, "absent", value);
      } else if (list.member == &RunSettings::must_match || list.member == &RunSettings::match_if_saved) {
        changes.compare(name, found->second, value);
      } else if (found->second != value) {
        changes.add_notice(ResumeChanges::describe(name, found->second, value) +
                           (list.member == &RunSettings::affect_bits
                                ? ", so the bits may differ from an unbroken run's"
                                : "; the change takes effect"));
      }
    }
  }
  for (const auto& [name, value] : gone) changes.compare(name, value, "absent");
}

inline constexpr int checkpoint_format = 2;

/// Not damage: passing over such a checkpoint would throw work away.
class NewerFormatError : public FileError {
 public:
  using FileError::FileError;
};

struct FileChecksum {
  std::int64_t bytes = 0;
  std::uint32_t crc = 0;

  void add(const void* data, std::size_t size) {
    bytes += static_cast<std::int64_t>(size);
    crc = crc32c(data, size, crc);
  }
  bool operator==(const FileChecksum&) const = default;
};

struct Manifest {
  std::int64_t step = 0;
  std::optional<double> score{};
  RunSettings settings{};
  FileChecksum tensors{};
  Json objects = Json::object();
  /// True if training may not be able to go on from here, as its numbers were not finite.
  bool diverged = false;
  /// Names in `allow_changes` of what is gone. They stay valid, so that the command can be repeated.
  std::vector<std::string> retired{};
  int format = checkpoint_format;
  Json reports{};  ///< Set by a rank that saves in place of the main one.
};

inline bool is_required(const SettingList& list) {
  return list.member == &RunSettings::must_match || list.member == &RunSettings::affect_bits;
}

inline Json settings_to_json(const NamedTexts& settings) {
  auto json = Json::object();
  for (const auto& [name, value] : settings) json[name] = text_to_json(value);
  return json;
}

inline NamedTexts parse_settings(const Json& json, std::string_view who) {
  require<FileError>(json.is_object(), "{}: its settings are missing", who);
  NamedTexts settings;
  for (const auto& [name, value] : json.get_ref<const Json::object_t&>()) {
    const auto text = json_text(value);
    require<FileError>(text.has_value(), "{}: the setting '{}' is not text", who, name);
    settings.emplace_back(name, *text);
  }
  return settings;
}

/// Opens the JSON object and holds the checksum of all later lines, in this and every later format.
inline std::string manifest_first_line(std::string_view rest) {
  return fmt::format("{{\"crc32c\": \"{:08x}\",\n", crc32c(rest.data(), rest.size()));
}

inline std::string encode_manifest(const Manifest& manifest, std::string_view who) {
  Json json;
  json["format"] = manifest.format;
  json["step"] = manifest.step;
  json["score"] = manifest.score ? number_to_json(*manifest.score) : Json();
  for (const auto& list : setting_lists) {
    const auto& settings = manifest.settings.*list.member;
    if (is_required(list) || !settings.empty()) json[list.name] = settings_to_json(settings);
  }
  json["tensors"]["bytes"] = manifest.tensors.bytes;
  json["tensors"]["crc32c"] = fmt::format("{:08x}", manifest.tensors.crc);
  if (manifest.diverged) json["diverged"] = true;
  for (const auto& name : manifest.retired) json["retired"].push_back(text_to_json(name));
  if (!manifest.reports.is_null()) json["reports"] = manifest.reports;
  json["objects"] = manifest.objects;
  const auto rest = json.dump(1).substr(2) + '\n';
  auto text = manifest_first_line(rest) + rest;
  require_json_limits(text, who);
  return text;
}

inline Manifest parse_manifest(std::string_view text, std::string_view who) {
  auto json = parse_json_object(text, who);
  const auto format = json_count(json["format"], who, "the format");
  const auto versions =
      fmt::format("it has format {}, and this release reads 1 to {}", format, checkpoint_format);
  const bool known = format >= 1 && format <= checkpoint_format;
  const auto rest = text.substr(text.find('\n') + 1);
  require<FileError>(text.starts_with(manifest_first_line(rest)), "{}: its checksum is wrong{}", who,
                     known ? "" : "; " + versions);
  require<NewerFormatError>(known, "{}: {}; use the release that saved it", who, versions);

  Manifest manifest{.step = json_count(json["step"], who, "the step"), .score = json_number(json["score"])};
  require<FileError>(manifest.score || json["score"].is_null(), "{}: the score is not a number", who);
  for (const auto& list : setting_lists) {
    if (is_required(list) || json.contains(list.name))
      manifest.settings.*list.member = parse_settings(json[list.name], who);
  }
  manifest.tensors.bytes = json_count(json_member(json["tensors"], "bytes"), who, "the size of the tensors");
  const auto crc = json_text(json_member(json["tensors"], "crc32c")).value_or("");
  const auto checksum = parse_integer<std::uint32_t>(crc, 16);
  require<FileError>(crc.size() == 8 && checksum,
                     "{}: the checksum of the tensors is not 8 hexadecimal digits", who);
  manifest.tensors.crc = *checksum;
  require<FileError>(json["objects"].is_object(), "{}: its objects are missing", who);
  manifest.objects = std::move(json["objects"]);
  manifest.diverged = json["diverged"] == true;
  for (const auto& name : json["retired"]) manifest.retired.push_back(json_text(name).value_or(""));
  manifest.format = static_cast<int>(format);
  manifest.reports = std::move(json["reports"]);
  return manifest;
}

}  // namespace lockstep::detail

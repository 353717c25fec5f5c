#pragma once

#include <lockstep/detail/base/named_texts.hpp>

#include <fmt/format.h>

#include <optional>
#include <string>
#include <vector>

namespace lockstep::detail {

/// A setting that has another value now, or that only one side has.
struct SettingChange {
  std::string name;
  std::optional<std::string> saved;
  std::optional<std::string> current;

  std::string describe() const {
    return fmt::format("{} is {} in the checkpoint and {} here", name, saved.value_or("absent"),
                       current.value_or("absent"));
  }
};

inline std::vector<SettingChange> changed_settings(const NamedTexts& saved, const NamedTexts& current) {
  const auto find = [](const NamedTexts& settings, const std::string& name) -> std::optional<std::string> {
    for (const auto& setting : settings) {
      if (setting.first == name) return setting.second;
    }
    return std::nullopt;
  };
  std::vector<SettingChange> changes;
  for (const auto& [name, value] : current) {
    if (const auto old = find(saved, name); old != value) changes.push_back({name, old, value});
  }
  for (const auto& [name, value] : saved) {
    if (!find(current, name)) changes.push_back({name, value, std::nullopt});
  }
  return changes;
}

}  // namespace lockstep::detail

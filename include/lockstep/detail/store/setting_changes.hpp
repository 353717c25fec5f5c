#pragma once

#include <lockstep/checkpoint/options.hpp>
#include <lockstep/detail/base/named_texts.hpp>
#include <lockstep/detail/base/resume_changes.hpp>

#include <array>
#include <map>
#include <string>
#include <utility>

namespace lockstep::detail {

/// A list of `RunSettings`, with its name in a manifest.
struct SettingList {
  const char* name;
  NamedTexts RunSettings::* member;
  Otherwise otherwise;
};

inline constexpr std::array<SettingList, 4> setting_lists{
    {{"must_match", &RunSettings::must_match, Otherwise::refuse},
     {"affect_bits", &RunSettings::affect_bits, Otherwise::affect_bits},
     {"match_if_saved", &RunSettings::match_if_saved, Otherwise::refuse},
     {"may_change", &RunSettings::may_change, Otherwise::take_effect}}};

/// In `may_change`, a setting "a/b" also answers to the name "b".
inline void compare_settings(const RunSettings& saved, const RunSettings& current, ResumeChanges& changes) {
  for (const auto& list : setting_lists) {
    const bool strict = list.member == &RunSettings::must_match;
    const auto decide = [&](const std::string& name, const std::string& old, const std::string& now) {
      const auto last_part = list.otherwise == Otherwise::take_effect ? name.rfind('/') + 1 : 0;
      changes.decide({name.substr(last_part), name, old, now, list.otherwise});
    };
    std::map<std::string, std::string> unmatched((saved.*list.member).begin(), (saved.*list.member).end());
    for (const auto& [name, value] : current.*list.member) {
      const auto old = unmatched.extract(name);
      if (old || strict) decide(name, old ? old.mapped() : "absent", value);
    }
    for (const auto& [name, value] : unmatched) {
      if (strict) decide(name, value, "absent");
    }
  }
}

}  // namespace lockstep::detail

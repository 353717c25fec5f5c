#pragma once

#include <lockstep/core/error.hpp>
#include <lockstep/detail/base/counts.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/base/text.hpp>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <CLI/CLI.hpp>

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <functional>
#include <limits>
#include <string>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// Adds a flag whose text goes to `set`, and puts the flag's name and value on the errors of that.
inline CLI::Option* add_flag(CLI::App& app, const std::string& name, const std::string& type,
                             const std::string& help, std::function<void(const std::string&)> set) {
  const auto checked = [name, set = std::move(set)](const std::string& text) {
    try {
      set(text);
    } catch (const Error& error) {
      throw CLI::ValidationError(fmt::format("{} \"{}\"", name, text), error.what());
    }
  };
  return app.add_option_function<std::string>(name, checked, help)->type_name(type);
}

template <std::integral T>
T integer_from(const std::string& text, T least) {
  const auto count = parse_count(text);
  // The largest seeds are beyond any count.
  const auto value = parse_integer<T>(count && count->whole ? std::to_string(count->value) : text);
  require(value && *value >= least, "give a whole number from {} to {}", least,
          std::numeric_limits<T>::max());
  return *value;
}

template <std::integral T, class Target>
CLI::Option* add_integer(CLI::App& app, const std::string& name, const std::string& help, T least,
                         Target& target) {
  return add_flag(app, name, "N", help,
                  [least, &target](const auto& text) { target = integer_from(text, least); });
}

/// `names` are in the order of the enumerators.
template <class Enum>
void add_choice(CLI::App& app, const std::string& name, const std::string& help,
                const std::vector<std::string>& names, Enum& target) {
  add_flag(app, name, fmt::format("{}", fmt::join(names, "|")), help,
           [names, &target](const std::string& text) {
             const auto found = std::ranges::find(names, text);
             require(found != names.end(), "choose from {}", names);
             target = static_cast<Enum>(found - names.begin());
           })
      ->default_str(names[static_cast<std::size_t>(target)]);
}

}  // namespace lockstep::detail

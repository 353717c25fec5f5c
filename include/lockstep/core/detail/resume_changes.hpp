#pragma once

#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/text.hpp>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstddef>
#include <map>
#include <numeric>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// The names that `allow_changes` takes in any program, whatever options and optimizer it has now.
// clang-format off
inline constexpr std::string_view change_names[] = {
    "lr", "schedule", "length", "batch", "micro_batch", "data", "seed", "precision", "full_determinism",
    "epoch_end", "max_steps_per_epoch", "tokens_per_sample", "max_ranks", "pass_over", "sampling", "shuffle",
    "order", "lengths", "ranks", "imbalance", "max_grad_norm", "max_non_finite", "loss_scaler", "master_weights", "module",
    "frozen", "summed", "weight_decay", "momentum", "dampening", "nesterov", "beta1", "beta2", "eps", "amsgrad",
    "alpha", "centered", "lr_decay", "initial_accumulator_value"};
// clang-format on

/// Other data also have another size and other shards, so one name stands for the three.
inline std::string_view canonical_change(std::string_view name) {
  return name == "dataset size" || name == "shards" ? "data" : name;
}

inline std::size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<std::size_t> row(to.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char letter : from) {
    auto diagonal = row[0]++;
    for (std::size_t i = 1; i < row.size(); ++i) {
      const auto best = std::min({row[i] + 1, row[i - 1] + 1, diagonal + (letter != to[i - 1])});
      diagonal = std::exchange(row[i], best);
    }
  }
  return row.back();
}

/// What the user may have meant: the initials of `typed`, as "lr" of "learning_rate"; else a name that it
/// begins with, as "batch" of "batch_size"; else the nearest in spelling.
inline std::string nearest_name(std::string_view typed, const std::set<std::string>& names) {
  std::string initials;
  for (std::size_t i = 0; i < typed.size(); ++i) {
    if (i == 0 || std::string_view("_- ").find(typed[i - 1]) != typed.npos) initials += typed[i];
  }
  if (names.contains(initials)) return initials;
  return *std::ranges::min_element(names, {}, [&](const std::string& name) {
    return std::pair(!typed.starts_with(name), edit_distance(typed, name));
  });
}

/// Collects every difference between a program and the checkpoint that it resumes, and holds the one rule for
/// them: a difference is refused unless `allow_changes` names it, and then it takes effect.
class ResumeChanges {
 public:
  explicit ResumeChanges(std::vector<std::string> allowed = {}) : allowed_(std::move(allowed)) {}

  bool allows(std::string_view name) const {
    return std::ranges::any_of(
        allowed_, [&](const std::string& each) { return canonical_change(each) == canonical_change(name); });
  }

  /// True if the values differ. A setting "a/b" is the b of a, and answers to "b" too. `optimizer` is for
  /// `withdraw`.
  bool compare(const std::string& setting, std::string_view saved, std::string_view current,
               const void* optimizer = nullptr) {
    if (saved == current) return false;
    const auto name = name_of(setting);
    differences_.push_back(
        {name, describe(setting, saved, current), allows(name) || allows(setting), optimizer});
    return true;
  }

  /// A difference that is already in words.
  void add(const std::string& name, std::string text) {
    differences_.push_back({name, std::move(text), allows(name), nullptr});
  }

  /// A difference that cannot take effect, whatever is named. `text` includes the remedy.
  void add_obstacle(std::string text) { obstacles_.push_back(std::move(text)); }

  /// A difference that needs no name.
  void add_notice(std::string text) { notices_.push_back(std::move(text)); }

  /// Forgets a difference in an option that a scheduler sets, and the program does not.
  void withdraw(std::string_view name, const void* optimizer) {
    std::erase_if(differences_,
                  [&](const auto& each) { return each.optimizer == optimizer && each.name == name; });
  }

  /// Makes an obstacle of each allowed name that neither the library, the program nor the checkpoint knows.
  /// Returns those that only the checkpoint does.
  std::vector<std::string> check_names(std::set<std::string> in_program,
                                       const std::set<std::string>& in_checkpoint) {
    for (const auto name : change_names) in_program.emplace(name);
    std::vector<std::string> retired;
    for (const auto& name : allowed_) {
      if (in_program.contains(std::string(canonical_change(name)))) continue;
      if (in_checkpoint.contains(name)) {
        retired.push_back(name);
      } else {
        add_obstacle(fmt::format("allow_changes has '{}', which names nothing; the nearest name is '{}'",
                                 name, nearest_name(name, in_program)));
      }
    }
    return retired;
  }

  /// `opening` begins the message. `has_flag` is false where only code can name a change.
  void throw_if_refused(std::string_view opening, bool has_flag = true) const {
    const auto refused = lines(/*allowed=*/false);
    if (refused.empty() && obstacles_.empty()) return;
    std::string message, flags;
    std::vector<std::string_view> names;
    for (const auto& text : obstacles_) message += "\n  " + text;
    for (const auto& [name, text] : refused) {
      message += "\n  " + text;
      flags += fmt::format(" --allow-change {0}{1}{0}", name.find(' ') == name.npos ? "" : "'", name);
      names.push_back(name);
    }
    if (!refused.empty()) {
      message += fmt::format("\nUndo that, or go on with {}allow_changes = {{\"{}\"}}",
                             has_flag ? flags.substr(1) + " or, in code, " : "", fmt::join(names, "\", \""));
    }
    fail("{}:{}", opening, message);
  }

  void report() const {
    std::set<std::string> all(notices_.begin(), notices_.end());
    for (const auto& [name, text] : lines(/*allowed=*/true)) all.insert(text + "; the change takes effect");
    for (const auto& text : all) note("{}", text);
  }

  static std::string name_of(const std::string& setting) {
    return std::string(canonical_change(setting.substr(setting.rfind('/') + 1)));
  }

  static std::string describe(const std::string& setting, std::string_view saved, std::string_view current) {
    const auto slash = setting.rfind('/');
    const auto subject =
        slash == setting.npos ? setting : setting.substr(slash + 1) + " of " + setting.substr(0, slash);
    return fmt::format("{} is {} in the checkpoint and {} here", subject, saved, current);
  }

 private:
  struct Difference {
    std::string name;
    std::string text;
    bool allowed;
    const void* optimizer;
  };

  /// One line for each name.
  std::map<std::string, std::string> lines(bool allowed) const {
    std::map<std::string, std::vector<std::string>> texts;
    for (const auto& each : differences_) {
      if (each.allowed != allowed) continue;
      if (auto& line = texts[each.name]; line.empty() || line.back() != each.text) line.push_back(each.text);
    }
    std::map<std::string, std::string> joined;
    for (const auto& [name, all] : texts) joined[name] = first_few(all, "; ");
    return joined;
  }

  std::vector<std::string> allowed_;
  std::vector<Difference> differences_;
  std::vector<std::string> obstacles_;
  std::vector<std::string> notices_;
};

}  // namespace lockstep::detail

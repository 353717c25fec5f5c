#pragma once

#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/text.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// What becomes of a difference that `allow_changes` does not name. One that it names takes effect.
enum class OnMismatch { refuse, keep_saved, take_effect, affect_bits };

/// Something that the program asks for, and that the checkpoint has otherwise.
struct Change {
  std::string name;  ///< The name that `allow_changes` takes.
  std::string subject;
  std::string saved;
  std::string current;
  OnMismatch on_mismatch = OnMismatch::refuse;
  const void* owner = nullptr;  ///< For `withdraw`.
};

/// Decides every difference that a resume finds, and reports each with both values.
class ResumeChanges {
 public:
  explicit ResumeChanges(std::vector<std::string> allowed = {}) : allowed_(std::move(allowed)) {}

  bool allows(std::string_view name) const {
    return std::find(allowed_.begin(), allowed_.end(), name) != allowed_.end();
  }

  /// True if the program's value counts. Equal values are no change.
  bool decide(Change change) {
    if (change.saved == change.current) return false;
    const auto& added = changes_.emplace_back(std::move(change));
    return is_allowed(added) || added.on_mismatch == OnMismatch::take_effect ||
           added.on_mismatch == OnMismatch::affect_bits;
  }

  /// Forgets a change of an option that something else sets, as a scheduler sets the rate.
  void withdraw(std::string_view name, const void* owner) {
    std::erase_if(changes_,
                  [&](const Change& change) { return change.owner == owner && change.name == name; });
  }

  /// Adds a warning about state that has no counterpart on the other side.
  void add_warning(std::string text) { warnings_.push_back(std::move(text)); }

  void throw_if_refused() const {
    std::vector<std::string> problems, names;
    for (const auto& change : changes_) {
      if (change.on_mismatch != OnMismatch::refuse || is_allowed(change)) continue;
      problems.push_back(describe(change));
      names.push_back(change.name);
    }
    require(problems.empty(), "{}; undo the change, name '{}' in allow_changes, or use another directory",
            first_few(problems, "; "), first_few(names, "', '"));
  }

  /// Prints one line for the changes that share a name.
  void report() const {
    std::vector<std::pair<const Change*, std::vector<std::string>>> lines;
    for (const auto& change : changes_) {
      if (lines.empty() || lines.back().first->name != change.name) lines.emplace_back(&change, 0);
      lines.back().second.push_back(describe(change));
    }
    for (const auto& [change, parts] : lines) {
      const auto text = first_few(parts, "; ");
      if (is_allowed(*change)) {
        note("{}; the change takes effect", text);
      } else if (change->on_mismatch == OnMismatch::keep_saved) {
        warn("{}; the saved value stays. To take the new one, name '{}' in allow_changes", text,
             change->name);
      } else if (change->on_mismatch == OnMismatch::take_effect) {
        warn("{}; the change takes effect. Undo it, or name '{}' in allow_changes", text, change->name);
      } else {
        warn("{}, so the bits may differ from an unbroken run's", text);
      }
    }
    for (const auto& warning : warnings_) warn("{}", warning);
  }

 private:
  bool is_allowed(const Change& change) const { return allows(change.name) || allows(change.subject); }

  static std::string describe(const Change& change) {
    return fmt::format("{} is {} in the checkpoint and {} here", change.subject, change.saved,
                       change.current);
  }

  std::vector<std::string> allowed_;
  std::vector<Change> changes_;
  std::vector<std::string> warnings_;
};

}  // namespace lockstep::detail

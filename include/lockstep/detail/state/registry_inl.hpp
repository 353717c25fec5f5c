#pragma once

#include <lockstep/core/error.hpp>
#include <lockstep/detail/base/inline.hpp>
#include <lockstep/detail/base/lists.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/formats/json.hpp>
#include <lockstep/detail/state/optimizer_state.hpp>
#include <lockstep/detail/state/registry.hpp>
#include <lockstep/detail/state/saved_state.hpp>
#include <lockstep/detail/state/state_io.hpp>
#include <lockstep/train/optimizers.hpp>

#include <c10/core/Device.h>
#include <fmt/format.h>
#include <torch/nn/module.h>

#include <algorithm>
#include <cstddef>
#include <exception>
#include <string>
#include <utility>
#include <vector>

namespace lockstep::detail {

LOCKSTEP_INLINE void StateRegistry::add(const std::string& name, const torch::nn::Module& module,
                                        const Optimizers& optimizers) {
  // Made anew for each use, as an optimizer may gain groups.
  const auto named = [name, &module, optimizers] {
    std::vector<NamedOptimizer> all;
    for (auto* optimizer : optimizers) all.emplace_back(module, *optimizer, name);
    return all;
  };
  const auto count = named().size();
  const auto write = [named](const StateWriter& writer) {
    std::size_t i = 0;
    for (const auto& optimizer : named()) optimizer.write(writer.item(i++));
  };
  const auto read = [named, count](const StateReader& reader) {
    reader.require_item_count(count);
    std::size_t i = 0;
    for (const auto& optimizer : named()) optimizer.read(reader.item(i++));
  };
  add({name, write, read});
}

LOCKSTEP_INLINE SavedState StateRegistry::capture(bool copy_tensors) const {
  SavedState state;
  const StateWriter writer(state, copy_tensors);
  for (const auto& entry : entries_) entry.write(writer.field(entry.name));
  return state;
}

LOCKSTEP_INLINE StateRegistry StateRegistry::check(const SavedState& state,
                                                   const std::vector<std::string>& may_change,
                                                   std::vector<std::string>& warnings) const {
  const StateReader reader(state, at::kCPU, /*apply=*/false);
  const auto allowed = [&](const std::string& name) {
    return std::find(may_change.begin(), may_change.end(), name) != may_change.end();
  };
  StateRegistry fitting;
  std::vector<std::string> problems, names;
  for (const auto& entry : entries_) {
    try {
      entry.read(reader.field(entry.name));
      fitting.entries_.push_back(entry);
    } catch (const OptionError& error) {
      if (allowed(entry.name)) {
        warnings.push_back(fmt::format("'{}' is not restored: {}", entry.name, error.what()));
      } else {
        problems.emplace_back(error.what());
        names.push_back(entry.name);
      }
    }
  }
  for (const auto& name : reader.field_names()) {
    if (contains(name) || allowed(name)) continue;
    problems.push_back(name + " is present in the checkpoint and absent here");
    names.push_back(name);
  }
  if (problems.empty()) return fitting;
  fail("{}; undo the change, or name '{}' in allow_changes to go on without the saved state",
       first_few(problems, "; "), first_few(names, "', '"));
}

LOCKSTEP_INLINE void StateRegistry::restore(const SavedState& state, c10::Device device) const {
  const StateReader reader(state, device, /*apply=*/true);
  for (const auto& entry : entries_) {
    try {
      entry.read(reader.field(entry.name));
    } catch (const OptionError& error) {
      fail("'{}' refuses its state: {}", entry.name, error.what());
    }
  }
}

LOCKSTEP_INLINE void StateRegistry::roll_back(const SavedState& before, c10::Device device) const {
  const StateReader reader(before, device, /*apply=*/true);
  for (const auto& entry : entries_) {
    try {
      entry.read(reader.field(entry.name));
    } catch (const std::exception& error) {
      warn("Checkpointer: '{}' refuses its own earlier state: {}", entry.name, error.what());
    }
  }
}

LOCKSTEP_INLINE bool StateRegistry::contains(const std::string& name) const {
  return std::any_of(entries_.begin(), entries_.end(),
                     [&](const Entry& entry) { return entry.name == name; });
}

LOCKSTEP_INLINE void StateRegistry::add(Entry entry) {
  require(!entry.name.empty(), "Checkpointer: an object's name is empty; give it one");
  require_utf8_name(entry.name, "Checkpointer");
  require(!contains(entry.name), "Checkpointer: two objects are named '{}'; rename one", entry.name);
  entries_.push_back(std::move(entry));
}

}  // namespace lockstep::detail

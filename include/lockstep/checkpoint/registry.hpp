#pragma once

#include <lockstep/checkpoint/optimizer_state.hpp>
#include <lockstep/checkpoint/saveable.hpp>
#include <lockstep/train/optimizers.hpp>

#include <algorithm>
#include <functional>
#include <string>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// The objects that a checkpoint holds, in the order in which they are restored.
class StateRegistry {
 public:
  struct Entry {
    std::string name;
    std::function<void(const StateWriter&)> write;
    std::function<void(const StateReader&)> read;
  };

  template <class T>
  void add(std::string name, T& object) {
    add({std::move(name), [&object](const StateWriter& writer) { write_state(writer, object); },
         [&object](const StateReader& reader) { read_state(reader, object); }});
  }

  /// Shares the module, since handles to it are copied freely and may not last.
  template <SavedModulePointer T>
    requires std::copyable<T>
  void add(std::string name, T& module) {
    require(static_cast<bool>(module), "Checkpointer: the module '{}' is empty; construct it first", name);
    add({std::move(name), [module](const StateWriter& writer) mutable { write_state(writer, module); },
         [module](const StateReader& reader) mutable { read_state(reader, module); }});
  }

  void add(const std::string& name, const torch::nn::Module& module, const Optimizers& optimizers) {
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

  SavedState capture(bool copy_tensors) const {
    SavedState state;
    const StateWriter writer(state, copy_tensors);
    for (const auto& entry : entries_) entry.write(writer.field(entry.name));
    return state;
  }

  /// The part of the registry that can be restored, which is all but some that `may_change`. Throws an
  /// OptionError if any other does not fit. Changes no object.
  StateRegistry check(const SavedState& state, const std::vector<std::string>& may_change,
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

  void restore(const SavedState& state, c10::Device device) const {
    const StateReader reader(state, device, /*apply=*/true);
    for (const auto& entry : entries_) {
      try {
        entry.read(reader.field(entry.name));
      } catch (const OptionError& error) {
        fail("'{}' refuses its state: {}", entry.name, error.what());
      }
    }
  }

  /// Goes on past an object that fails, so that as much as possible is put back.
  void roll_back(const SavedState& before, c10::Device device) const {
    const StateReader reader(before, device, /*apply=*/true);
    for (const auto& entry : entries_) {
      try {
        entry.read(reader.field(entry.name));
      } catch (const std::exception& error) {
        warn("Checkpointer: '{}' refuses its own earlier state: {}", entry.name, error.what());
      }
    }
  }

 private:
  bool contains(const std::string& name) const {
    return std::any_of(entries_.begin(), entries_.end(),
                       [&](const Entry& entry) { return entry.name == name; });
  }

  void add(Entry entry) {
    require(!entry.name.empty(), "Checkpointer: an object's name is empty; give it one");
    require_utf8_name(entry.name, "Checkpointer");
    require(!contains(entry.name), "Checkpointer: two objects are named '{}'; rename one", entry.name);
    entries_.push_back(std::move(entry));
  }

  std::vector<Entry> entries_;
};

}  // namespace lockstep::detail

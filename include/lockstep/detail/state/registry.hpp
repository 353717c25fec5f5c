#pragma once

#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/state/objects.hpp>
#include <lockstep/detail/state/saveable_traits.hpp>
#include <lockstep/detail/state/state_io.hpp>
#include <lockstep/train/optimizers.hpp>

#include <c10/core/Device.h>
#include <torch/nn/module.h>

#include <concepts>
#include <functional>
#include <string>
#include <utility>
#include <vector>

namespace lockstep::detail {

struct SavedState;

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

  void add(const std::string& name, const torch::nn::Module& module, const Optimizers& optimizers);
  SavedState capture(bool copy_tensors) const;

  /// The part of the registry that can be restored, which is all but some that `may_change`. Throws an
  /// OptionError if any other does not fit. Changes no object.
  StateRegistry check(const SavedState& state, const std::vector<std::string>& may_change,
                      std::vector<std::string>& warnings) const;

  void restore(const SavedState& state, c10::Device device) const;

  /// Goes on past an object that fails, so that as much as possible is put back.
  void roll_back(const SavedState& before, c10::Device device) const;

 private:
  bool contains(const std::string& name) const;
  void add(Entry entry);

  std::vector<Entry> entries_;
};

}  // namespace lockstep::detail

#ifndef LOCKSTEP_COMPILED
#include <lockstep/detail/state/registry_inl.hpp>
#endif

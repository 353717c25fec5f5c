#pragma once

#include <lockstep/core/detail/require.hpp>
#include <lockstep/model/detail/state_visitor.hpp>
#include <lockstep/model/model_ref.hpp>
#include <lockstep/model/optimizers.hpp>
#include <lockstep/model/saveable.hpp>

#include <concepts>
#include <cstdint>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace lockstep::detail {

enum class PartsOf { work, ranks };

/// Takes the objects that a checkpoint is to hold. `SavedObjects` implements it.
class StateRegistry {
 public:
  virtual ~StateRegistry() = default;

  template <class T>
  void add(const std::string& name, T& object) {
    if constexpr (SavedModulePointer<T> && std::convertible_to<T&, ModelRef>) {
      require(static_cast<bool>(object), "Checkpointer: the module '{}' is empty; construct it first", name);
    }
    if constexpr ((SavedModule<T> || SavedModulePointer<T>) && std::convertible_to<T&, ModelRef>) {
      add_model(name, object);
    } else {
      add_object(name, state_access(object), ComparesOnRestore<T>);
    }
  }

  virtual void add_model(const std::string& name, const ModelRef& model) = 0;
  virtual void add_optimizers(const std::string& name, const ModelRef& model,
                              const Optimizers& optimizers) = 0;

  /// `own` are this rank's of `count` parts, from `first` on. `draws` is empty, or has a counter for each.
  template <class T>
  void add_parts(const std::string& name, std::int64_t count, std::int64_t first, std::span<T> own,
                 PartsOf kind, std::span<std::int64_t> draws = {}) {
    std::vector<StateAccess> parts;
    for (auto& part : own) parts.push_back(state_access(part));
    add_part_list(name, count, first, std::move(parts), kind, draws);
  }

  virtual void require_new_name(const std::string& name) const = 0;

 private:
  virtual void add_object(const std::string& name, StateAccess object, bool restored_last) = 0;
  virtual void add_part_list(const std::string& name, std::int64_t count, std::int64_t first,
                             std::vector<StateAccess> own, PartsOf kind, std::span<std::int64_t> draws) = 0;
};

}  // namespace lockstep::detail

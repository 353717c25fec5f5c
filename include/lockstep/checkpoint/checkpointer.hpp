#pragma once

#include <lockstep/checkpoint/detail/registry.hpp>
#include <lockstep/checkpoint/options.hpp>
#include <lockstep/comm/group.hpp>
#include <lockstep/model/model_ref.hpp>
#include <lockstep/model/optimizers.hpp>
#include <lockstep/model/saveable.hpp>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <utility>

namespace lockstep {
namespace detail {

class Checkpoints;

}  // namespace detail

/// Saves named objects and the default generators to a directory, and restores them. Only the main rank
/// touches the directory: it fetches what differs on the others, and on resume sends each its state.
class Checkpointer {
 public:
  /// Collective. Creates the directory and locks it. With none, save and wait do nothing.
  Checkpointer(Group group, CheckpointOptions options);
  Checkpointer(Checkpointer&&) noexcept;

  /// Lets a background save finish. If that fails, the process will end with a failing status; call wait() to
  /// get an exception instead.
  ~Checkpointer();

  /// The object must outlive every save. Objects are restored in the order of `add`, but schedulers last.
  template <detail::RequiredSaveable T>
  void add(const std::string& name, T& object) {
    registry().add(name, object);
  }

  /// The optimizers' state and group options, under the module's parameter names. The module is saved too, if
  /// it is not added otherwise.
  void add(const std::string& name, const ModelRef& model, const Optimizers& optimizers);

  /// Collective. Restores every object from the newest valid checkpoint and returns its step, or nothing if
  /// there is no checkpoint. If it throws, it does so on all ranks, and the objects are as they were.
  std::optional<std::int64_t> resume(const RunSettings& settings = {});

  /// Collective. True if `every` calls for a save after this step: by default, 10 minutes after the last.
  bool is_due(std::int64_t step);

  /// Collective. Returns once the checkpoint is on the disk or, in the background, once the state is copied.
  /// Saving a step again replaces it, and keeps its score unless given another.
  void save(std::int64_t step, std::optional<double> score = {});

  /// Collective. Returns once a background save is on the disk, and throws on all ranks if it failed.
  void wait();

 private:
  detail::StateRegistry& registry();

  std::unique_ptr<detail::Checkpoints> checkpoints_;
};

}  // namespace lockstep

#ifndef LOCKSTEP_COMPILED
#include <lockstep/checkpoint/checkpointer_inl.hpp>
#endif

#pragma once

#include <lockstep/checkpoint/catalog.hpp>
#include <lockstep/checkpoint/detail/registry.hpp>
#include <lockstep/checkpoint/options.hpp>
#include <lockstep/comm/group.hpp>
#include <lockstep/model/model_ref.hpp>
#include <lockstep/model/saveable.hpp>

#include <cstdint>
#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>

namespace lockstep {
namespace detail {

class CheckpointStore;
class RunSaves;
class SpreadState;
class StreamedState;

}  // namespace detail

/// Saves named objects to a directory, and restores them. Only the main rank touches the directory: it saves
/// its own objects, and on resume sends their state to the others.
class Checkpointer {
 public:
  /// Collective. Creates the directory and locks it. With none, save and wait do nothing.
  Checkpointer(Group group, CheckpointOptions options);
  Checkpointer(Checkpointer&&) = default;

  /// Lets a background save finish. Call wait() to learn of its failure by an exception.
  ~Checkpointer();

  /// The object must outlive every save. Objects are restored in the order of `add`, but schedulers last.
  template <Saveable T>
  void add(const std::string& name, T& object) {
    require_not_resumed(name);
    registry_.add(name, object);
  }

  /// The optimizers' state and group options, under the module's parameter names. Not the module itself.
  void add(const std::string& name, const ModelRef& model, const Optimizers& optimizers);

  /// Collective. Restores every object from the newest whole checkpoint and returns its step, or nothing if
  /// there is no checkpoint. If it throws, it does so on all ranks, and the objects are as they were.
  std::optional<std::int64_t> resume(const RunSettings& settings = {});

  /// Collective. Returns once the checkpoint is on the disk or, in the background, once the state is copied.
  /// Saving a step again replaces it, and keeps its score unless given another.
  void save(std::int64_t step, std::optional<double> score = {});

  /// Collective. Returns once a background save is on the disk, and throws on all ranks if it failed.
  void wait();

 private:
  friend class detail::RunSaves;

  bool enabled() const { return !options_.directory.empty(); }

  void on_main(const std::function<void()>& work) const;
  void finish_writing();
  void require_not_resumed(const std::string& name) const;
  std::optional<std::int64_t> restore_newest(const RunSettings& settings);
  void write(std::int64_t step, std::optional<double> score, detail::SpreadState* others);
  void restore(detail::StreamedState& streamed, const RunSettings& saved, const RunSettings& current) const;
  void require_room() const;
  void warn_of_unsaved_weights();
  void warn_of_unequal_ranks();

  Group group_;
  CheckpointOptions options_;
  detail::StateRegistry registry_;
  RunSettings settings_;
  RunSettings saved_settings_;     ///< Of the checkpoint that was resumed.
  std::set<std::string> unequal_;  ///< Objects that were found to differ between ranks.
  bool resumed_ = false;
  bool warned_of_weights_ = false;
  bool has_branched_ = false;                       ///< The resume was from `resume_from`.
  std::shared_ptr<detail::CheckpointStore> store_;  ///< On the main rank.
  std::future<void> writing_;
};

}  // namespace lockstep

#ifndef LOCKSTEP_COMPILED
#include <lockstep/checkpoint/checkpointer_inl.hpp>
#endif

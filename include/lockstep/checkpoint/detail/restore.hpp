#pragma once

#include <lockstep/checkpoint/detail/entries.hpp>
#include <lockstep/checkpoint/detail/json_reader.hpp>
#include <lockstep/checkpoint/detail/json_writer.hpp>
#include <lockstep/checkpoint/detail/remote_state.hpp>
#include <lockstep/checkpoint/detail/saved_objects.hpp>
#include <lockstep/checkpoint/detail/tensor_origins.hpp>
#include <lockstep/checkpoint/detail/tensor_targets.hpp>
#include <lockstep/comm/detail/collectives.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/resume_changes.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/model/detail/tensors.hpp>

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>
#include <fmt/format.h>

#include <algorithm>
#include <exception>
#include <functional>
#include <string>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// Gives entries the state that this rank has taken of them. `attempt` makes the call for each.
inline void read_own_snapshot(
    const SavedObjects& objects, const Entries& entries, SavedState& snapshot,
    c10::function_ref<void(const std::string& name, const std::function<void()>&)> attempt) {
  ResumeChanges unreported;
  TensorTargets targets(objects.initial_tensors());
  const JsonReader top(snapshot, objects.group().device(), /*apply=*/true, &unreported, &targets);
  for (auto* entry : entries) {
    attempt(entry->name(), [&] {
      entry->read_common(top.field(entry->name()));
      entry->read_own(top.field(entry->name()));
    });
  }
}

/// Gives some entries their saved state, and puts back their earlier state as it is destroyed, unless `keep`
/// was called. Differences go to `changes`, for the caller to judge.
class Restore {
 public:
  explicit Restore(const SavedObjects& objects) : objects_(objects), group_(objects.group()) {}
  Restore(const Restore&) = delete;
  Restore& operator=(const Restore&) = delete;
  ~Restore() {
    if (must_undo_) undo();
  }

  /// Collective. An entry that does not fit stays as it is.
  void apply(const Entries& entries, StreamedState& saved, ResumeChanges& changes) {
    choose_fitting(entries, saved, changes);
    succeed_together(group_, [&] { take_snapshot(); });
    saved.state().before_overwriting = std::bind_front(&Restore::before_overwriting, this);
    TensorTargets targets(objects_.initial_tensors());
    const JsonReader top(saved.state(), group_.device(), /*apply=*/true, &changes, &targets);
    for (auto* entry : fitting_) {
      try {
        saved.reads().during([&] { read(*entry, top); });
      } catch (const OptionError& error) {
        changes.add_obstacle(fmt::format("'{}' refuses its state: {}", entry->name(), error.what()));
      }
    }
  }

  /// In place of `apply`, before other code may change these entries.
  void remember(const Entries& entries) {
    fitting_ = entries;
    take_snapshot();
  }

  void keep() { must_undo_ = false; }

 private:
  /// Collective. Changes no object.
  void choose_fitting(const Entries& entries, StreamedState& saved, ResumeChanges& changes) {
    TensorTargets targets(objects_.initial_tensors());
    const JsonReader top(saved.state(), group_.device(), /*apply=*/false, &changes, &targets);
    for (auto* entry : entries) {
      if (!top.has(entry->name()) && entry->may_be_absent(top.format())) continue;
      try {
        saved.reads().during([&] { read(*entry, top); });
        fitting_.push_back(entry);
      } catch (const OptionError& error) {
        changes.add(entry->name(),
                    fmt::format("{}, so '{}' cannot be restored", error.what(), entry->name()));
      }
    }
    std::ranges::stable_partition(fitting_, [](const StateEntry* entry) {
      const auto* object = dynamic_cast<const ObjectEntry*>(entry);
      return object == nullptr || !object->is_restored_last();
    });
  }

  void read(StateEntry& entry, const JsonReader& top) const {
    const auto main = top.field(entry.name());
    entry.read_common(main);
    const bool differs = top.has(by_rank_field) && top.section(by_rank_field).section("1").has(entry.name());
    const auto ranks =
        differs ? top.section(by_rank_field).field("ranks").integer(2, max_count) : group_.size();
    const auto* generators = dynamic_cast<const GeneratorsEntry*>(&entry);
    const bool has_own = differs && !group_.is_main() &&
                         (generators != nullptr ? group_.rank() < ranks : ranks == group_.size());
    entry.read_own(has_own
                       ? top.section(by_rank_field).section(std::to_string(group_.rank())).field(entry.name())
                       : main);
    if (!top.applies()) return;
    if (generators != nullptr) {
      if (!has_own && !group_.is_main() && (differs || ranks_draw_apart(*generators)))
        generators->branch_off();
    } else if (ranks != group_.size()) {
      top.changes().add(entry.name(),
                        fmt::format("'{}' differed between the {} ranks that saved it, so the {} here can "
                                    "only get rank 0's",
                                    entry.name(), ranks, group_.size()));
    }
  }

  bool ranks_draw_apart(const GeneratorsEntry& generators) const {
    for (const auto* model : objects_.all<ModelEntry>()) {
      for (const auto& [name, parallel] : model->trainers()) {
        if (parallel.keys_generators) return false;
      }
    }
    return !generators.started_like_main();
  }

  void take_snapshot() {
    const auto present = SavedObjects::survey(fitting_);
    for (const auto& [path, found] : present) {
      if (memory_of(found.tensor) != nullptr)
        handles_.push_back({found.tensor, found.tensor.variable_data(), TensorRecord(found.tensor)});
    }
    const TensorOrigins origins(objects_.initial_tensors(), present);
    for (auto* entry : fitting_) SavedObjects::write(*entry, JsonWriter(before_, Walk::snapshot, &origins));
    must_undo_ = true;
  }

  /// A weight is copied only once other values are about to replace it, so a frozen base that the program has
  /// loaded costs nothing.
  void before_overwriting(const at::Tensor& weight, const at::Tensor& values) {
    const auto old = host_view_or_copy(weight);
    if (!have_same_bits(old, values))
      weights_.emplace_back(weight, empty_off_the_heap(old).copy_(old.detach()));
  }

  /// Goes on past an object that fails, so that as much as possible is put back.
  void undo() noexcept {
    const auto attempt = [](const std::string& name, const std::function<void()>& work) {
      try {
        work();
      } catch (const std::exception& error) {
        warn("Checkpointer: '{}' refuses its own earlier state: {}", name, error.what());
      }
    };
    attempt("a module", [&] {
      for (const auto& [tensor, data, record] : handles_) {
        if (!record.is_kept_as(tensor)) tensor.set_data(data);
      }
      for (auto entry = weights_.rbegin(); entry != weights_.rend(); ++entry)
        copy_into(entry->first, entry->second);
    });
    read_own_snapshot(objects_, fitting_, before_, attempt);
  }

  /// One of the program's tensors, which is held while the restore may replace it, and its earlier memory and
  /// shape.
  struct Handle {
    at::Tensor tensor;
    at::Tensor data;
    TensorRecord record;
  };

  const SavedObjects& objects_;
  Group group_;
  Entries fitting_;
  bool must_undo_ = false;
  SavedState before_{.is_own = true};
  std::vector<Handle> handles_;
  std::vector<std::pair<at::Tensor, at::Tensor>> weights_;
};

}  // namespace lockstep::detail

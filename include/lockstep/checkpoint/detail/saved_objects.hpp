#pragma once

#include <lockstep/checkpoint/detail/entries.hpp>
#include <lockstep/checkpoint/detail/json_writer.hpp>
#include <lockstep/checkpoint/detail/registry.hpp>
#include <lockstep/checkpoint/detail/safetensors_io.hpp>
#include <lockstep/checkpoint/detail/tensor_origins.hpp>
#include <lockstep/comm/detail/collectives.hpp>
#include <lockstep/comm/group.hpp>
#include <lockstep/core/detail/crc32c.hpp>
#include <lockstep/core/detail/json.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/model/detail/device.hpp>

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

namespace lockstep::detail {

using Entries = std::vector<StateEntry*>;

/// Who runs the loop whose state is saved. A Run keeps its replicas equal, and keys the default generators.
enum class LoopOwner { run, program };

/// Holds "ranks", and under each rank's number but 0 the objects that differ between the ranks.
inline constexpr const char* by_rank_field = ".by_rank";

/// The objects that a checkpoint holds, and the walks that write them.
class SavedObjects final : public StateRegistry {
 public:
  /// Unless `in_use`, nothing will be saved or restored.
  SavedObjects(Group group, LoopOwner owner, bool in_use, bool omit_frozen)
      : group_(std::move(group)), owner_(owner), in_use_(in_use), omit_frozen_(omit_frozen) {
    if (owner == LoopOwner::program) entries_.push_back(std::make_unique<GeneratorsEntry>(group_));
  }

  void add_model(const std::string& name, const ModelRef& model) override {
    add_entry(std::make_unique<ModelEntry>(name, model,
                                           ModelEntry::Options{owner_ == LoopOwner::run, omit_frozen_}));
  }

  void add_optimizers(const std::string& name, const ModelRef& model, const Optimizers& optimizers) override {
    add_entry(std::make_unique<OptimizersEntry>(name, model, optimizers, group_));
  }

  void require_new_name(const std::string& name) const override {
    require<UsageError>(
        !sealed_, "Checkpointer: '{}' is added after the resume, so it would not be restored; add it before",
        name);
    require(!name.empty(), "Checkpointer: an object's name is empty; give it one");
    require_utf8_name(name, "Checkpointer");
    require(!is_reserved(name), "Checkpointer: the name '{}' is the format's own; choose another", name);
    require(!contains(name), "Checkpointer: two objects are named '{}'; rename one", name);
  }

  static bool is_reserved(const std::string& name) {
    return name == by_rank_field || name == GeneratorsEntry::entry_name;
  }

  bool contains(const std::string& name) const {
    return std::ranges::any_of(entries_, [&](const auto& entry) { return entry->name() == name; });
  }

  template <std::derived_from<StateEntry> Kind = StateEntry>
  std::vector<Kind*> all() const {
    std::vector<Kind*> found;
    for (const auto& entry : entries_) {
      if (auto* typed = dynamic_cast<Kind*>(entry.get())) found.push_back(typed);
    }
    return found;
  }

  const Group& group() const { return group_; }
  const InitialTensors& initial_tensors() const { return initial_; }

  /// Refuses further objects, which a resume that is over would not restore.
  void seal() { sealed_ = true; }
  bool is_sealed() const { return sealed_; }

  /// Collective. Notes what the program starts with.
  void note_start(const Entries& entries) {
    if (!in_use_) return;
    for (auto* entry : entries) entry->note_start();
    succeed_together(group_, [&] { note_tensors(entries); });
  }

  /// Adds the model of each optimizer whose parameters no entry holds.
  void add_implied_models() {
    if (owner_ == LoopOwner::run || !in_use_) return;
    for (const auto* entry : all<OptimizersEntry>()) {
      if (holds_parameters_of(entry->optimizers()) || contains(entry->name() + "/model")) continue;
      add_entry(
          std::make_unique<ModelEntry>(entry->name() + "/model", entry->model(),
                                       ModelEntry::Options{.omit_frozen = omit_frozen_, .is_implied = true}));
    }
  }

  /// Modes are saved as they are at this call, since a program may save while it evaluates.
  void note_modes() const {
    for (auto* entry : all<ModelEntry>()) entry->flags().note_modes();
  }

  /// The program's own tensors in these entries.
  static FoundTensors survey(const Entries& entries) {
    FoundTensors found;
    for (auto* entry : entries) {
      SavedState state;
      write(*entry, JsonWriter(state, Walk::survey));
      const bool has_parts = dynamic_cast<PartsEntry*>(entry) != nullptr;
      for (auto& [path, tensor] : state.file.tensors) {
        const auto scope = has_parts ? path.substr(0, path.find('/', path.find('/') + 1)) + '/' : "";
        found[path] = {scope, std::move(tensor)};
      }
    }
    return found;
  }

  /// A checksum of all that this rank holds of the objects and parts that the program has added.
  std::uint32_t checksum_of_objects() const {
    SavedState state;
    for (auto* entry : all<ObjectEntry>()) {
      if (!entry->is_restored_last()) write(*entry, JsonWriter(state, Walk::checksum));
    }
    for (auto* entry : all<PartsEntry>()) write(*entry, JsonWriter(state, Walk::checksum));
    return checksum(state);
  }

  /// Collective. The entries whose own state differs between the ranks.
  Entries find_unequal() const {
    if (group_.size() == 1) return {};
    std::vector<std::uint32_t> own;
    succeed_together(group_, [&] {
      for (const auto& entry : entries_) {
        SavedState state;
        entry->write_compared(JsonWriter(state, Walk::checksum).field(entry->name()));
        own.push_back(checksum(state));
      }
    });
    const auto by_rank = group_.all_gather(own);
    Entries unequal;
    for (std::size_t index = 0; index < own.size(); ++index) {
      const auto differs = [&](const auto& theirs) {
        require<UsageError>(theirs.size() == own.size(),
                            "Checkpointer: the ranks have added different objects; add the same on all");
        return theirs[index] != own[index];
      };
      if (std::ranges::count_if(by_rank, differs) > 0) unequal.push_back(entries_[index].get());
    }
    return unequal;
  }

  bool has_distributed_state() const {
    return std::ranges::count_if(entries_, [](const auto& entry) { return entry->is_distributed(); }) > 0;
  }

  /// What this rank has for a checkpoint: on the main one everything, and on the others what that one lacks.
  SavedState capture(Walk walk, const Entries& unequal) const {
    return capture(walk, unequal, group_.is_main());
  }

  SavedState capture(Walk walk, const Entries& unequal, bool as_main) const {
    const auto present = survey(all());
    const TensorOrigins origins(initial_, present);
    SavedState state;
    const JsonWriter top(state, walk, &origins);
    for (const auto& entry : entries_) {
      if (as_main) {
        write(*entry, top);
      } else if (entry->is_distributed()) {
        entry->write_common(top.field(entry->name()));
      }
    }
    if (!unequal.empty() && as_main) top.section(by_rank_field).field("ranks").integer(group_.size());
    for (auto* entry : as_main ? Entries() : unequal)
      entry->write_own(
          top.other_top(by_rank_field).other_top(std::to_string(group_.rank())).field(entry->name()));
    for (const auto& device : state.copying_from) wait_for_device(device);
    return state;
  }

  static void write(StateEntry& entry, const JsonWriter& top) {
    const auto node = top.field(entry.name());
    entry.write_common(node);
    entry.write_own(node);
  }

 private:
  void add_object(const std::string& name, StateAccess object, bool restored_last) override {
    add_entry(std::make_unique<ObjectEntry>(name, object, restored_last));
  }

  void add_part_list(const std::string& name, std::int64_t count, std::int64_t first,
                     std::vector<StateAccess> own, PartsOf kind, std::span<std::int64_t> draws) override {
    add_entry(std::make_unique<PartsEntry>(name, count, first, std::move(own), kind, draws));
  }

  void add_entry(std::unique_ptr<StateEntry> entry) {
    require_new_name(entry->name());
    // A loop of the program's own may save without ever resuming.
    if (in_use_ && owner_ == LoopOwner::program) note_tensors({entry.get()});
    entries_.push_back(std::move(entry));
  }

  void note_tensors(const Entries& entries) {
    for (const auto& [path, found] : survey(entries))
      initial_.insert_or_assign(path, TensorRecord(found.tensor, found.scope));
  }

  bool holds_parameters_of(const Optimizers& optimizers) const {
    std::set<const void*> held;
    for (const auto& [path, record] : initial_) held.insert(record.handle().unsafeGetTensorImpl());
    for (const auto* optimizer : optimizers) {
      for (const auto& group : optimizer->param_groups()) {
        for (const auto& parameter : group.params()) {
          if (parameter.requires_grad() && !held.contains(parameter.unsafeGetTensorImpl())) return false;
        }
      }
    }
    return true;
  }

  static std::uint32_t checksum(const SavedState& state) {
    const auto text = state.objects.dump();
    auto crc = crc32c(text.data(), text.size());
    stream_safetensors(state.file, "Checkpointer",
                       [&](const void* data, std::size_t size) { crc = crc32c(data, size, crc); });
    return crc;
  }

  Group group_;
  LoopOwner owner_;
  bool in_use_;
  bool omit_frozen_;
  bool sealed_ = false;
  std::vector<std::unique_ptr<StateEntry>> entries_;
  InitialTensors initial_;
};

}  // namespace lockstep::detail

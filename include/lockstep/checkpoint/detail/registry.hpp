#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/text.hpp>
#include <lockstep/model/detail/state_visitor.hpp>
#include <lockstep/model/model_ref.hpp>
#include <lockstep/model/optimizers.hpp>
#include <lockstep/model/saveable.hpp>

#include <c10/core/Device.h>
#include <torch/nn/module.h>

#include <concepts>
#include <cstdint>
#include <functional>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace lockstep::detail {

class JsonReader;
class JsonWriter;
class RemoteReads;
class ResumeChanges;
struct SavedState;

enum class PartsOf { work, ranks };

/// The objects that a checkpoint holds, in the order in which they are restored.
class StateRegistry {
 public:
  using Write = std::function<void(const StateWriter&)>;
  using Read = std::function<void(const StateReader&)>;

  explicit StateRegistry(bool omit_frozen = false) : omit_frozen_(omit_frozen) {}

  template <class T>
  void add(const std::string& name, T& object) {
    if constexpr (SavedModulePointer<T> && std::convertible_to<T&, ModelRef>) {
      require(static_cast<bool>(object), "Checkpointer: the module '{}' is empty; construct it first", name);
    }
    if constexpr ((SavedModule<T> || SavedModulePointer<T>) && std::convertible_to<T&, ModelRef>) {
      add_model(name, object, /*compare_weights=*/true);
    } else {
      add_object(
          name, [&object](const StateWriter& writer) { write_state(writer, object); },
          [&object](const StateReader& reader) { read_state(reader, object); }, ComparesOnRestore<T>);
    }
  }

  void add_model(const std::string& name, const ModelRef& model, bool compare_weights);
  void add(const std::string& name, const ModelRef& model, const Optimizers& optimizers, const Group& group);

  /// `own` are this rank's of `count` parts, from `first` on, and must stay valid.
  template <class T>
  void add_parts(const std::string& name, std::int64_t count, std::int64_t first, std::span<T> own,
                 PartsOf kind) {
    add_parts(
        name, count, {first, first + std::ssize(own)}, kind,
        [=](const StateWriter& writer, std::int64_t index) { write_state(writer, own[index - first]); },
        [=](const StateReader& reader, std::int64_t index) { read_state(reader, own[index - first]); });
  }

  bool has_distributed_state() const;
  /// The name of an optimizer's entry if the registry has no module, and otherwise empty.
  std::string optimizer_without_module() const { return has_module_ ? "" : optimizer_name_; }
  void require_new_name(const std::string& name) const;

  /// Refuses further objects, which a resume that is over would not restore.
  void seal() { sealed_ = true; }
  bool is_sealed() const { return sealed_; }

  void note_start() const;
  void note_modes() const;

  /// A checksum of each object, by name.
  NamedTexts checksums() const;
  /// The state for a checkpoint. Copies from a GPU go to pinned memory, which is faster, and which LibTorch
  /// keeps for the next.
  SavedState capture(bool copy_tensors, bool only_distributed = false) const;
  /// A copy of everything but modules' weights, for `roll_back`.
  SavedState snapshot() const;

  /// Collective. The part of the registry that can be restored, which is all but some that may change. Throws
  /// an OptionError if any other does not fit. Changes no object.
  StateRegistry check(const SavedState& state, RemoteReads& reads, ResumeChanges& changes) const;

  /// Collective.
  void restore(const SavedState& state, RemoteReads& reads, c10::Device device, ResumeChanges& changes) const;

  /// Goes on past an object that fails, so that as much as possible is put back.
  void roll_back(const SavedState& before, c10::Device device) const;

 private:
  struct Entry {
    std::string name;
    std::function<void(const JsonWriter&)> write;
    std::function<void(const JsonReader&)> read;
    /// The part that is compared between ranks. Empty: none.
    std::function<void(const JsonWriter&)> write_compared{};
    /// Notes what the program asks for, before any restore changes it.
    std::function<void()> note_start{};
    std::function<void()> note_modes{};
    bool restored_last = false;
    /// Replaces `write` in a checkpoint.
    std::function<void(const JsonWriter&)> write_saved{};
    /// True if each rank writes fields of its own, and a checkpoint has those of all.
    std::function<bool()> is_distributed = [] { return false; };
  };

  void add_object(const std::string& name, const Write& write, const Read& read, bool restored_last);
  bool contains(const std::string& name) const;
  void add(Entry entry);
  void add_parts(const std::string& name, std::int64_t count, Range own, PartsOf kind,
                 const std::function<void(const StateWriter&, std::int64_t)>& write,
                 const std::function<void(const StateReader&, std::int64_t)>& read);

  bool omit_frozen_;
  bool sealed_ = false;
  bool has_module_ = false;
  std::string optimizer_name_;
  std::vector<Entry> entries_;
};

}  // namespace lockstep::detail

#ifndef LOCKSTEP_COMPILED
#include <lockstep/checkpoint/detail/registry_inl.hpp>
#endif

#pragma once

#include <lockstep/checkpoint/detail/json_reader.hpp>
#include <lockstep/checkpoint/detail/json_writer.hpp>
#include <lockstep/checkpoint/detail/module_flags.hpp>
#include <lockstep/checkpoint/detail/optimizer_state.hpp>
#include <lockstep/checkpoint/detail/registry.hpp>
#include <lockstep/checkpoint/detail/remote_state.hpp>
#include <lockstep/checkpoint/detail/safetensors_io.hpp>
#include <lockstep/checkpoint/detail/weight_match.hpp>
#include <lockstep/core/detail/crc32c.hpp>
#include <lockstep/core/detail/json.hpp>
#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/resume_changes.hpp>
#include <lockstep/core/detail/text.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/model/detail/device.hpp>
#include <lockstep/model/detail/state_visitor.hpp>
#include <lockstep/model/model_ref.hpp>
#include <lockstep/model/optimizers.hpp>
#include <lockstep/train/detail/model_optimizers.hpp>

#include <c10/core/Device.h>
#include <fmt/format.h>
#include <torch/nn/module.h>

#include <algorithm>
#include <cstddef>
#include <exception>
#include <iterator>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

namespace lockstep::detail {

LOCKSTEP_INLINE void StateRegistry::add_object(const std::string& name, const Write& write, const Read& read,
                                               bool restored_last) {
  add({.name = name, .write = write, .read = read, .write_compared = write, .restored_last = restored_last});
}

LOCKSTEP_INLINE void StateRegistry::add_model(const std::string& name, const ModelRef& model,
                                              bool compare_weights) {
  const auto flags = std::make_shared<ModuleFlags>(*model);
  const auto write_rest = [model, flags](const JsonWriter& writer) {
    flags->write(writer);
    if (model.write_state_) model.write_state_(writer.field(module_state_field));
  };
  const auto write = [model, write_rest](const JsonWriter& writer) {
    writer.weights(*model);
    write_rest(writer);
  };
  const auto read = [model, flags](const JsonReader& reader) {
    reader.restore_weights(*model);
    flags->read(reader);
    const bool saved = reader.has(module_state_field);
    if (model.read_state_ && saved) return model.read_state_(reader.field(module_state_field));
    if (!reader.applies() || (!model.read_state_ && !saved)) return;
    reader.changes().add_warning(fmt::format(
        "the state() of {} is {}, so it is not restored; set it after the resume if it matters",
        reader.path(),
        saved ? "present in the checkpoint and absent here" : "absent in the checkpoint and present here"));
  };
  Entry entry{
      name, write, read, write_rest, [flags] { flags->note_start(); }, [flags] { flags->note_modes(); }};
  if (compare_weights) entry.write_compared = write;
  if (omit_frozen_) {
    // Only what the program has at its start can be had again at a resume.
    const auto at_start = std::make_shared<WeightDigests>();
    entry.note_start = [model, flags, at_start] {
      flags->note_start();
      *at_start = frozen_digests(*model);
    };
    entry.write_saved = [model, write_rest, at_start](const JsonWriter& writer) {
      WeightDigests unchanged;
      std::ranges::set_intersection(frozen_digests(*model), *at_start,
                                    std::inserter(unchanged, unchanged.end()));
      writer.weights_without(*model, unchanged);
      write_rest(writer);
    };
  }
  add(std::move(entry));
  has_module_ = true;
}

LOCKSTEP_INLINE void StateRegistry::add(const std::string& name, const ModelRef& model,
                                        const Optimizers& optimizers, const Group& group) {
  const auto asked = std::make_shared<std::map<const void*, std::vector<GroupOptions>>>();
  // Held, since the last save may come after the end of a DataParallel.
  const auto held = std::make_shared<std::map<const void*, std::shared_ptr<ModelOptimizers>>>();
  const auto stepper_of = [held](const torch::optim::Optimizer* optimizer) {
    if (auto current = ModelOptimizers::stepping(*optimizer)) (*held)[optimizer] = std::move(current);
    return (*held)[optimizer];
  };
  const auto is_sharded = [name, optimizers, stepper_of, ranks = group.size()] {
    return std::ranges::any_of(optimizers, [&](const auto* optimizer) {
      const auto stepper = stepper_of(optimizer);
      if (!stepper || !stepper->is_sharded()) return false;
      require<UsageError>(stepper->ranks() == ranks,
                          "Checkpointer: '{}' is sharded among {} ranks, but this group has {}; give it the "
                          "group that trains",
                          name, stepper->ranks(), ranks);
      return true;
    });
  };
  // Made anew for each use, as an optimizer may gain groups.
  const auto named = [name, model, optimizers, asked, stepper_of, rank = group.rank()] {
    std::vector<NamedOptimizer> all;
    for (auto* optimizer : optimizers)
      all.emplace_back(*model, *optimizer, name, (*asked)[optimizer], stepper_of(optimizer), rank);
    return all;
  };
  const auto count = named().size();
  const auto write = [named](const JsonWriter& writer) {
    std::size_t i = 0;
    for (const auto& optimizer : named()) optimizer.write(writer.item(i++));
  };
  const auto read = [named, count](const JsonReader& reader) {
    reader.require_item_count(count);
    std::size_t i = 0;
    for (const auto& optimizer : named()) optimizer.read(reader.item(i++));
  };
  const auto note_start = [named, asked] {
    asked->clear();
    named();
  };
  add({.name = name, .write = write, .read = read, .note_start = note_start, .is_distributed = is_sharded});
  optimizer_name_ = name;
}

LOCKSTEP_INLINE void StateRegistry::add_parts(
    const std::string& name, std::int64_t count, Range own, PartsOf kind,
    const std::function<void(const StateWriter&, std::int64_t)>& write,
    const std::function<void(const StateReader&, std::int64_t)>& read) {
  const char* counted = kind == PartsOf::ranks ? "ranks" : "parts";
  const auto write_own = [=](const JsonWriter& writer) {
    writer.field(counted).integer(count);
    for (auto index = own.begin; index < own.end; ++index) write(writer.field(std::to_string(index)), index);
  };
  const auto read_own = [=](const JsonReader& reader) {
    const auto saved = reader.field(counted).integer(1, max_count);
    require(saved == count, "{} was saved for {} {}, and here there are {}{}", reader.path(), saved, counted,
            count, kind == PartsOf::ranks ? " (state that add_parts holds resumes on any number)" : "");
    for (auto index = own.begin; index < own.end; ++index) read(reader.field(std::to_string(index)), index);
  };
  add({.name = name, .write = write_own, .read = read_own, .is_distributed = [] { return true; }});
}

LOCKSTEP_INLINE bool StateRegistry::has_distributed_state() const {
  return std::ranges::any_of(entries_, [](const Entry& entry) { return entry.is_distributed(); });
}

LOCKSTEP_INLINE void StateRegistry::require_new_name(const std::string& name) const {
  require<UsageError>(
      !sealed_, "Checkpointer: '{}' is added after the resume, so it would not be restored; add it before",
      name);
  require(!name.empty(), "Checkpointer: an object's name is empty; give it one");
  require_utf8_name(name, "Checkpointer");
  require(!contains(name), "Checkpointer: two objects are named '{}'; rename one", name);
}

LOCKSTEP_INLINE void StateRegistry::note_start() const {
  for (const auto& entry : entries_) {
    if (entry.note_start) entry.note_start();
  }
}

LOCKSTEP_INLINE void StateRegistry::note_modes() const {
  for (const auto& entry : entries_) {
    if (entry.note_modes) entry.note_modes();
  }
}

LOCKSTEP_INLINE NamedTexts StateRegistry::checksums() const {
  NamedTexts all;
  for (const auto& entry : entries_) {
    if (!entry.write_compared) continue;
    SavedState state;
    entry.write_compared(JsonWriter(state, /*copy_tensors=*/false).field(entry.name));
    const auto text = state.objects.dump();
    auto crc = crc32c(text.data(), text.size());
    stream_safetensors(state.file, "Checkpointer",
                       [&](const void* data, std::size_t size) { crc = crc32c(data, size, crc); });
    all.emplace_back(entry.name, std::to_string(crc));
  }
  return all;
}

LOCKSTEP_INLINE SavedState StateRegistry::capture(bool copy_tensors, bool only_distributed) const {
  SavedState state;
  state.copies_are_pinned = true;
  const JsonWriter writer(state, copy_tensors);
  for (const auto& entry : entries_) {
    if (entry.is_distributed() || !only_distributed)
      (entry.write_saved ? entry.write_saved : entry.write)(writer.field(entry.name));
  }
  for (const auto& device : state.copying_from) wait_for_device(device);
  return state;
}

LOCKSTEP_INLINE SavedState StateRegistry::snapshot() const {
  SavedState state;
  state.shares_weights = true;
  const JsonWriter writer(state, /*copy_tensors=*/true);
  for (const auto& entry : entries_) entry.write(writer.field(entry.name));
  return state;
}

LOCKSTEP_INLINE StateRegistry StateRegistry::check(const SavedState& state, RemoteReads& reads,
                                                   ResumeChanges& changes) const {
  const JsonReader reader(state, at::kCPU, /*apply=*/false);

  StateRegistry fitting;
  std::vector<std::string> problems, names;
  for (const auto& entry : entries_) {
    try {
      reads.during([&] { entry.read(reader.field(entry.name)); });
      fitting.entries_.push_back(entry);
    } catch (const OptionError& error) {
      if (changes.allows(entry.name)) {
        changes.add_warning(fmt::format("'{}' is not restored: {}", entry.name, error.what()));
      } else {
        problems.emplace_back(error.what());
        names.push_back(entry.name);
      }
    }
  }
  for (const auto& name : reader.field_names()) {
    if (contains(name)) continue;
    if (changes.allows(name)) {
      changes.decide({name, name, "present", "absent"});
      continue;
    }
    problems.push_back(name + " is present in the checkpoint and absent here");
    names.push_back(name);
  }
  std::stable_partition(fitting.entries_.begin(), fitting.entries_.end(),
                        [](const Entry& entry) { return !entry.restored_last; });
  if (problems.empty()) return fitting;
  fail("{}; undo the change, or name '{}' in allow_changes to go on without the saved state",
       first_few(problems, "; "), first_few(names, "', '"));
}

LOCKSTEP_INLINE void StateRegistry::restore(const SavedState& state, RemoteReads& reads, c10::Device device,
                                            ResumeChanges& changes) const {
  const JsonReader reader(state, device, /*apply=*/true, &changes);
  for (const auto& entry : entries_) {
    try {
      reads.during([&] { entry.read(reader.field(entry.name)); });
    } catch (const OptionError& error) {
      fail("'{}' refuses its state: {}", entry.name, error.what());
    }
  }
}

LOCKSTEP_INLINE void StateRegistry::roll_back(const SavedState& before, c10::Device device) const {
  ResumeChanges unreported;
  const JsonReader reader(before, device, /*apply=*/true, &unreported);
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
  require_new_name(entry.name);
  entries_.push_back(std::move(entry));
}

}  // namespace lockstep::detail

#pragma once

#include <lockstep/checkpoint/detail/json_state.hpp>
#include <lockstep/checkpoint/detail/module_state.hpp>
#include <lockstep/checkpoint/detail/optimizer_state.hpp>
#include <lockstep/checkpoint/detail/registry.hpp>
#include <lockstep/checkpoint/detail/remote_state.hpp>
#include <lockstep/checkpoint/detail/safetensors_io.hpp>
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

LOCKSTEP_INLINE void StateRegistry::add_model(const std::string& name, const ModelRef& model,
                                              bool compare_weights) {
  const auto switches = std::make_shared<ModuleSwitches>(*model);
  const auto write_rest = [model, switches](const StateWriter& writer) {
    switches->write(writer);
    if (model.write_state_) model.write_state_(writer.field(module_state_field));
  };
  const auto write = [model, write_rest](const StateWriter& writer) {
    write_module(writer, *model);
    write_rest(writer);
  };
  const auto read = [model, switches](const StateReader& reader) {
    read_module(reader, *model);
    switches->read(reader);
    const bool saved = reader.has(module_state_field);
    if (model.read_state_ && saved) return model.read_state_(reader.field(module_state_field));
    if (!reader.applies() || (!model.read_state_ && !saved)) return;
    reader.changes().add_warning(fmt::format(
        "the state() of {} is {}, so it is not restored; set it after the resume if it matters",
        reader.path(),
        saved ? "present in the checkpoint and absent here" : "absent in the checkpoint and present here"));
  };
  Entry entry{name,
              write,
              read,
              write_rest,
              [switches] { switches->note_start(); },
              [switches] { switches->note_modes(); }};
  if (compare_weights) entry.write_compared = write;
  if (omit_frozen_) {
    // Only what the program has at its start can be had again at a resume.
    const auto at_start = std::make_shared<WeightDigests>();
    entry.note_start = [model, switches, at_start] {
      switches->note_start();
      *at_start = frozen_digests(*model);
    };
    entry.write_saved = [model, write_rest, at_start](const StateWriter& writer) {
      WeightDigests unchanged;
      std::ranges::set_intersection(frozen_digests(*model), *at_start,
                                    std::inserter(unchanged, unchanged.end()));
      write_module(writer, *model, unchanged);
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
  const auto stepped_by = std::make_shared<std::map<const void*, std::shared_ptr<ModelOptimizers>>>();
  // Made anew for each use, as an optimizer may gain groups.
  const auto named = [name, model, optimizers, asked, group, stepped_by] {
    std::vector<NamedOptimizer> all;
    for (auto* optimizer : optimizers) {
      if (auto current = state_of(group).model_optimizers[optimizer].lock())
        (*stepped_by)[optimizer] = std::move(current);
      all.emplace_back(*model, *optimizer, name, (*asked)[optimizer], (*stepped_by)[optimizer], group.rank());
    }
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
  const auto note_start = [named, asked] {
    asked->clear();
    named();
  };
  add({.name = name, .write = write, .read = read, .note_start = note_start, .is_spread = [group] {
         return state_of(group).has_sharded_optimizers;
       }});
  optimizer_name_ = name;
}

LOCKSTEP_INLINE void StateRegistry::add_parts(
    const std::string& name, std::int64_t count, Range own, PartsOf kind,
    const std::function<void(const StateWriter&, std::int64_t)>& write,
    const std::function<void(const StateReader&, std::int64_t)>& read) {
  const char* counted = kind == PartsOf::ranks ? "ranks" : "parts";
  const auto write_own = [=](const StateWriter& writer) {
    writer.field(counted).integer(count);
    for (auto index = own.begin; index < own.end; ++index) write(writer.field(std::to_string(index)), index);
  };
  const auto read_own = [=](const StateReader& reader) {
    const auto saved = reader.field(counted).integer(1, max_count);
    require(saved == count, "{} was saved for {} {}, and here there are {}{}", reader.path(), saved, counted,
            count, kind == PartsOf::ranks ? " (state that add_parts holds resumes on any number)" : "");
    for (auto index = own.begin; index < own.end; ++index) read(reader.field(std::to_string(index)), index);
  };
  add({.name = name, .write = write_own, .read = read_own, .is_spread = [] { return true; }});
}

LOCKSTEP_INLINE bool StateRegistry::has_spread_state() const {
  return std::ranges::any_of(entries_, [](const Entry& entry) { return entry.is_spread(); });
}

LOCKSTEP_INLINE void StateRegistry::require_new_name(const std::string& name) const {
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
    entry.write_compared(StateWriter(state, /*copy_tensors=*/false).field(entry.name));
    const auto text = state.objects.dump();
    auto crc = crc32c(text.data(), text.size());
    stream_safetensors(state.file, "Checkpointer",
                       [&](const void* data, std::size_t size) { crc = crc32c(data, size, crc); });
    all.emplace_back(entry.name, std::to_string(crc));
  }
  return all;
}

LOCKSTEP_INLINE SavedState StateRegistry::capture(bool copy_tensors, bool only_spread) const {
  SavedState state;
  state.copies_are_pinned = true;
  const StateWriter writer(state, copy_tensors);
  for (const auto& entry : entries_) {
    if (entry.is_spread() || !only_spread)
      (entry.write_saved ? entry.write_saved : entry.write)(writer.field(entry.name));
  }
  for (const auto& device : state.copying_from) wait_for_device(device);
  return state;
}

LOCKSTEP_INLINE SavedState StateRegistry::snapshot() const {
  SavedState state;
  state.shares_weights = true;
  const StateWriter writer(state, /*copy_tensors=*/true);
  for (const auto& entry : entries_) entry.write(writer.field(entry.name));
  return state;
}

LOCKSTEP_INLINE StateRegistry StateRegistry::check(const SavedState& state, RemoteReads& reads,
                                                   ResumeChanges& changes) const {
  const StateReader reader(state, at::kCPU, /*apply=*/false);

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
  const StateReader reader(state, device, /*apply=*/true, &changes);
  for (const auto& entry : entries_) {
    try {
      reads.during([&] { entry.read(reader.field(entry.name)); });
    } catch (const OptionError& error) {
      fail("'{}' refuses its state: {}", entry.name, error.what());
    }
  }
}

LOCKSTEP_INLINE void StateRegistry::roll_back(const SavedState& before, c10::Device device) const {
  ResumeChanges untold;
  const StateReader reader(before, device, /*apply=*/true, &untold);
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

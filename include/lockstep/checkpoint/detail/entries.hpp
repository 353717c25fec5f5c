// How each kind of object is written to a checkpoint and read from one.
#pragma once

#include <lockstep/checkpoint/detail/json_reader.hpp>
#include <lockstep/checkpoint/detail/json_writer.hpp>
#include <lockstep/checkpoint/detail/module_flags.hpp>
#include <lockstep/checkpoint/detail/module_options.hpp>
#include <lockstep/checkpoint/detail/optimizer_state.hpp>
#include <lockstep/checkpoint/detail/registry.hpp>
#include <lockstep/checkpoint/detail/weight_match.hpp>
#include <lockstep/comm/group.hpp>
#include <lockstep/core/detail/crc32c.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/text.hpp>
#include <lockstep/core/detail/weak_index.hpp>
#include <lockstep/core/seed.hpp>
#include <lockstep/model/model_ref.hpp>
#include <lockstep/model/optimizers.hpp>
#include <lockstep/random/detail/generators.hpp>
#include <lockstep/random/seed.hpp>
#include <lockstep/train/detail/model_optimizers.hpp>
#include <lockstep/train/detail/update_settings.hpp>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// One name in a checkpoint. Its common state is saved once. Its own state is compared between the ranks, and
/// is saved for each if it differs.
class StateEntry {
 public:
  explicit StateEntry(std::string name) : name_(std::move(name)) {}
  virtual ~StateEntry() = default;

  const std::string& name() const { return name_; }

  /// Collective. Notes what the program asks for, before any restore changes it.
  virtual void note_start() {}

  virtual void write_common(const JsonWriter& /*writer*/) {}
  virtual void read_common(const JsonReader& /*reader*/) {}
  virtual void write_own(const JsonWriter& /*writer*/) {}
  virtual void read_own(const JsonReader& /*reader*/) {}
  virtual void write_compared(const JsonWriter& writer) { write_own(writer); }

  /// True if each rank writes fields of the common state, and a checkpoint has those of all.
  virtual bool is_distributed() { return false; }

  /// True if a checkpoint of that format need not have this entry.
  virtual bool may_be_absent(int /*format*/) const { return false; }

 private:
  std::string name_;
};

class ObjectEntry final : public StateEntry {
 public:
  ObjectEntry(std::string name, StateAccess object, bool restored_last)
      : StateEntry(std::move(name)), object_(object), restored_last_(restored_last) {}

  bool is_restored_last() const { return restored_last_; }

  void write_own(const JsonWriter& writer) override {
    object_.write(writer);
    writer.pack_if_large();
  }
  void read_own(const JsonReader& reader) override { object_.read(reader.unpacked()); }

 private:
  StateAccess object_;
  bool restored_last_;
};

class PartsEntry final : public StateEntry {
 public:
  PartsEntry(std::string name, std::int64_t count, std::int64_t first, std::vector<StateAccess> own,
             PartsOf kind, std::span<std::int64_t> draws)
      : StateEntry(std::move(name)),
        count_(count),
        first_(first),
        own_(std::move(own)),
        kind_(kind),
        draws_(draws) {}

  bool is_distributed() override { return true; }

  void write_common(const JsonWriter& writer) override {
    writer.field(counted()).integer(count_);
    for (auto index = first_; const auto& part : own_) {
      const auto node = writer.field(std::to_string(index++));
      part.write(node);
      node.pack_if_large();
    }
    for (auto index = first_; const auto draws : draws_) {
      if (const auto field = draws_field(index++); draws > 0) writer.field(field).integer(draws);
    }
  }

  void read_common(const JsonReader& reader) override {
    const auto saved = reader.field(counted()).integer(1, max_count);
    require(saved == count_, "{} was saved for {} {}, and here there are {}{}", name(), saved, counted(),
            count_, kind_ == PartsOf::ranks ? " (state that add_parts holds resumes on any number)" : "");
    for (auto index = first_; const auto& part : own_)
      part.read(reader.field(std::to_string(index++)).unpacked());
    for (auto index = first_; auto& draws : draws_) {
      const auto field = draws_field(index++);
      const auto count = reader.has(field) ? reader.field(field).integer(0, max_count) : 0;
      if (reader.applies()) draws = count;
    }
  }

 private:
  static std::string draws_field(std::int64_t index) { return std::to_string(index) + ".draws"; }
  const char* counted() const { return kind_ == PartsOf::ranks ? "ranks" : "parts"; }

  std::int64_t count_;
  std::int64_t first_;
  std::vector<StateAccess> own_;
  PartsOf kind_;
  std::span<std::int64_t> draws_;
};

class ModelEntry final : public StateEntry {
 public:
  struct Options {
    bool replicas_are_equal = false;  ///< True if a Run keeps the weights equal on all ranks.
    bool omit_frozen = false;
    bool is_implied = false;  ///< True if the program has added only the model's optimizers.
  };

  ModelEntry(const std::string& name, ModelRef model, Options options)
      : StateEntry(name), model_(std::move(model)), how_(options), flags_(*model_), options_(name, *model_) {
    note_settings();
  }

  const ModelRef& model() const { return model_; }
  ModuleFlags& flags() { return flags_; }
  ModuleOptions& options() { return options_; }
  bool may_be_absent(int format) const override { return how_.is_implied && format < 2; }

  void note_start() override {
    flags_.note_start();
    note_settings();
    // Only what the program has at its start can be had again at a resume.
    if (how_.omit_frozen) frozen_at_start_ = frozen_digests(*model_);
  }

  /// The DataParallels that train the model or its modules, under those names.
  std::map<std::string, ParallelSettings> trainers() const {
    std::map<std::string, ParallelSettings> all;
    for (const auto& [path, part] : named_parts(*model_)) {
      if (const auto found = WeakIndex<ParallelSettings>::find(part))
        all[path.empty() ? name() : name() + '.' + path] = *found;
    }
    return all;
  }

  /// What the program starts with that decides the result, and shows in no weight's shape.
  const NamedTexts& settings() const { return settings_; }

  void write_common(const JsonWriter& writer) override {
    if (how_.replicas_are_equal) write_weights(writer);
    options_.write(writer);
  }

  void read_common(const JsonReader& reader) override {
    if (how_.replicas_are_equal) reader.restore_weights(*model_);
    options_.read(reader);
  }

  void write_own(const JsonWriter& writer) override {
    if (!how_.replicas_are_equal) write_weights(writer);
    flags_.write(writer);
    const auto& state = own_state_of(model_);
    if (state.object == nullptr) return;
    const auto node = writer.field(module_state_field);
    state.write(node);
    node.pack_if_large();
  }

  void read_own(const JsonReader& reader) override {
    if (!how_.replicas_are_equal) reader.restore_weights(*model_);
    flags_.read(reader);
    const auto& state = own_state_of(model_);
    const bool saved = reader.has(module_state_field), wanted = state.object != nullptr;
    if (saved && wanted) state.read(reader.field(module_state_field).unpacked());
    if (saved == wanted || !reader.applies()) return;
    auto text = ResumeChanges::describe(name() + "/the state()", saved ? "present" : "absent",
                                        saved ? "absent" : "present");
    // The first release did not save it.
    wanted&& reader.format() < 2 ? reader.changes().add_notice(std::move(text))
                                 : reader.changes().add(name(), std::move(text));
  }

 private:
  void note_settings() {
    options_.note_start();
    std::vector<std::string> frozen;
    for (const auto& [path, tensor] : distinct(model_->named_parameters())) {
      if (!tensor.requires_grad()) frozen.push_back(path);
    }
    auto& all = settings_ = options_.settings();
    all.emplace_back(name() + "/frozen", fmt::format("[{}]", first_few(frozen)));
    if (const auto names = fmt::format("{}", fmt::join(frozen, ", ")); names != first_few(frozen))
      all.emplace_back(name() + " (a checksum)/frozen",
                       fmt::format("{:08x}", crc32c(names.data(), names.size())));
    if (how_.replicas_are_equal)
      all.emplace_back(name() + "/summed", fmt::format("{}", model_.buffer_options().summed));
    for (const auto& [trained, parallel] : trainers()) {
      for (const auto& [option, value] : parallel.deciding)
        all.emplace_back(fmt::format("{}/{}", trained, option), value);
    }
  }

  void write_weights(const JsonWriter& writer) const {
    WeightDigests unchanged;
    if (how_.omit_frozen && writer.writes_checkpoint())
      std::ranges::set_intersection(frozen_digests(*model_), frozen_at_start_,
                                    std::inserter(unchanged, unchanged.end()));
    writer.weights_without(*model_, unchanged);
  }

  ModelRef model_;
  Options how_;
  ModuleFlags flags_;
  ModuleOptions options_;
  NamedTexts settings_;
  WeightDigests frozen_at_start_;
};

class OptimizersEntry final : public StateEntry {
 public:
  OptimizersEntry(std::string name, ModelRef model, Optimizers optimizers, const Group& group)
      : StateEntry(std::move(name)),
        model_(std::move(model)),
        optimizers_(std::move(optimizers)),
        layout_(group.layout()) {
    named();
  }

  const ModelRef& model() const { return model_; }
  const Optimizers& optimizers() const { return optimizers_; }

  void note_start() override {
    asked_.clear();
    named();
  }

  bool is_distributed() override {
    return std::ranges::any_of(optimizers_, [&](const auto* optimizer) {
      const auto stepper = stepper_of(optimizer);
      if (!stepper || !stepper->is_sharded()) return false;
      require<UsageError>(stepper->ranks() == layout_.world_size,
                          "Checkpointer: '{}' is sharded among {} ranks, but this group has {}; give it the "
                          "group that trains",
                          name(), stepper->ranks(), layout_.world_size);
      return true;
    });
  }

  void write_common(const JsonWriter& writer) override {
    if (is_kept_alike()) write(writer);
  }
  void read_common(const JsonReader& reader) override {
    if (is_kept_alike()) read(reader);
  }
  void write_own(const JsonWriter& writer) override {
    if (!is_kept_alike()) write(writer);
  }
  void read_own(const JsonReader& reader) override {
    if (!is_kept_alike()) read(reader);
  }
  void write_compared(const JsonWriter& writer) override {
    if (is_kept_alike()) return;
    for (std::size_t index = 0; const auto& optimizer : named())
      optimizer.write_compared(writer.item(index++));
  }

  /// The least that the optimizers' first step will add to a checkpoint.
  std::int64_t bytes_to_come() {
    std::int64_t bytes = 0;
    for (const auto& optimizer : named()) bytes += optimizer.bytes_to_come();
    return bytes;
  }

 private:
  /// True if lockstep steps the optimizers, and so with the same gradients on all ranks.
  bool is_kept_alike() { return stepper_of(*optimizers_.begin()) != nullptr; }

  /// Held, since the last save may come after the end of a DataParallel.
  std::shared_ptr<ModelOptimizers> stepper_of(const torch::optim::Optimizer* optimizer) {
    if (auto current = WeakIndex<ModelOptimizers>::find(optimizer)) {
      current->note_saved();
      steppers_[optimizer] = std::move(current);
    }
    return steppers_[optimizer];
  }

  /// Made anew for each use, as an optimizer may gain groups.
  std::vector<NamedOptimizer> named() {
    std::vector<NamedOptimizer> all;
    for (auto* optimizer : optimizers_)
      all.emplace_back(*model_, *optimizer, name(), asked_[optimizer], stepper_of(optimizer), layout_.rank);
    return all;
  }

  void write(const JsonWriter& writer) {
    if (writer.walk() == Walk::survey) return;
    for (std::size_t index = 0; const auto& optimizer : named()) optimizer.write(writer.item(index++));
  }

  void read(const JsonReader& reader) {
    const auto all = named();
    reader.require_item_count(all.size());
    // A Run names the entry "model/optimizer".
    const auto subject = name().ends_with("/optimizer") ? name().substr(0, name().rfind('/')) : name();
    for (std::size_t index = 0; index < all.size(); ++index)
      all[index].read(reader.item(index),
                      all.size() > 1 ? fmt::format("optimizer {} of {}", index, subject) : subject);
  }

  ModelRef model_;
  Optimizers optimizers_;
  Layout layout_;
  std::map<const void*, std::vector<GroupOptions>> asked_;
  std::map<const void*, std::shared_ptr<ModelOptimizers>> steppers_;
};

/// The default generators, for a loop in which no Run keys them.
class GeneratorsEntry final : public StateEntry {
 public:
  static constexpr const char* entry_name = ".generators";

  explicit GeneratorsEntry(Group group) : StateEntry(entry_name), group_(std::move(group)) {}

  bool may_be_absent(int /*format*/) const override { return true; }

  void note_start() override {
    const auto own = checksum();
    started_like_main_ = group_.broadcast(own) == own;
  }
  bool started_like_main() const { return started_like_main_; }

  void write_own(const JsonWriter& writer) override {
    writer.field("cpu").generator(default_generator(at::kCPU));
    if (!group_.device().is_cpu()) writer.field("device").generator(default_generator(group_.device()));
  }

  void read_own(const JsonReader& reader) override {
    auto generator = default_generator(at::kCPU);
    reader.field("cpu").restore_generator(generator);
    if (group_.device().is_cpu() || !reader.has("device")) return;
    generator = default_generator(group_.device());
    reader.field("device").restore_generator(generator);
  }

  /// For a rank that has been given the main rank's, and must draw other numbers.
  void branch_off() const {
    rekey_default_generators(derive_seed(checksum(), Purpose::rank, group_.rank()), group_.device());
  }

 private:
  std::uint32_t checksum() const {
    const auto state = generator_state(group_.device());
    const auto text = state.cpu + state.on_device;
    return crc32c(text.data(), text.size());
  }

  Group group_;
  bool started_like_main_ = true;
};

}  // namespace lockstep::detail

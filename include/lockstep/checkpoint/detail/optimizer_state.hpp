#pragma once

#include <lockstep/checkpoint/detail/json_reader.hpp>
#include <lockstep/checkpoint/detail/json_writer.hpp>
#include <lockstep/checkpoint/detail/safetensors_io.hpp>
#include <lockstep/checkpoint/safetensors_contents.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/resume_changes.hpp>
#include <lockstep/core/detail/text.hpp>
#include <lockstep/model/detail/modules.hpp>
#include <lockstep/model/detail/state_visitor.hpp>
#include <lockstep/train/detail/model_optimizers.hpp>
#include <lockstep/train/detail/optimizer_fields.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/zeros_like.h>
#include <c10/util/Exception.h>
#include <fmt/format.h>
#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>
#include <torch/serialize/archive.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>
#include <type_traits>
#include <typeinfo>
#include <utility>
#include <vector>

namespace lockstep::detail {

inline void write_fields(const JsonWriter& writer, const OptimizerFields& fields) {
  for (const auto& [name, number] : fields.numbers) writer.field(name).number(*number);
  for (const auto& [name, flag] : fields.flags) writer.field(name).boolean(*flag);
  for (const auto& [name, tensor] : fields.tensors) writer.field(name).values(*tensor);
  if (fields.step != nullptr) writer.field("step").integer(*fields.step);
}

/// The options of one parameter group, by name. A flag is 0 or 1.
using GroupOptions = std::map<std::string, double>;

/// With no `kind`, only the rate is known, and only if the options override `get_lr`.
inline GroupOptions options_of(torch::optim::OptimizerOptions& options, const OptimizerKind* kind) {
  GroupOptions values;
  if (kind != nullptr) {
    const auto fields = kind->option_fields(options);
    for (const auto& [name, number] : fields.numbers) values[name] = *number;
    for (const auto& [name, flag] : fields.flags) values[name] = *flag ? 1 : 0;
    return values;
  }
  try {
    return {{"lr", options.get_lr()}};
  } catch (const c10::Error&) {
    return {};
  }
}

inline void set_options(torch::optim::OptimizerOptions& options, const OptimizerKind* kind,
                        const GroupOptions& values) {
  if (kind != nullptr) {
    const auto fields = kind->option_fields(options);
    for (const auto& [name, number] : fields.numbers) *number = values.at(name);
    for (const auto& [name, flag] : fields.flags) *flag = values.at(name) != 0;
  } else if (values.contains("lr") && options_of(options, kind) != values) {
    options.set_lr(values.at("lr"));
  }
}

/// The options that a group has, and those that the program `asked` for at its start.
inline void write_options(const JsonWriter& writer, torch::optim::OptimizerOptions& options,
                          const OptimizerKind* kind, GroupOptions asked) {
  if (kind != nullptr) {
    write_fields(writer, kind->option_fields(options));
  } else {
    for (const auto& [name, value] : options_of(options, kind)) writer.field(name).number(value);
  }
  write_state(writer.field("asked"), asked);
}

inline GroupOptions saved_options(const JsonReader& reader, torch::optim::OptimizerOptions& options,
                                  const OptimizerKind* kind) {
  GroupOptions values;
  if (kind != nullptr) {
    const auto fields = kind->option_fields(options);
    for (const auto& [name, number] : fields.numbers) values[name] = reader.field(name).number();
    for (const auto& [name, flag] : fields.flags) values[name] = reader.field(name).boolean() ? 1 : 0;
  } else if (reader.has("lr")) {
    values["lr"] = reader.field("lr").number();
  }
  return values;
}

/// Gives a group its saved options, but for those that the program now asks for otherwise. Requests are
/// compared with requests, since options may have changed during the run. `subject` names the group.
inline void read_options(const JsonReader& reader, torch::optim::OptimizerOptions& options,
                         const OptimizerKind* kind, const GroupOptions& asked, const std::string& subject,
                         const void* optimizer) {
  auto values = saved_options(reader, options, kind);
  const bool has_requests = reader.has("asked");
  const auto asked_before = has_requests ? read_new_state<GroupOptions>(reader.field("asked")) : values;
  if (!reader.applies()) return;
  for (const auto& [name, value] : asked) {
    // The first release saved no requests, so its options can be compared with nothing.
    if (!asked_before.contains(name) || (!has_requests && !reader.changes().allows(name))) continue;
    if (reader.changes().compare(fmt::format("{}/{}", subject, name), fmt::to_string(asked_before.at(name)),
                                 fmt::to_string(value), optimizer))
      values[name] = value;
  }
  set_options(options, kind, values);
}

/// Saves and restores an optimizer by the names that a module gives its parameters. One that is not
/// LibTorch's own may keep anything, so it also goes through its save and load.
class NamedOptimizer {
 public:
  /// `asked` is what the program asked for at its start, by group. It is filled for groups that are new.
  /// `stepped_by` is null if the program steps it.
  NamedOptimizer(const torch::nn::Module& module, torch::optim::Optimizer& optimizer, std::string_view name,
                 std::vector<GroupOptions>& asked, std::shared_ptr<ModelOptimizers> stepped_by, int rank)
      : optimizer_(optimizer),
        stepped_by_(std::move(stepped_by)),
        rank_(rank),
        asked_(asked),
        kind_(kind_of(optimizer)),
        stock_(is_stock(optimizer, kind_)) {
    std::map<const void*, std::string> names;
    for (const auto& [key, tensor] : state_dict(module)) names.emplace(tensor.unsafeGetTensorImpl(), key);
    for (auto& group : optimizer.param_groups()) {
      if (asked.size() == groups_.size()) asked.push_back(options_of(group.options(), kind_));
      auto& members = groups_.emplace_back();
      for (const auto& parameter : group.params()) {
        const auto found = names.find(parameter.unsafeGetTensorImpl());
        if (found == names.end()) {
          fail(
              "Checkpointer: the optimizer of '{}' has a parameter, {}, that its module lacks; register it "
              "there",
              name, dtype_and_shape(parameter));
        }
        members.push_back(found->second);
        parameters_.emplace(found->second, parameter);
      }
    }
  }

  /// The bytes of the moments that the first step is sure to make.
  std::int64_t bytes_to_come() const {
    if (!stock_ || !optimizer_.state().empty()) return 0;
    const std::string_view kind = kind_->name;
    std::int64_t bytes = 0;
    for (std::size_t i = 0; i < groups_.size(); ++i) {
      const int moments = kind.starts_with("Adam")
                              ? 2
                              : (kind == "RMSprop") + (options_of(options(i), kind_)["momentum"] != 0);
      for (const auto& parameter : optimizer_.param_groups()[i].params())
        bytes += parameter.requires_grad() ? moments * parameter.numel() * parameter.element_size() : 0;
    }
    return bytes;
  }

  /// Writes what ranks compare, to learn whether they hold the same optimizer. An archive has addresses in
  /// it, so the parameters stand for that.
  void write_compared(const JsonWriter& writer) const {
    if (stock_) return write(writer);
    for (const auto& [name, parameter] : parameters_) writer.field(name).values(parameter);
  }

  void write(const JsonWriter& writer) const {
    writer.field("kind").text(kind_name());
    const auto groups = writer.field("groups");
    groups.begin_items();
    for (std::size_t i = 0; i < groups_.size(); ++i) write_group(groups.item(i), i);
    const auto states = writer.field("state");
    states.begin_fields();
    bool all_named = true;
    for (const auto& [name, parameter] : parameters_) {
      const auto found = optimizer_.state().find(parameter.unsafeGetTensorImpl());
      if (found == optimizer_.state().end() || !found->second) continue;
      const auto state = states.field(name);  // Stays null if only the archive can hold it.
      const bool named = is_nameable(*found->second, parameter);
      if (named) write_fields(state, kind_->state_fields(*found->second));
      all_named = all_named && named;
    }
    if (!stock_)
      write_archive(
          is_sharded() ? writer.field("archives").field(std::to_string(rank_)) : writer.field("archive"),
          all_named);
    std::optional<JsonWriter> masters;
    for (const auto& [name, parameter] : parameters_) {
      if (!needs_master(parameter) || !stepped_by_->master_of(parameter).defined()) continue;
      if (!masters) masters = writer.field("masters");
      masters->field(name).values(stepped_by_->master_of(parameter));
    }
  }

  /// `subject` is what messages call this optimizer.
  void read(const JsonReader& reader, const std::string& subject) const {
    const auto kind = reader.field("kind");
    if (kind.text() != kind_name()) kind.mismatch(kind.text(), kind_name());
    const auto groups = reader.field("groups");
    groups.require_item_count(groups_.size());
    for (std::size_t i = 0; i < groups_.size(); ++i) require_members(groups.item(i).field("parameters"), i);
    if (!stock_) read_archives(reader);
    read_masters(reader, subject);
    for (std::size_t i = 0; i < groups_.size(); ++i) {
      read_options(groups.item(i), options(i), kind_, asked_[i],
                   groups_.size() > 1 ? fmt::format("group {} of {}", i, subject) : subject, &optimizer_);
    }
    read_states(reader.field("state"));
    if (reader.applies() && stock_) add_missing_moments();
  }

 private:
  bool is_sharded() const { return stepped_by_ && stepped_by_->is_sharded(); }
  bool keeps_state_of(const at::Tensor& parameter) const {
    return !stepped_by_ || stepped_by_->keeps_state_of(parameter);
  }
  bool needs_master(const at::Tensor& parameter) const {
    return stepped_by_ && stepped_by_->needs_master(parameter);
  }

  torch::optim::OptimizerOptions& options(std::size_t group) const {
    return optimizer_.param_groups().at(group).options();
  }

  std::string kind_name() const {
    if (kind_ == nullptr) return "custom";
    return std::string(stock_ ? "" : "custom ") + kind_->name;
  }

  bool is_nameable(torch::optim::OptimizerParamState& state, const at::Tensor& parameter) const {
    if (kind_ == nullptr || typeid(state) != *kind_->state_type) return false;
    for (const auto& [name, tensor] : kind_->state_fields(state).tensors) {
      if (!stock_ && tensor->defined() && !fits(*tensor, parameter)) return false;
    }
    return true;
  }

  bool fits(const at::Tensor& state, const at::Tensor& parameter) const {
    return state.sizes() == parameter.sizes() &&
           (state.dtype() == parameter.dtype() ||
            (needs_master(parameter) && state.scalar_type() == at::kFloat));
  }

  at::Tensor read_like(const JsonReader& reader, const at::Tensor& parameter) const {
    const auto saved = reader.tensor();
    if (!saved.defined()) return {};
    const bool had_master = saved.scalar_type() == at::kFloat && parameter.element_size() == 2;
    if (!fits(saved, parameter) && !(had_master && saved.sizes() == parameter.sizes()))
      reader.mismatch(dtype_and_shape(saved), dtype_and_shape(parameter));
    if (!reader.applies() || !keeps_state_of(parameter)) return {};
    auto values = reader.values(saved);
    const auto type = state_type(parameter);
    if (parameter.is_cpu() && values.strides() == parameter.strides() && values.scalar_type() == type)
      return values;
    return at::empty_like(parameter.detach(), type).copy_(values);
  }

  at::ScalarType state_type(const at::Tensor& parameter) const {
    return needs_master(parameter) ? at::kFloat : parameter.scalar_type();
  }

  void read_masters(const JsonReader& reader, const std::string& subject) const {
    const auto saved = reader.has("masters") ? std::optional(reader.field("masters")) : std::nullopt;
    bool drops_some = false;
    for (const auto& [name, parameter] : parameters_) {
      const bool is_saved = saved && saved->has(name);
      drops_some |= is_saved && !needs_master(parameter);
      if (!needs_master(parameter)) continue;
      const auto master = is_saved ? read_like(saved->field(name), parameter) : at::Tensor();
      if (reader.applies()) stepped_by_->master_of(parameter) = master;
    }
    if (drops_some && reader.applies())
      reader.changes().compare(subject + "/master_weights", "true", "false");
  }

  /// Each rank that had a shard wrote an archive. This one keeps its own parameters' state from each.
  void read_archives(const JsonReader& reader) const {
    if (!reader.has("archives")) return read_archive(reader.field("archive"));
    const auto archives = reader.field("archives");
    std::remove_reference_t<decltype(optimizer_.state())> kept;
    for (const auto& rank : archives.field_names()) {
      if (reader.applies()) optimizer_.state().clear();
      read_archive(archives.field(rank));
      if (!reader.applies()) continue;
      for (const auto& [name, parameter] : parameters_) {
        const auto found = optimizer_.state().find(parameter.unsafeGetTensorImpl());
        if (found != optimizer_.state().end() && keeps_state_of(parameter))
          kept[found->first] = std::move(found->second);
      }
    }
    if (reader.applies()) optimizer_.state() = std::move(kept);
  }

  void write_group(const JsonWriter& writer, std::size_t index) const {
    const auto members = writer.field("parameters");
    members.begin_items();
    for (std::size_t i = 0; i < groups_[index].size(); ++i) members.item(i).text(groups_[index][i]);
    write_options(writer, options(index), kind_, asked_[index]);
  }

  void write_archive(const JsonWriter& writer, bool may_be_empty) const {
    torch::serialize::OutputArchive archive;
    optimizer_.save(archive);
    std::ostringstream stream;
    archive.save_to(stream);
    const auto bytes = std::move(stream).str();
    if (constexpr std::size_t over_empty_size = 4096; !may_be_empty && bytes.size() < over_empty_size) {
      torch::serialize::InputArchive written;
      written.load_from(bytes.data(), bytes.size());
      require(!written.keys().empty(),
              "Checkpointer: {} would be empty, though its optimizer has state; override save and load",
              writer.path());
    }
    writer.numbers(bytes.data(), bytes.size(), at::kByte);
  }

  /// An archive matches parameters by position, so there the order counts too.
  void require_members(const JsonReader& reader, std::size_t index) const {
    std::vector<std::string> saved(reader.item_count());
    for (std::size_t i = 0; i < saved.size(); ++i) saved[i] = reader.item(i).text();
    auto current = groups_[index];
    for (auto* names : {&saved, &current}) {
      if (!stock_) break;
      std::sort(names->begin(), names->end());
      names->erase(std::unique(names->begin(), names->end()), names->end());
    }
    if (saved == current) return;
    const auto [a, b] = std::mismatch(saved.begin(), saved.end(), current.begin(), current.end());
    const auto* same = a == saved.begin() ? "" : "..., ";
    reader.mismatch(fmt::format("[{}{}]", same, first_few({a, saved.end()})),
                    fmt::format("[{}{}]", same, first_few({b, current.end()})));
  }

  void read_archive(const JsonReader& reader) const {
    reader.expect(reader.tensor().defined(), "an archive");
    if (!reader.applies()) return;
    const auto bytes = reader.values(reader.tensor());
    torch::serialize::InputArchive archive;
    archive.load_from(static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes(),
                      parameters_.empty() ? at::kCPU : parameters_.begin()->second.device());
    optimizer_.load(archive);
  }

  void read_states(const JsonReader& reader) const {
    for (const auto& name : reader.field_names()) {
      if (!parameters_.contains(name)) reader.field(name).mismatch("present", "absent");
    }
    for (const auto& [name, parameter] : parameters_) {
      if (!reader.has(name)) {
        if (reader.applies()) optimizer_.state().erase(parameter.unsafeGetTensorImpl());
      } else if (const auto saved = reader.field(name); kind_ != nullptr && (stock_ || !saved.is_null())) {
        auto state = read_parameter_state(saved, parameter);
        if (reader.applies()) optimizer_.state()[parameter.unsafeGetTensorImpl()] = std::move(state);
      }
      if (reader.applies() && !keeps_state_of(parameter))
        optimizer_.state().erase(parameter.unsafeGetTensorImpl());
    }
  }

  std::unique_ptr<torch::optim::OptimizerParamState> read_parameter_state(const JsonReader& reader,
                                                                          const at::Tensor& parameter) const {
    auto state = kind_->new_state();
    const auto fields = kind_->state_fields(*state);
    if (fields.step != nullptr) {
      *fields.step = reader.field("step").integer(0, std::numeric_limits<std::int64_t>::max() / 2);
    }
    for (const auto& [name, tensor] : fields.tensors) *tensor = read_like(reader.field(name), parameter);
    return state;
  }

  /// LibTorch makes these moments only at a parameter's first step, and their option may be new.
  void add_missing_moments() const {
    const std::map<std::string_view, std::string> option_of_moment{
        {"max_exp_avg_sq", "amsgrad"}, {"grad_avg", "centered"}, {"momentum_buffer", "momentum"}};
    for (auto& group : optimizer_.param_groups()) {
      auto values = options_of(group.options(), kind_);
      for (const auto& parameter : group.params()) {
        const auto found = optimizer_.state().find(parameter.unsafeGetTensorImpl());
        if (found == optimizer_.state().end()) continue;
        for (const auto& [name, moment] : kind_->state_fields(*found->second).tensors) {
          const auto option = option_of_moment.find(name);
          if (!moment->defined() && option != option_of_moment.end() && values[option->second] != 0)
            *moment = at::zeros_like(parameter.detach(), state_type(parameter));
        }
      }
    }
  }

  torch::optim::Optimizer& optimizer_;
  std::shared_ptr<ModelOptimizers> stepped_by_;
  int rank_;
  std::vector<GroupOptions>& asked_;
  const OptimizerKind* kind_;
  bool stock_;
  std::vector<std::vector<std::string>> groups_;
  NamedTensors parameters_;
};

}  // namespace lockstep::detail

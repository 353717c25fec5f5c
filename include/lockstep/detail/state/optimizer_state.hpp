#pragma once

#include <lockstep/checkpoint/safetensors_contents.hpp>
#include <lockstep/detail/base/lists.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/formats/safetensors_io.hpp>
#include <lockstep/detail/state/optimizer_fields.hpp>
#include <lockstep/detail/state/state_io.hpp>
#include <lockstep/detail/state/weight_match.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_like.h>
#include <c10/util/Exception.h>
#include <fmt/format.h>
#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>
#include <torch/serialize/archive.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>
#include <typeinfo>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// Saves and restores an optimizer by the names that a module gives its parameters. One that is not
/// LibTorch's own may keep anything, so it also goes through its save and load.
class NamedOptimizer {
 public:
  NamedOptimizer(const torch::nn::Module& module, torch::optim::Optimizer& optimizer, std::string_view name)
      : optimizer_(optimizer), kind_(kind_of(optimizer)), stock_(is_stock(optimizer, kind_)) {
    std::map<const void*, std::string> names;
    for (const auto& [key, tensor] : state_dict(module)) names.emplace(tensor.unsafeGetTensorImpl(), key);
    for (const auto& group : optimizer.param_groups()) {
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

  void write(const StateWriter& writer) const {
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
    if (!stock_) write_archive(writer.field("archive"), all_named);
  }

  void read(const StateReader& reader) const {
    const auto kind = reader.field("kind");
    if (kind.text() != kind_name()) kind.mismatch(kind.text(), kind_name());
    const auto groups = reader.field("groups");
    groups.require_item_count(groups_.size());
    for (std::size_t i = 0; i < groups_.size(); ++i) require_members(groups.item(i).field("parameters"), i);
    if (!stock_) read_archive(reader.field("archive"));
    for (std::size_t i = 0; i < groups_.size(); ++i) read_options(groups.item(i), i);
    read_states(reader.field("state"));
  }

 private:
  std::string kind_name() const {
    if (kind_ == nullptr) return "custom";
    return std::string(stock_ ? "" : "custom ") + kind_->name;
  }

  bool is_nameable(torch::optim::OptimizerParamState& state, const at::Tensor& parameter) const {
    if (kind_ == nullptr || typeid(state) != *kind_->state_type) return false;
    for (const auto& [name, tensor] : kind_->state_fields(state).tensors) {
      if (!stock_ && tensor->defined() && !same_dtype_and_shape(*tensor, parameter)) return false;
    }
    return true;
  }

  static bool same_dtype_and_shape(const at::Tensor& a, const at::Tensor& b) {
    return a.dtype() == b.dtype() && a.sizes() == b.sizes();
  }

  static std::optional<double> rate_of(const torch::optim::OptimizerOptions& options) {
    try {
      return options.get_lr();
    } catch (const c10::Error&) {
      return std::nullopt;  // The options do not override get_lr.
    }
  }

  static void write_fields(const StateWriter& writer, const OptimizerFields& fields) {
    for (const auto& [name, number] : fields.numbers) writer.field(name).number(*number);
    for (const auto& [name, flag] : fields.flags) writer.field(name).boolean(*flag);
    for (const auto& [name, tensor] : fields.tensors) writer.field(name).tensor(*tensor);
    if (fields.step != nullptr) writer.field("step").integer(*fields.step);
  }

  void write_group(const StateWriter& writer, std::size_t index) const {
    const auto members = writer.field("parameters");
    members.begin_items();
    for (std::size_t i = 0; i < groups_[index].size(); ++i) members.item(i).text(groups_[index][i]);
    auto& options = optimizer_.param_groups()[index].options();
    if (kind_ != nullptr) {
      write_fields(writer, kind_->option_fields(options));
    } else if (const auto rate = rate_of(options)) {
      writer.field("lr").number(*rate);
    }
  }

  void write_archive(const StateWriter& writer, bool may_be_empty) const {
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
    const auto tensor = at::empty({std::ssize(bytes)}, at::kByte);
    std::memcpy(tensor.mutable_data_ptr(), bytes.data(), bytes.size());
    writer.tensor(tensor);
  }

  /// An archive matches parameters by position, so there the order counts too.
  void require_members(const StateReader& reader, std::size_t index) const {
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

  void read_archive(const StateReader& reader) const {
    const auto bytes = reader.tensor();
    reader.expect(bytes.defined(), "an archive");
    if (!reader.applies()) return;
    torch::serialize::InputArchive archive;
    archive.load_from(static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes(),
                      parameters_.empty() ? at::kCPU : parameters_.begin()->second.device());
    optimizer_.load(archive);
  }

  void read_options(const StateReader& reader, std::size_t index) const {
    auto& group = optimizer_.param_groups().at(index);
    const auto copy = kind_ != nullptr && !reader.applies() ? group.options().clone() : nullptr;
    auto& options = copy ? *copy : group.options();
    if (kind_ != nullptr) {
      const auto fields = kind_->option_fields(options);
      for (const auto& [name, number] : fields.numbers) *number = reader.field(name).number();
      for (const auto& [name, flag] : fields.flags) *flag = reader.field(name).boolean();
    } else if (reader.has("lr")) {
      const auto rate = reader.field("lr").number();
      if (reader.applies() && rate_of(options) != rate) options.set_lr(rate);
    }
  }

  void read_states(const StateReader& reader) const {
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
    }
  }

  std::unique_ptr<torch::optim::OptimizerParamState> read_parameter_state(const StateReader& reader,
                                                                          const at::Tensor& parameter) const {
    auto state = kind_->new_state();
    const auto fields = kind_->state_fields(*state);
    if (fields.step != nullptr) {
      *fields.step = reader.field("step").integer(0, std::numeric_limits<std::int64_t>::max() / 2);
    }
    for (const auto& [name, tensor] : fields.tensors) {
      const auto field = reader.field(name);
      const auto saved = field.tensor();
      if (!saved.defined()) continue;
      if (!same_dtype_and_shape(saved, parameter))
        field.mismatch(dtype_and_shape(saved), dtype_and_shape(parameter));
      if (reader.applies()) *tensor = at::empty_like(parameter.detach()).copy_(saved);
    }
    return state;
  }

  torch::optim::Optimizer& optimizer_;
  const OptimizerKind* kind_;
  bool stock_;
  std::vector<std::vector<std::string>> groups_;
  NamedTensors parameters_;
};

}  // namespace lockstep::detail

#pragma once

#include <lockstep/checkpoint/detail/json_state.hpp>
#include <lockstep/checkpoint/detail/safetensors_io.hpp>
#include <lockstep/core/detail/json.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/model/detail/state_visitor.hpp>

#include <ATen/core/Tensor.h>
#include <c10/core/Device.h>
#include <fmt/format.h>
#include <nlohmann/json.hpp>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace lockstep::detail {

LOCKSTEP_INLINE StateWriter::StateWriter(SavedState& state, bool copy_tensors)
    : state_(&state), node_(&state.objects), copy_tensors_(copy_tensors) {}

LOCKSTEP_INLINE StateWriter StateWriter::field(std::string_view name) const {
  const std::string key(name);
  require_utf8_name(key, "Checkpointer");
  require(!node_->contains(key), "Checkpointer: {} has two fields named '{}'; rename one", path_, name);
  return at((*node_)[key], state_path(path_, name));
}

LOCKSTEP_INLINE StateWriter StateWriter::section(const char* name) const { return at((*node_)[name], path_); }

LOCKSTEP_INLINE StateWriter StateWriter::item(std::size_t index) const {
  return at((*node_)[index], fmt::format("{}/{}", path_, index));
}

LOCKSTEP_INLINE void StateWriter::begin_fields() const { *node_ = Json::object(); }

LOCKSTEP_INLINE void StateWriter::begin_items() const { *node_ = Json::array(); }

LOCKSTEP_INLINE void StateWriter::boolean(bool value) const { *node_ = value; }

LOCKSTEP_INLINE void StateWriter::integer(std::int64_t value) const { *node_ = value; }

LOCKSTEP_INLINE void StateWriter::natural(std::uint64_t value) const { *node_ = value; }

LOCKSTEP_INLINE void StateWriter::number(double value) const { *node_ = number_to_json(value); }

LOCKSTEP_INLINE void StateWriter::text(const std::string& value) const { *node_ = text_to_json(value); }

LOCKSTEP_INLINE void StateWriter::tensor(const at::Tensor& value) const {
  if (!value.defined()) return;
  const bool queued = state_->copies_are_pinned && !value.is_cpu();
  state_->file.tensors[path_] = copy_tensors_ ? host_copy(value, queued) : value;
  if (copy_tensors_ && queued) state_->copying_from.insert(value.device());
  tensor_at(path_);
  if (!value.is_cpu()) (*node_)["on_device"] = true;
}

LOCKSTEP_INLINE void StateWriter::weight(const at::Tensor& value) const {
  auto writer = *this;
  writer.copy_tensors_ = copy_tensors_ && !state_->shares_weights;
  writer.tensor(value);
}

LOCKSTEP_INLINE void StateWriter::tensor_at(const std::string& path) const { (*node_)["tensor"] = path; }

LOCKSTEP_INLINE StateWriter StateWriter::at(nlohmann::json& node, std::string path) const {
  auto child = *this;
  child.node_ = &node;
  child.path_ = std::move(path);
  return child;
}

LOCKSTEP_INLINE StateReader::StateReader(const SavedState& state, c10::Device device, bool apply,
                                         ResumeChanges* changes)
    : state_(&state), node_(&state.objects), device_(device), apply_(apply), changes_(changes) {}

LOCKSTEP_INLINE bool StateReader::is_null() const { return node_->is_null(); }

LOCKSTEP_INLINE bool StateReader::has(std::string_view name) const {
  return node_->contains(std::string(name));
}

LOCKSTEP_INLINE StateReader StateReader::replacing_tensors() const {
  auto reader = *this;
  reader.in_place_ = false;
  return reader;
}

LOCKSTEP_INLINE void StateReader::mismatch(std::string_view saved, std::string_view current) const {
  fail("{} is {} in the checkpoint and {} here", path_, saved, current);
}

LOCKSTEP_INLINE void StateReader::expect(bool fits, std::string_view current) const {
  if (!fits) mismatch(json_excerpt(*node_), current);
}

LOCKSTEP_INLINE StateReader StateReader::field(std::string_view name) const {
  expect(node_->is_object(), "an object with fields");
  auto child = at(json_member(*node_, name), state_path(path_, name));
  if (!has(name)) child.mismatch("absent", "present");
  return child;
}

LOCKSTEP_INLINE StateReader StateReader::section(const char* name) const {
  expect(has(name), fmt::format("an object with {}", name));
  return at(json_member(*node_, name), path_);
}

LOCKSTEP_INLINE std::vector<std::string> StateReader::field_names() const {
  expect(node_->is_object(), "an object with fields");
  std::vector<std::string> names;
  names.reserve(node_->size());
  for (const auto& member : node_->get_ref<const Json::object_t&>()) names.push_back(member.first);
  return names;
}

LOCKSTEP_INLINE void StateReader::require_no_other_fields(const std::vector<std::string>& known) const {
  for (const auto& name : field_names()) {
    if (std::find(known.begin(), known.end(), name) == known.end()) field(name).mismatch("present", "absent");
  }
}

LOCKSTEP_INLINE bool StateReader::is_older_than(std::int64_t version) const {
  const auto saved = json_integer(json_member(*node_, "version")).value_or(version);
  if (saved > version) field("version").mismatch(std::to_string(saved), std::to_string(version));
  return saved < version;
}

LOCKSTEP_INLINE std::size_t StateReader::item_count() const {
  expect(node_->is_array(), "a list");
  return node_->size();
}

LOCKSTEP_INLINE void StateReader::require_item_count(std::size_t count) const {
  if (item_count() != count) mismatch(fmt::format("a list of {}", item_count()), fmt::format("of {}", count));
}

LOCKSTEP_INLINE StateReader StateReader::item(std::size_t index) const {
  return at(node_->at(index), fmt::format("{}/{}", path_, index));
}

LOCKSTEP_INLINE bool StateReader::boolean() const {
  expect(node_->is_boolean(), "a bool");
  return node_->get<bool>();
}

LOCKSTEP_INLINE std::int64_t StateReader::integer(std::int64_t lowest, std::int64_t highest) const {
  const auto value = json_integer(*node_);
  if (value && *value >= lowest && *value <= highest) return *value;
  mismatch(json_excerpt(*node_), fmt::format("an integer from {} to {}", lowest, highest));
}

LOCKSTEP_INLINE std::uint64_t StateReader::natural(std::uint64_t highest) const {
  const bool fits = node_->is_number_unsigned() || json_integer(*node_).value_or(-1) >= 0;
  if (fits && node_->get<std::uint64_t>() <= highest) return node_->get<std::uint64_t>();
  mismatch(json_excerpt(*node_), fmt::format("an integer from 0 to {}", highest));
}

LOCKSTEP_INLINE double StateReader::number() const {
  const auto value = json_number(*node_);
  expect(value.has_value(), "a number");
  return *value;
}

LOCKSTEP_INLINE std::string StateReader::text() const {
  const auto value = json_text(*node_);
  expect(value.has_value(), "a string");
  return *value;
}

LOCKSTEP_INLINE at::Tensor StateReader::tensor() const {
  if (is_null()) return {};
  const auto name = json_text(json_member(*node_, "tensor"));
  const auto found = name ? state_->file.tensors.find(*name) : state_->file.tensors.end();
  expect(found != state_->file.tensors.end(), "a tensor");
  return found->second;
}

LOCKSTEP_INLINE at::Tensor StateReader::values(const at::Tensor& saved) const {
  return saved.is_meta() ? state_->load(saved, at::empty(saved.sizes(), saved.scalar_type())) : saved;
}

LOCKSTEP_INLINE void StateReader::restore_weight(const at::Tensor& target, const at::Tensor& saved) const {
  if (target.is_same(saved)) return;
  const auto loaded = saved.is_meta() ? state_->load(saved, empty_off_the_heap(saved)) : saved;
  if (state_->before_overwriting) state_->before_overwriting(target, loaded);
  copy_into(target, loaded);
}

LOCKSTEP_INLINE void StateReader::restore_tensor(at::Tensor& target) const {
  const auto saved = tensor();
  if (in_place_ && saved.defined() && target.defined() && target.numel() > 0) {
    if (saved.dtype() != target.dtype() || saved.sizes() != target.sizes()) {
      mismatch(dtype_and_shape(saved), dtype_and_shape(target));
    }
    if (apply_) copy_into(target, values(saved));
  } else if (apply_) {
    const auto device = target.defined() ? target.device() : has("on_device") ? device_ : at::kCPU;
    target = saved.defined() ? values(saved).to(device) : saved;
  }
}

LOCKSTEP_INLINE StateReader StateReader::at(const nlohmann::json& node, std::string path) const {
  auto child = *this;
  child.node_ = &node;
  child.path_ = std::move(path);
  return child;
}

}  // namespace lockstep::detail

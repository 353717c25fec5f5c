#pragma once

#include <lockstep/checkpoint/detail/json_writer.hpp>
#include <lockstep/checkpoint/detail/safetensors_io.hpp>
#include <lockstep/checkpoint/detail/weight_match.hpp>
#include <lockstep/checkpoint/safetensors_contents.hpp>
#include <lockstep/core/detail/json.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/resume_changes.hpp>
#include <lockstep/core/detail/text.hpp>
#include <lockstep/model/detail/state_visitor.hpp>
#include <lockstep/model/detail/tensors.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <fmt/format.h>

#include <sys/mman.h>

#include <algorithm>
#include <memory>
#include <new>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// A CPU tensor with the shape and type of `like`, for brief use. In the heap, among the state that a resume
/// leaves there, it would leave a hole that stays resident.
inline at::Tensor empty_off_the_heap(const at::Tensor& like) {
  const auto bytes = like.nbytes();
  if (bytes < 64 << 10) return at::empty(like.sizes(), like.scalar_type());
  void* pages = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) throw std::bad_alloc();
  return at::from_blob(
      pages, like.sizes(), [bytes](void* data) { ::munmap(data, bytes); },
      at::TensorOptions(like.scalar_type()));
}

/// Reads a node of a SavedState.
class JsonReader final : public StateReader {
 public:
  JsonReader(const SavedState& state, c10::Device device, bool apply, ResumeChanges* changes = nullptr)
      : state_(&state), node_(&state.objects), device_(device), apply_(apply), changes_(changes) {}

  const std::string& path() const { return path_; }
  bool applies() const override { return apply_; }
  ResumeChanges& changes() const override { return *changes_; }

  [[noreturn]] void mismatch(std::string_view saved, std::string_view current) const override {
    fail("{} is {} in the checkpoint and {} here", path_, saved, current);
  }

  void expect(bool fits, std::string_view current) const override {
    if (!fits) mismatch(json_excerpt(*node_), current);
  }

  bool is_null() const override { return node_->is_null(); }

  bool has(std::string_view name) const override { return node_->contains(std::string(name)); }

  JsonReader field(std::string_view name) const {
    expect(node_->is_object(), "an object with fields");
    auto child = at(json_member(*node_, name), state_path(path_, name));
    if (!has(name)) child.mismatch("absent", "present");
    return child;
  }

  JsonReader section(const char* name) const {
    expect(has(name), fmt::format("an object with {}", name));
    return at(json_member(*node_, name), path_);
  }

  JsonReader item(std::size_t index) const {
    return at(node_->at(index), fmt::format("{}/{}", path_, index));
  }

  std::vector<std::string> field_names() const override {
    expect(node_->is_object(), "an object with fields");
    std::vector<std::string> names;
    names.reserve(node_->size());
    for (const auto& member : node_->get_ref<const Json::object_t&>()) names.push_back(member.first);
    return names;
  }

  void require_no_other_fields(const std::vector<std::string>& known) const override {
    for (const auto& name : field_names()) {
      if (std::find(known.begin(), known.end(), name) == known.end())
        field(name).mismatch("present", "absent");
    }
  }

  bool is_older_than(std::int64_t version) const override {
    const auto saved = json_integer(json_member(*node_, "version")).value_or(version);
    if (saved > version) field("version").mismatch(std::to_string(saved), std::to_string(version));
    return saved < version;
  }

  std::size_t item_count() const override {
    expect(node_->is_array(), "a list");
    return node_->size();
  }

  void require_item_count(std::size_t count) const override {
    if (item_count() != count)
      mismatch(fmt::format("a list of {}", item_count()), fmt::format("of {}", count));
  }

  std::unique_ptr<StateReader> enter_field(std::string_view name) const override {
    return std::make_unique<JsonReader>(field(name));
  }

  std::unique_ptr<StateReader> enter_item(std::size_t index) const override {
    return std::make_unique<JsonReader>(item(index));
  }

  std::unique_ptr<StateReader> replacing_tensors() const override {
    auto reader = std::make_unique<JsonReader>(*this);
    reader->in_place_ = false;
    return reader;
  }

  bool boolean() const override {
    expect(node_->is_boolean(), "a bool");
    return node_->get<bool>();
  }

  std::int64_t integer(std::int64_t lowest, std::int64_t highest) const override {
    const auto value = json_integer(*node_);
    if (value && *value >= lowest && *value <= highest) return *value;
    mismatch(json_excerpt(*node_), fmt::format("an integer from {} to {}", lowest, highest));
  }

  std::uint64_t natural(std::uint64_t highest) const override {
    const bool fits = node_->is_number_unsigned() || json_integer(*node_).value_or(-1) >= 0;
    if (fits && node_->get<std::uint64_t>() <= highest) return node_->get<std::uint64_t>();
    mismatch(json_excerpt(*node_), fmt::format("an integer from 0 to {}", highest));
  }

  double number() const override {
    const auto value = json_number(*node_);
    expect(value.has_value(), "a number");
    return *value;
  }

  std::string text() const override {
    const auto value = json_text(*node_);
    expect(value.has_value(), "a string");
    return *value;
  }

  /// The tensor may be undefined, or a placeholder with only a shape and a type.
  at::Tensor tensor() const {
    if (is_null()) return {};
    const auto name = json_text(json_member(*node_, "tensor"));
    const auto found = name ? state_->file.tensors.find(*name) : state_->file.tensors.end();
    expect(found != state_->file.tensors.end(), "a tensor");
    return found->second;
  }

  /// The values of a tensor that `tensor()` gave, on the CPU.
  at::Tensor values(const at::Tensor& saved) const {
    return saved.is_meta() ? state_->load(saved, at::empty(saved.sizes(), saved.scalar_type())) : saved;
  }

  void restore_tensor(at::Tensor& target) const override {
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

  /// The digests of the weights that a saved module left out.
  WeightDigests saved_digests() const {
    WeightDigests digests;
    if (!has(frozen_field)) return digests;
    const auto frozen = field(frozen_field);
    for (const auto& name : frozen.field_names()) digests[name] = frozen.field(name).text();
    return digests;
  }

  NamedTensors saved_weights() const {
    const auto all = section(weights_section);
    NamedTensors saved;
    for (const auto& name : all.field_names()) {
      const auto entry = all.field(name);
      entry.expect(!entry.is_null(), "a tensor");
      saved[name] = entry.tensor();
    }
    return saved;
  }

  void restore_weights(const torch::nn::Module& module) const override {
    const OmittedWeights omitted(saved_digests(), module);
    require(
        omitted.other.empty(),
        "in {}, the checkpoint was trained on other frozen weights ({}), and does not hold them; load that "
        "base "
        "before the resume",
        path(), first_few(omitted.other));
    const WeightMatch match(module, saved_weights(), /*convert_dtype=*/false, omitted.same,
                            [&](const at::Tensor& saved) { return values(saved); });
    const auto problems = match.problems(false, false);
    require(problems.empty(), "in {}, {}", path(), problems);
    if (!applies()) return;
    for (const auto& [target, saved] : match.copies) restore_weight(target, saved);
  }

 private:
  void restore_weight(const at::Tensor& target, const at::Tensor& saved) const {
    if (target.is_same(saved)) return;
    const auto loaded = saved.is_meta() ? state_->load(saved, empty_off_the_heap(saved)) : saved;
    if (state_->before_overwriting) state_->before_overwriting(target, loaded);
    copy_into(target, loaded);
  }

  JsonReader at(const Json& node, std::string path) const {
    auto child = *this;
    child.node_ = &node;
    child.path_ = std::move(path);
    return child;
  }

  const SavedState* state_;
  const Json* node_;
  c10::Device device_;
  bool apply_;
  ResumeChanges* changes_;
  bool in_place_ = true;
  std::string path_;
};

}  // namespace lockstep::detail

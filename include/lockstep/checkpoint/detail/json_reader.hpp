#pragma once

#include <lockstep/checkpoint/detail/json_writer.hpp>
#include <lockstep/checkpoint/detail/safetensors_io.hpp>
#include <lockstep/checkpoint/detail/tensor_targets.hpp>
#include <lockstep/checkpoint/detail/weight_match.hpp>
#include <lockstep/checkpoint/safetensors_contents.hpp>
#include <lockstep/core/detail/json.hpp>
#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/resume_changes.hpp>
#include <lockstep/core/detail/text.hpp>
#include <lockstep/model/detail/state_nodes.hpp>
#include <lockstep/model/detail/tensors.hpp>
#include <lockstep/random/detail/generators.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/view_as_complex.h>
#include <fmt/format.h>

#include <sys/mman.h>

#include <algorithm>
#include <memory>
#include <mutex>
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
  /// `changes` and `targets` may be null only for `saved_weights` and `saved_digests`.
  JsonReader(const SavedState& state, c10::Device device, bool apply, ResumeChanges* changes = nullptr,
             TensorTargets* targets = nullptr)
      : state_(&state),
        node_(&state.objects),
        device_(device),
        apply_(apply),
        changes_(changes),
        targets_(targets) {}

  int format() const { return state_->format; }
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

  JsonReader section(const std::string& name) const {
    expect(has(name), fmt::format("an object with {}", name));
    return at(json_member(*node_, name), path_);
  }

  /// Undoes `JsonWriter::pack_if_large`.
  JsonReader unpacked() const {
    if (format() < 2 || !has(packed_field)) return *this;
    const auto bytes = values(field(packed_field).tensor());
    const std::string_view json(static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes());
    require_json_depth(json, path_);
    auto reader = *this;
    reader.unpacked_ = std::make_shared<const Json>(parse_json(json));
    reader.node_ = reader.unpacked_.get();
    return reader;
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
    if (saved > version && !state_->is_own)
      field("version").mismatch(std::to_string(saved), std::to_string(version));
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

  std::unique_ptr<StateReader> enter_state() const override {
    auto reader = std::make_unique<JsonReader>(*this);
    reader->in_state_ = true;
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

  at::Tensor numbers(at::ScalarType type) const override {
    if (!node_->is_object()) return {};
    auto saved = tensor();
    if (saved.dim() != 1 ||
        (saved.scalar_type() != type && !(saved.is_floating_point() && at::isFloatingType(type))))
      mismatch(dtype_and_shape(saved), fmt::format("a list of {}", c10::toString(type)));
    return apply_ ? values(saved).to(type) : saved;
  }

  void restore_tensor(at::Tensor& target) const override {
    const auto stored = tensor();
    if (!stored.defined()) {
      if (apply_) target = stored;
      return;
    }
    const auto saved = description(stored, target);
    if (!in_state_) require_initial_form(stored, saved);
    if (!apply_) return;
    const auto loaded = has("complex") ? at::view_as_complex(values(stored)) : values(stored);
    if (in_state_) {
      target = new_tensor(saved, loaded).set_requires_grad(saved.requires_grad);
    } else {
      targets_->restore(path_, saved, loaded, target);
    }
  }

  void restore_generator(at::Generator& target) const override {
    const auto saved = tensor();
    if (!saved.defined()) {
      if (apply_) target = {};
      return;
    }
    const bool on_device = has("on_device");
    const auto device = target.defined() ? target.device() : on_device ? device_ : at::kCPU;
    if (device.is_cpu() == on_device)
      mismatch(on_device ? "a GPU's generator" : "the CPU's generator", "another");
    if (!apply_) return;
    const auto bytes = values(saved);
    auto generator = target.defined() && !in_state_ ? target : default_generator(device).clone();
    const std::scoped_lock lock(generator.mutex());
    generator.set_state(bytes);
    target = generator;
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
    auto saved = saved_weights();
    auto settled = omitted.same;
    const auto all = section(weights_section);
    for (auto& [name, weight] : state_dict(module)) {
      if (!all.has(name) || !all.field(name).has("replaced")) continue;
      all.field(name).restore_tensor(weight);
      saved.erase(name);
      settled.insert(name);
    }
    const WeightMatch match(module, saved, /*convert_dtype=*/false, settled,
                            [&](const at::Tensor& source) { return values(source); });
    const auto problems = match.problems(false, false);
    require(problems.empty(), "in {}, {}", path(), problems);
    if (!applies()) return;
    for (const auto& [target, source] : match.copies) restore_weight(target, source);
  }

 private:
  TensorDescription description(const at::Tensor& stored, const at::Tensor& target) const {
    const auto text_in = [&](const char* name) { return has(name) ? field(name).text() : ""; };
    TensorDescription saved{.device = target.defined() && !target.is_cpu() ? target.device()
                                      : has("on_device")                   ? device_
                                                                           : at::kCPU,
                            .requires_grad = has("requires_grad"),
                            .replaced = has("replaced"),
                            .same_as = text_in("same_as"),
                            .initial = text_in("initial"),
                            .in_initial = text_in("in_initial"),
                            .shared_with = text_in("shared_with"),
                            .offset = has("offset") ? field("offset").integer(-max_count, max_count) : 0};
    if (has("sparse_dims")) saved.sparse_dims = field("sparse_dims").integer(0, stored.dim());
    if (!has("strides")) return saved;
    const auto strides = field("strides");
    strides.require_item_count(stored.dim() - has("complex"));
    for (std::size_t dim = 0; dim < strides.item_count(); ++dim)
      saved.strides.push_back(strides.item(dim).integer(0, max_count));
    return saved;
  }

  /// Refuses a program that starts with another shape or type than the run did. An empty tensor stands for
  /// any.
  void require_initial_form(const at::Tensor& stored, const TensorDescription& saved) const {
    const auto* record = targets_->initial(path_);
    if (record == nullptr || record->is_empty()) return;
    auto form = saved.replaced ? saved.initial : dtype_and_shape(stored);
    if (!saved.replaced && has("complex") && stored.dim() > 0)
      form = dtype_and_shape(at::empty(stored.sizes().slice(0, stored.dim() - 1),
                                       stored.options().dtype(at::kComplexDouble).device(at::kMeta)));
    if (form.empty() || form == record->form()) return;
    // Format 1 does not say whether the run has resized a tensor.
    const auto first = record->handle();
    if (format() < 2 && first.defined() && first.dim() == stored.dim() && first.dtype() == stored.dtype())
      return;
    mismatch(form, record->form());
  }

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
  TensorTargets* targets_;
  bool in_state_ = false;
  std::shared_ptr<const Json> unpacked_;
  std::string path_;
};

}  // namespace lockstep::detail

#pragma once

#include <lockstep/checkpoint/json.hpp>
#include <lockstep/checkpoint/safetensors.hpp>

#include <c10/core/GradMode.h>

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

// Everything that does not depend on a saved object's type is here, and no template, so it compiles once.
namespace lockstep::detail {

/// Objects by name, as JSON that refers to tensors by name.
struct SavedState {
  Json objects = Json::object();
  Safetensors file{};
};

/// Joins with '/', and escapes so that different paths never get the same text.
inline std::string state_path(const std::string& parent, std::string_view name) {
  if (parent.empty() && name == safetensors_metadata_key) return "%5F_metadata__";
  auto path = parent.empty() ? parent : parent + '/';
  for (const char c : name) path += c == '/' ? "%2F" : c == '%' ? "%25" : std::string(1, c);
  return path;
}

/// Keeps the storage and strides of `target`.
inline void copy_into(const at::Tensor& target, at::Tensor source) {
  const c10::NoGradGuard no_grad;
  auto view = target.detach();
  if (view.layout() != at::kStrided) source = source.to_sparse(view.sparse_dim());
  for (std::int64_t d = 0; view.layout() == at::kStrided && d < view.dim(); ++d) {
    // LibTorch refuses to write to an expanded tensor, whose elements share memory.
    if (view.size(d) <= 1 || view.stride(d) != 0) continue;
    view = view.narrow(d, 0, 1);
    source = source.narrow(d, 0, 1);
  }
  view.copy_(source);
}

/// A place in a SavedState, to be filled.
class StateWriter {
 public:
  /// Without `copy_tensors`, the state shares the objects' tensors, and must be used before they change.
  StateWriter(SavedState& state, bool copy_tensors)
      : state_(&state), node_(&state.objects), copy_tensors_(copy_tensors) {}

  const std::string& path() const { return path_; }

  StateWriter field(std::string_view name) const {
    const std::string key(name);
    require_utf8_name(key, "Checkpointer");
    require(!node_->contains(key), "Checkpointer: {} has two fields named '{}'; rename one", path_, name);
    return at((*node_)[key], state_path(path_, name));
  }
  /// A field that adds nothing to the names of its tensors.
  StateWriter section(const char* name) const { return at((*node_)[name], path_); }
  StateWriter item(std::size_t index) const {
    return at((*node_)[index], fmt::format("{}/{}", path_, index));
  }

  void begin_fields() const { *node_ = Json::object(); }
  void begin_items() const { *node_ = Json::array(); }

  void boolean(bool value) const { *node_ = value; }
  void integer(std::int64_t value) const { *node_ = value; }
  void natural(std::uint64_t value) const { *node_ = value; }
  void number(double value) const { *node_ = number_to_json(value); }
  void text(const std::string& value) const { *node_ = text_to_json(value); }

  void tensor(const at::Tensor& value) const {
    if (!value.defined()) return;
    state_->file.tensors[path_] = copy_tensors_ ? host_copy(value) : value;
    tensor_at(path_);
    if (!value.is_cpu()) (*node_)["on_device"] = true;
  }
  /// Refers to a tensor that is already there.
  void tensor_at(const std::string& path) const { (*node_)["tensor"] = path; }

 private:
  StateWriter at(Json& node, std::string path) const {
    auto child = *this;
    child.node_ = &node;
    child.path_ = std::move(path);
    return child;
  }

  SavedState* state_;
  Json* node_;
  bool copy_tensors_;
  std::string path_;
};

/// A place in a SavedState, to be read. Whatever does not fit is an OptionError that gives both sides.
class StateReader {
 public:
  /// A restore walks the objects twice: first only to check, and then to `apply`.
  StateReader(const SavedState& state, c10::Device device, bool apply)
      : state_(&state), node_(&state.objects), device_(device), apply_(apply) {}

  const std::string& path() const { return path_; }
  bool applies() const { return apply_; }
  bool is_null() const { return node_->is_null(); }
  bool has(std::string_view name) const { return node_->contains(std::string(name)); }

  /// For the result of an object's state(), whose tensors may be the object's own: they are replaced.
  StateReader replacing_tensors() const {
    auto reader = *this;
    reader.in_place_ = false;
    return reader;
  }

  [[noreturn]] void mismatch(std::string_view saved, std::string_view current) const {
    fail("{} is {} in the checkpoint and {} here", path_, saved, current);
  }
  void expect(bool fits, std::string_view current) const {
    if (!fits) mismatch(json_excerpt(*node_), current);
  }

  StateReader field(std::string_view name) const {
    expect(node_->is_object(), "an object with fields");
    auto child = at(json_member(*node_, name), state_path(path_, name));
    if (!has(name)) child.mismatch("absent", "present");
    return child;
  }
  StateReader section(const char* name) const {
    expect(has(name), fmt::format("an object with {}", name));
    return at(json_member(*node_, name), path_);
  }
  std::vector<std::string> field_names() const {
    expect(node_->is_object(), "an object with fields");
    std::vector<std::string> names;
    names.reserve(node_->size());
    for (const auto& member : node_->get_ref<const Json::object_t&>()) names.push_back(member.first);
    return names;
  }
  void require_no_other_fields(const std::vector<std::string>& known) const {
    for (const auto& name : field_names()) {
      if (std::find(known.begin(), known.end(), name) == known.end())
        field(name).mismatch("present", "absent");
    }
  }
  /// Whether the fields are those of an earlier version of their struct. A later one is refused.
  bool is_older_than(std::int64_t version) const {
    const auto saved = json_integer(json_member(*node_, "version")).value_or(version);
    if (saved > version) field("version").mismatch(std::to_string(saved), std::to_string(version));
    return saved < version;
  }

  std::size_t item_count() const {
    expect(node_->is_array(), "a list");
    return node_->size();
  }
  void require_item_count(std::size_t count) const {
    if (item_count() != count)
      mismatch(fmt::format("a list of {}", item_count()), fmt::format("of {}", count));
  }
  StateReader item(std::size_t index) const {
    return at(node_->at(index), fmt::format("{}/{}", path_, index));
  }

  bool boolean() const {
    expect(node_->is_boolean(), "a bool");
    return node_->get<bool>();
  }
  std::int64_t integer(std::int64_t lowest, std::int64_t highest) const {
    const auto value = json_integer(*node_);
    if (value && *value >= lowest && *value <= highest) return *value;
    mismatch(json_excerpt(*node_), fmt::format("an integer from {} to {}", lowest, highest));
  }
  std::uint64_t natural(std::uint64_t highest) const {
    const bool fits = node_->is_number_unsigned() || json_integer(*node_).value_or(-1) >= 0;
    if (fits && node_->get<std::uint64_t>() <= highest) return node_->get<std::uint64_t>();
    mismatch(json_excerpt(*node_), fmt::format("an integer from 0 to {}", highest));
  }
  double number() const {
    const auto value = json_number(*node_);
    expect(value.has_value(), "a number");
    return *value;
  }
  std::string text() const {
    const auto value = json_text(*node_);
    expect(value.has_value(), "a string");
    return *value;
  }

  /// On the CPU. Undefined if it was when it was saved.
  at::Tensor tensor() const {
    if (is_null()) return {};
    const auto name = json_text(json_member(*node_, "tensor"));
    const auto found = name ? state_->file.tensors.find(*name) : state_->file.tensors.end();
    expect(found != state_->file.tensors.end(), "a tensor");
    return found->second;
  }

  /// A tensor that has elements keeps its storage, and so must match. Any other becomes what was saved.
  void restore_tensor(at::Tensor& target) const {
    const auto saved = tensor();
    if (in_place_ && saved.defined() && target.defined() && target.numel() > 0) {
      if (saved.dtype() != target.dtype() || saved.sizes() != target.sizes()) {
        mismatch(dtype_and_shape(saved), dtype_and_shape(target));
      }
      if (apply_) copy_into(target, saved);
    } else if (apply_) {
      const auto device = target.defined() ? target.device() : has("on_device") ? device_ : at::kCPU;
      target = saved.defined() ? saved.to(device) : saved;
    }
  }

 private:
  StateReader at(const Json& node, std::string path) const {
    auto child = *this;
    child.node_ = &node;
    child.path_ = std::move(path);
    return child;
  }

  const SavedState* state_;
  const Json* node_;
  c10::Device device_;
  bool apply_;
  bool in_place_ = true;
  std::string path_;
};

}  // namespace lockstep::detail

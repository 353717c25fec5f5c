#pragma once

#include <lockstep/checkpoint/detail/safetensors_io.hpp>
#include <lockstep/checkpoint/detail/weight_match.hpp>
#include <lockstep/checkpoint/safetensors_contents.hpp>
#include <lockstep/core/detail/json.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/model/detail/modules.hpp>
#include <lockstep/model/detail/state_visitor.hpp>

#include <ATen/core/Tensor.h>
#include <fmt/format.h>

#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <unordered_set>
#include <utility>

namespace lockstep::detail {

/// Objects by name, as JSON that refers to tensors by name.
struct SavedState {
  Json objects = Json::object();
  Safetensors file{};
  bool copies_are_pinned = false;
  std::unordered_set<c10::Device> copying_from{};  ///< Devices to wait for before pinned copies are read.
  /// True if modules' weights are not copied, even where other tensors are.
  bool shares_weights = false;
  /// Fills a contiguous tensor on the CPU with the values of a placeholder, a tensor on the meta device.
  std::function<at::Tensor(const at::Tensor& placeholder, at::Tensor out)> load{};
  /// Called before a module's weight is overwritten with values on the CPU.
  std::function<void(const at::Tensor& weight, const at::Tensor& values)> before_overwriting{};
};

inline constexpr const char* weights_section = "weights";
inline constexpr const char* frozen_field = ".frozen";

/// Joins with '/', and escapes so that different paths never get the same text.
inline std::string state_path(const std::string& parent, std::string_view name) {
  if (parent.empty() && name == safetensors_metadata_key) return "%5F_metadata__";
  auto path = parent.empty() ? parent : parent + '/';
  for (const char c : name) path += c == '/' ? "%2F" : c == '%' ? "%25" : std::string(1, c);
  return path;
}

/// Fills a node of a SavedState.
class JsonWriter final : public StateWriter {
 public:
  /// Without `copy_tensors`, the state shares the objects' tensors, and must be used before they change.
  JsonWriter(SavedState& state, bool copy_tensors)
      : state_(&state), node_(&state.objects), copy_tensors_(copy_tensors) {}

  const std::string& path() const override { return path_; }

  JsonWriter field(std::string_view name) const {
    const std::string key(name);
    require_utf8_name(key, "Checkpointer");
    require(!node_->contains(key), "Checkpointer: {} has two fields named '{}'; rename one", path_, name);
    return at((*node_)[key], state_path(path_, name));
  }

  /// A field that adds nothing to the names of its tensors.
  JsonWriter section(const char* name) const { return at((*node_)[name], path_); }

  JsonWriter item(std::size_t index) const { return at((*node_)[index], fmt::format("{}/{}", path_, index)); }

  void begin_fields() const override { *node_ = Json::object(); }

  void begin_items() const override { *node_ = Json::array(); }

  std::unique_ptr<StateWriter> enter_field(std::string_view name) const override {
    return std::make_unique<JsonWriter>(field(name));
  }

  std::unique_ptr<StateWriter> enter_item(std::size_t index) const override {
    return std::make_unique<JsonWriter>(item(index));
  }

  void boolean(bool value) const override { *node_ = value; }

  void integer(std::int64_t value) const override { *node_ = value; }

  void natural(std::uint64_t value) const override { *node_ = value; }

  void number(double value) const override { *node_ = number_to_json(value); }

  void text(const std::string& value) const override { *node_ = text_to_json(value); }

  void tensor(const at::Tensor& value) const override {
    if (!value.defined()) return;
    const bool queued = state_->copies_are_pinned && !value.is_cpu();
    state_->file.tensors[path_] = copy_tensors_ ? host_copy(value, queued) : value;
    if (copy_tensors_ && queued) state_->copying_from.insert(value.device());
    tensor_at(path_);
    if (!value.is_cpu()) (*node_)["on_device"] = true;
  }

  void weights(const torch::nn::Module& module) const override { weights_without(module, {}); }

  /// For the weights in `omitted`, only those digests are written.
  void weights_without(const torch::nn::Module& module, const WeightDigests& omitted) const {
    if (!omitted.empty()) {
      const auto digests = field(frozen_field);
      for (const auto& [name, digest] : omitted) digests.field(name).text(digest);
    }
    const auto all = section(weights_section);
    all.begin_fields();
    std::map<const void*, std::string> paths;
    for (const auto& [name, tensor] : state_dict(module)) {
      if (omitted.contains(name)) continue;
      const auto entry = all.field(name);
      const auto [first, is_first] = paths.emplace(tensor.unsafeGetTensorImpl(), entry.path());
      is_first ? entry.weight(tensor) : entry.tensor_at(first->second);
    }
  }

 private:
  void weight(const at::Tensor& value) const {
    auto writer = *this;
    writer.copy_tensors_ = copy_tensors_ && !state_->shares_weights;
    writer.tensor(value);
  }

  /// Refers to a tensor that is already in the state.
  void tensor_at(const std::string& path) const { (*node_)["tensor"] = path; }

  JsonWriter at(Json& node, std::string path) const {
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

}  // namespace lockstep::detail

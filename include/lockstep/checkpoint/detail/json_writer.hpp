#pragma once

#include <lockstep/checkpoint/detail/manifest.hpp>
#include <lockstep/checkpoint/detail/safetensors_io.hpp>
#include <lockstep/checkpoint/detail/tensor_origins.hpp>
#include <lockstep/checkpoint/detail/weight_match.hpp>
#include <lockstep/checkpoint/safetensors_contents.hpp>
#include <lockstep/core/detail/json.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/model/detail/modules.hpp>
#include <lockstep/model/detail/state_nodes.hpp>

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/view_as_real.h>
#include <c10/util/strides.h>
#include <fmt/format.h>

#include <algorithm>
#include <cstring>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <unordered_set>
#include <utility>

namespace lockstep::detail {

/// Objects by name, as JSON that refers to tensors by name.
struct SavedState {
  Json objects = Json::object();
  Safetensors file{};
  int format = checkpoint_format;
  PinnedBlocks pinned{};
  std::unordered_set<c10::Device> copying_from{};  ///< Devices to wait for before pinned copies are read.
  /// Fills a contiguous tensor on the CPU with the values of a placeholder, a tensor on the meta device.
  std::function<at::Tensor(const at::Tensor& placeholder, at::Tensor out)> load{};
  /// Called before a module's weight is overwritten with values on the CPU.
  std::function<void(const at::Tensor& weight, const at::Tensor& values)> before_overwriting{};
  /// True for a snapshot that this process took. An object may since have been given an older version number.
  bool is_own = false;
};

/// What a walk over the objects is for. Unless noted, its state shares their tensors, and must be used before
/// those change.
enum class Walk {
  survey,  ///< Only finds the program's own tensors, and calls no state().
  checksum,
  checkpoint,
  background,  ///< A checkpoint of copies. Those from a GPU go to pinned memory, and are only queued.
  snapshot,    ///< Copies all but modules' weights, to roll back to.
};

inline constexpr const char* weights_section = "weights";
inline constexpr const char* frozen_field = ".frozen";
inline constexpr const char* packed_field = ".packed";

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
  /// With no `origins`, nothing is written of a tensor but its values.
  JsonWriter(SavedState& state, Walk walk, const TensorOrigins* origins = nullptr)
      : state_(&state), node_(&state.objects), walk_(walk), origins_(origins) {}

  const std::string& path() const override { return path_; }
  Walk walk() const { return walk_; }
  bool writes_checkpoint() const { return walk_ == Walk::checkpoint || walk_ == Walk::background; }

  JsonWriter field(std::string_view name) const {
    const std::string key(name);
    require_utf8_name(key, "Checkpointer");
    require(!node_->contains(key), "Checkpointer: {} has two fields named '{}'; rename one", path_, name);
    return at((*node_)[key], state_path(path_, name));
  }

  /// A field that adds nothing to the names of its tensors.
  JsonWriter section(const std::string& name) const { return at((*node_)[name], path_); }

  /// A field under which objects have the paths that they have at the top. Only their tensors' names differ.
  JsonWriter other_top(const std::string& name) const {
    auto top = section(name);
    top.prefix_ += name + '/';
    return top;
  }

  JsonWriter item(std::size_t index) const { return at((*node_)[index], fmt::format("{}/{}", path_, index)); }

  void begin_fields() const override { *node_ = Json::object(); }

  void begin_items() const override { *node_ = Json::array(); }

  std::unique_ptr<StateWriter> enter_field(std::string_view name) const override {
    return std::make_unique<JsonWriter>(field(name));
  }

  std::unique_ptr<StateWriter> enter_item(std::size_t index) const override {
    return std::make_unique<JsonWriter>(item(index));
  }

  std::unique_ptr<StateWriter> enter_state() const override {
    if (walk_ == Walk::survey) return nullptr;
    auto writer = std::make_unique<JsonWriter>(*this);
    writer->in_state_ = true;
    return writer;
  }

  void boolean(bool value) const override { *node_ = value; }

  void integer(std::int64_t value) const override { *node_ = value; }

  void natural(std::uint64_t value) const override { *node_ = value; }

  void number(double value) const override { *node_ = number_to_json(value); }

  void text(const std::string& value) const override { *node_ = text_to_json(value); }

  /// Only the values of a tensor.
  void values(const at::Tensor& value) const {
    if (!value.defined()) return;
    const bool queued = walk_ == Walk::background && !value.is_cpu();
    refer_to(walk_ == Walk::background || walk_ == Walk::snapshot
                 ? host_copy(value, queued ? &state_->pinned : nullptr)
                 : value);
    if (queued) state_->copying_from.insert(value.device());
    if (!value.is_cpu()) (*node_)["on_device"] = true;
  }

  void tensor(const at::Tensor& value) const override {
    if (!value.defined()) return;
    // Safetensors has no type for these.
    const bool as_pairs = value.scalar_type() == at::kComplexDouble && walk_ != Walk::survey;
    values(as_pairs ? at::view_as_real(value.detach().resolve_conj()) : value);
    if (origins_ == nullptr) return;
    if (as_pairs) (*node_)["complex"] = true;
    if (value.is_sparse()) (*node_)["sparse_dims"] = value.sparse_dim();
    if (value.requires_grad() && value.is_leaf()) (*node_)["requires_grad"] = true;
    if (value.layout() == at::kStrided &&
        !std::ranges::equal(value.strides(), c10::contiguous_strides(value.sizes())))
      (*node_)["strides"] = value.strides().vec();
    if (!in_state_) origins_->describe(path_, value, *node_);
  }

  void numbers(const void* data, std::size_t count, at::ScalarType type) const override {
    if (walk_ == Walk::survey) return;
    const auto copy = at::empty({static_cast<std::int64_t>(count)}, type);
    std::memcpy(copy.mutable_data_ptr(), data, copy.nbytes());
    refer_to(copy);
  }

  void generator(const at::Generator& value) const override {
    if (!value.defined() || walk_ == Walk::survey) return;
    auto handle = value;
    const std::scoped_lock lock(handle.mutex());
    refer_to(handle.get_state());
    if (!value.device().is_cpu()) (*node_)["on_device"] = true;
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
    std::map<const void*, JsonWriter> written;
    for (const auto& [name, tensor] : state_dict(module)) {
      if (omitted.contains(name)) continue;
      const auto entry = all.field(name);
      if (const auto [first, is_first] = written.emplace(tensor.unsafeGetTensorImpl(), entry); is_first) {
        entry.weight(tensor);
      } else {
        (*entry.node_)["tensor"] = prefix_ + first->second.path_;
      }
    }
  }

  /// Call once the node is written. Moves much JSON to a tensor, so that the manifest stays small.
  void pack_if_large() const {
    constexpr std::size_t most_bytes = 16 << 10;
    if (!writes_checkpoint()) return;
    const auto json = node_->dump();
    require_json_depth(json, "Checkpointer: " + path_);
    if (json.size() <= most_bytes) return;
    begin_fields();
    field(packed_field).numbers(json.data(), json.size(), at::kByte);
  }

 private:
  void weight(const at::Tensor& value) const {
    if (walk_ == Walk::snapshot) return refer_to(value);
    origins_ != nullptr && origins_->has_new_form(path_, value) ? tensor(value) : values(value);
  }

  void refer_to(const at::Tensor& value) const {
    state_->file.tensors[prefix_ + path_] = value;
    (*node_)["tensor"] = prefix_ + path_;
  }

  JsonWriter at(Json& node, std::string path) const {
    auto child = *this;
    child.node_ = &node;
    child.path_ = std::move(path);
    return child;
  }

  SavedState* state_;
  Json* node_;
  Walk walk_;
  const TensorOrigins* origins_;
  bool in_state_ = false;
  std::string prefix_;
  std::string path_;
};

}  // namespace lockstep::detail

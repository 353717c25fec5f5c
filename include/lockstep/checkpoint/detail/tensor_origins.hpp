#pragma once

#include <lockstep/checkpoint/detail/safetensors_io.hpp>
#include <lockstep/core/detail/json.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/Storage.h>
#include <c10/util/intrusive_ptr.h>

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// A tensor of a saved object. Only tensors of one `scope` are taken to share memory, since each part may
/// come back on another rank.
struct FoundTensor {
  std::string scope;  ///< The part's path and a slash, or empty.
  at::Tensor tensor;
};

/// Tensors by their paths in a checkpoint.
using FoundTensors = std::map<std::string, FoundTensor>;

/// The memory that `tensor` is a plain view of, or null.
inline const c10::StorageImpl* memory_of(const at::Tensor& tensor) {
  const bool plain =
      tensor.layout() == at::kStrided && tensor.has_storage() && !tensor.is_conj() && !tensor.is_neg();
  return plain ? tensor.storage().unsafeGetStorageImpl() : nullptr;
}

inline std::int64_t byte_offset(const at::Tensor& tensor) {
  return tensor.storage_offset() * tensor.element_size();
}

/// One of the program's tensors, as it was at some moment. This keeps neither it nor its memory alive.
class TensorRecord {
 public:
  explicit TensorRecord(const at::Tensor& tensor, std::string scope = {})
      : scope_(std::move(scope)),
        handle_(tensor.getIntrusivePtr()),
        form_(dtype_and_shape(tensor)),
        is_empty_(tensor.numel() == 0) {
    if (memory_of(tensor) == nullptr) return;
    memory_ = tensor.storage().getWeakStorageImpl();
    offset_ = byte_offset(tensor);
    strides_ = tensor.strides().vec();
  }

  const std::string& scope() const { return scope_; }
  const std::string& form() const { return form_; }
  bool is_empty() const { return is_empty_; }
  std::int64_t offset() const { return offset_; }

  /// The very tensor, which is undefined if the program has dropped it.
  at::Tensor handle() const { return handle_.expired() ? at::Tensor() : at::Tensor(handle_.lock()); }

  /// Null if the program has dropped it.
  c10::Storage memory() const { return memory_ ? c10::Storage(memory_->lock()) : c10::Storage(); }

  /// True if `tensor` is this one, and only its values may have changed.
  bool is_kept_as(const at::Tensor& tensor) const {
    if (!handle().is_same(tensor) || dtype_and_shape(tensor) != form_) return false;
    return !memory_ || (memory_of(tensor) == memory().unsafeGetStorageImpl() &&
                        byte_offset(tensor) == offset_ && tensor.strides() == strides_);
  }

 private:
  std::string scope_;
  c10::weak_intrusive_ptr<c10::TensorImpl, c10::UndefinedTensorImpl> handle_;
  std::optional<c10::weak_intrusive_ptr<c10::StorageImpl>> memory_;
  std::string form_;
  bool is_empty_;
  std::int64_t offset_ = 0;
  std::vector<std::int64_t> strides_;
};

/// The tensors that the program started with, by path.
using InitialTensors = std::map<std::string, TensorRecord>;

/// Says how each tensor of a checkpoint relates to those that the program started with. A resume writes into
/// one that the run kept, which others may view. It must not write into one that the run replaced.
class TensorOrigins {
 public:
  TensorOrigins(const InitialTensors& initial, const FoundTensors& present)
      : initial_(initial), present_(present) {
    for (const auto& [path, found] : present) {
      auto& use = uses_[{found.scope, memory_of(found.tensor)}];
      if (use.tensors++ == 0) use.first = path;
      auto& handle = handles_[{found.scope, found.tensor.unsafeGetTensorImpl()}];
      if (handle.tensors++ == 0) handle.first = path;
    }
    for (const auto& [path, record] : initial) {
      if (const auto handle = record.handle(); handle.defined())
        initial_handles_.emplace(handle.unsafeGetTensorImpl(), path);
      const auto memory = record.memory();
      if (memory && !record.is_empty()) initial_users_.emplace(memory.unsafeGetStorageImpl(), path);
    }
  }

  /// True if the tensor at `path` has another shape or type than the program started with.
  bool has_new_form(const std::string& path, const at::Tensor& tensor) const {
    const auto record = initial_.find(path);
    return record != initial_.end() && record->second.form() != dtype_and_shape(tensor);
  }

  /// Adds nothing to the `node` of a tensor that was kept.
  void describe(const std::string& path, const at::Tensor& tensor, Json& node) const {
    const auto own = initial_.find(path);
    if (own != initial_.end() && own->second.is_kept_as(tensor)) return;
    node["replaced"] = true;
    if (own != initial_.end() && !own->second.is_empty()) node["initial"] = own->second.form();
    const auto found = present_.find(path);
    if (found == present_.end()) return;
    const auto& scope = found->second.scope;
    if (const auto name = name_of_handle(scope, tensor); !name.empty()) node["same_as"] = name;
    const auto* memory = memory_of(tensor);
    if (memory == nullptr || tensor.numel() == 0) return;
    if (const auto* user = initial_path(initial_users_, memory, scope)) {
      node["in_initial"] = *user;
      node["offset"] = byte_offset(tensor) - initial_.at(*user).offset();
      return;
    }
    if (const auto use = uses_.find({scope, memory}); use != uses_.end() && use->second.tensors > 1) {
      node["shared_with"] = use->second.first;
      node["offset"] = byte_offset(tensor);
    }
  }

 private:
  struct Use {
    std::string first;
    std::int64_t tensors = 0;
  };

  using Paths = std::multimap<const void*, std::string>;

  /// A path of `key` that is there on whichever rank `scope` comes back: its own, or one in no part.
  const std::string* initial_path(const Paths& paths, const void* key, const std::string& scope) const {
    for (const auto& wanted : {scope, std::string()}) {
      for (auto [user, end] = paths.equal_range(key); user != end; ++user) {
        if (initial_.at(user->second).scope() == wanted) return &user->second;
      }
    }
    return nullptr;
  }

  /// The path by which all copies of one `Tensor` are known, since `resize_` or `set_data` changes them all.
  /// Empty if it is new and has no copy.
  std::string name_of_handle(const std::string& scope, const at::Tensor& tensor) const {
    if (const auto* user = initial_path(initial_handles_, tensor.unsafeGetTensorImpl(), scope)) return *user;
    const auto use = handles_.find({scope, tensor.unsafeGetTensorImpl()});
    return use != handles_.end() && use->second.tensors > 1 ? "new " + use->second.first : "";
  }

  const InitialTensors& initial_;
  const FoundTensors& present_;
  std::map<std::pair<std::string, const void*>, Use> uses_;  ///< By scope and memory.
  std::map<std::pair<std::string, const void*>, Use> handles_;
  Paths initial_handles_;
  Paths initial_users_;
};

}  // namespace lockstep::detail

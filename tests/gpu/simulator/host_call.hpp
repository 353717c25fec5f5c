#pragma once

#include <ATen/SparseTensorImpl.h>
#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>

#include <concepts>
#include <map>
#include <optional>
#include <utility>

#include "gpu/simulator/memory.hpp"

namespace simulator {

/// One call of a CPU kernel on device memory. Its arguments go down to host aliases, and its results come up
/// to the device; nothing is copied. A tensor has one alias and a block one storage, so that the kernel's
/// checks of identity and overlap hold.
class HostCall {
 public:
  std::optional<c10::Device> device;
  /// Two devices, or a device and a CPU tensor that is no scalar.
  bool mixes_devices = false;

  c10::IValue down(const c10::IValue& value) {
    if (value.isTensor()) return down(value.toTensor());
    if (value.isList()) return map(value, [&](const c10::IValue& item) { return down(item); });
    if (value.isStorage() && value.toStorage().device().is_cuda()) return down(value.toStorage());
    if (!value.isDevice() || !value.toDevice().is_cuda()) return value;
    note(device_at(value.toDevice().index()));
    return c10::Device(c10::kCPU);
  }

  at::Tensor down(const at::Tensor& tensor) {
    if (!tensor.defined()) return tensor;
    auto host = tensor;
    if (tensor.is_cuda()) {
      auto& made = aliases_[tensor.unsafeGetTensorImpl()];
      if (!made.defined() && tensor.is_sparse()) {
        made = empty_sparse(tensor, c10::DispatchKey::SparseCPU);
        fill_sparse(made.unsafeGetTensorImpl(), tensor, [&](const at::Tensor& part) { return down(part); });
      }
      if (!made.defined()) made = alias(tensor, down(tensor.storage()), c10::DispatchKey::CPU);
      host = made;
    } else {
      mixes_devices |= tensor.dim() > 0;
    }
    originals_.try_emplace(host.unsafeGetTensorImpl(), tensor);
    return host;
  }

  c10::IValue up(const c10::IValue& value) {
    if (value.isList()) return map(value, [&](const c10::IValue& item) { return up(item); });
    return value.isTensor() && value.toTensor().defined() ? up(value.toTensor()) : value;
  }

  /// The kernel may have resized its arguments, or given them other storage.
  void write_back(bool mutates) {
    for (auto& [key, both] : storages_) {
      auto& [storage, host] = both;
      if (!lies_over(storage, host)) storage.set_data_ptr_noswap(block_over(host, storage.device()));
      if (storage.nbytes() != host.nbytes()) storage.set_nbytes(host.nbytes());
    }
    for (auto& [original, host] : aliases_) {
      if (host.is_sparse()) {
        if (mutates) fill_sparse(original, host, [&](const at::Tensor& part) { return up(part); });
        continue;
      }
      if (auto storage = up(host.storage()); !storage.is_alias_of(original->storage()))
        original->set_storage_keep_dtype(std::move(storage));
      if (original->sizes() != host.sizes() || original->strides() != host.strides() ||
          original->storage_offset() != host.storage_offset())
        original->set_sizes_and_strides(host.sizes(), host.strides(), host.storage_offset());
    }
  }

 private:
  template <std::invocable<const c10::IValue&> Change>
  static c10::IValue map(const c10::IValue& list, const Change& change) {
    if (!list.isTensorList() && !list.isOptionalTensorList()) return list;
    auto changed = list.toList().copy();
    for (std::size_t i = 0; i < changed.size(); ++i) changed.set(i, change(changed.get(i)));
    return changed;
  }

  static at::Tensor alias(const at::Tensor& like, c10::Storage storage, c10::DispatchKey key) {
    auto tensor =
        at::detail::make_tensor<c10::TensorImpl>(std::move(storage), c10::DispatchKeySet(key), like.dtype());
    tensor.unsafeGetTensorImpl()->set_sizes_and_strides(like.sizes(), like.strides(), like.storage_offset());
    tensor._set_conj(like.is_conj());
    tensor._set_neg(like.is_neg());
    return tensor;
  }

  static at::Tensor empty_sparse(const at::Tensor& like, c10::DispatchKey key) {
    return at::detail::make_tensor<at::SparseTensorImpl>(c10::DispatchKeySet(key), like.dtype());
  }

  template <std::invocable<const at::Tensor&> Move>
  static void fill_sparse(c10::TensorImpl* target, const at::Tensor& like, const Move& move) {
    auto& to = static_cast<at::SparseTensorImpl&>(*target);
    const auto& from = static_cast<at::SparseTensorImpl&>(*like.unsafeGetTensorImpl());
    to.raw_resize_(from.sparse_dim(), from.dense_dim(), from.sizes());
    to.set_indices_and_values_unsafe(move(from.indices()), move(from.values()));
    to.set_coalesced(from.coalesced());
  }

  void note(c10::Device seen) {
    mixes_devices |= device && *device != seen;
    if (!device) device = seen;
  }

  c10::Storage down(const c10::Storage& storage) {
    note(storage.device());
    auto host = host_storage(storage);
    storages_.try_emplace(host.unsafeGetStorageImpl(), storage, host);
    return host;
  }

  c10::Storage up(const c10::Storage& host) {
    auto& [storage, kept] = storages_[host.unsafeGetStorageImpl()];
    if (!storage) {
      storage = {c10::Storage::use_byte_size_t(), host.nbytes(), block_over(host, *device),
                 device_allocator(),
                 /*resizable=*/true};
      kept = host;
    }
    return storage;
  }

  at::Tensor up(const at::Tensor& host) {
    if (const auto known = originals_.find(host.unsafeGetTensorImpl()); known != originals_.end())
      return known->second;
    if (!host.is_sparse()) return alias(host, up(host.storage()), c10::DispatchKey::CUDA);
    auto made = empty_sparse(host, c10::DispatchKey::SparseCUDA);
    fill_sparse(made.unsafeGetTensorImpl(), host, [&](const at::Tensor& part) { return up(part); });
    return made;
  }

  std::map<c10::TensorImpl*, at::Tensor> aliases_;    ///< Of each device tensor.
  std::map<c10::TensorImpl*, at::Tensor> originals_;  ///< Of each tensor that the kernel is given.
  /// By the host's: the device's and the host's.
  std::map<c10::StorageImpl*, std::pair<c10::Storage, c10::Storage>> storages_;
};

}  // namespace simulator

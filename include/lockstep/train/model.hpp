#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/core/crc32c.hpp>
#include <lockstep/core/seed.hpp>
#include <lockstep/train/model_ref.hpp>

#include <fmt/ranges.h>

#include <string>
#include <unordered_set>
#include <vector>

namespace lockstep {

namespace detail {

struct NamedTensor {
  std::string name;
  at::Tensor tensor;
};

/// Drops absent tensors (the bias of a layer that has none), and keeps a tied one under its first name.
inline std::vector<NamedTensor> distinct(const torch::OrderedDict<std::string, at::Tensor>& tensors) {
  std::vector<NamedTensor> kept;
  std::unordered_set<const c10::TensorImpl*> seen;
  for (const auto& item : tensors) {
    if (item->defined() && seen.insert(item->unsafeGetTensorImpl()).second)
      kept.push_back({item.key(), *item});
  }
  return kept;
}

inline std::vector<NamedTensor> weights_of(const torch::nn::Module& model) {
  auto weights = distinct(model.named_parameters());
  for (auto& buffer : distinct(model.named_buffers())) weights.push_back(std::move(buffer));
  return weights;
}

inline std::uint32_t checksum_of(const at::Tensor& tensor) {
  const auto values = tensor.detach().cpu().contiguous();
  return crc32c(values.const_data_ptr(), values.nbytes());
}

/// Collective. Refuses models that differ in form, then gives every rank the main rank's values.
inline void make_replicas_equal(const Group& group, const std::string& name, ModelRef model) {
  const auto weights = weights_of(*model);
  NamedTexts forms;
  for (const auto& [key, tensor] : weights) {
    require(tensor.device() == group.device(),
            "{}: {} is on {}, but this rank computes on {}; call model->to(group.device()) first", name, key,
            tensor.device().str(), group.device().str());
    forms.emplace_back(
        fmt::format("{}.{}", name, key),
        fmt::format("{} {} with strides {}{}", c10::toString(tensor.scalar_type()), tensor.sizes().vec(),
                    tensor.strides().vec(), tensor.requires_grad() ? "" : ", frozen"));
  }
  require_agreement(group, forms);
  for (const auto& weight : weights) group.broadcast(weight.tensor.detach());
}

}  // namespace detail

/// A 64-bit digest of the bytes of all parameters and buffers. It is for comparing runs, not for security.
inline std::uint64_t weights_digest(const torch::nn::Module& model) {
  std::uint64_t digest = 0;
  for (const auto& weight : detail::weights_of(model)) {
    digest = detail::absorb(digest, detail::checksum_of(weight.tensor));
  }
  return digest;
}
inline std::uint64_t weights_digest(ModelRef model) { return weights_digest(*model); }

/// Collective. Throws `GroupError` on every rank, naming the first parameter or buffer that differs.
inline void check_replicas(const Group& group, ModelRef model) {
  if (group.size() == 1) return;
  const auto weights = detail::weights_of(*model);
  std::vector<std::uint32_t> checksums;
  checksums.reserve(weights.size());
  for (const auto& weight : weights) checksums.push_back(detail::checksum_of(weight.tensor));

  const auto by_rank = group.all_gather(checksums);
  for (std::size_t index = 0; index < weights.size(); ++index) {
    for (std::size_t rank = 1; rank < by_rank.size(); ++rank) {
      detail::require<GroupError>(
          by_rank[rank].size() == by_rank[0].size() && by_rank[rank][index] == by_rank[0][index],
          "check_replicas: {} differs between rank 0 and rank {}; look for code that changes it on some "
          "ranks only, or for ranks on unlike hardware",
          weights[index].name, rank);
    }
  }
}

}  // namespace lockstep

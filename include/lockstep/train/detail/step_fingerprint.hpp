#pragma once

#include <lockstep/comm/detail/collectives.hpp>
#include <lockstep/comm/group.hpp>
#include <lockstep/core/detail/crc32c.hpp>
#include <lockstep/model/detail/modules.hpp>

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// What a reduction has given.
struct UpdateSums {
  std::string model;
  std::vector<std::pair<std::int64_t, double>> losses;  ///< By micro-batch.
  /// Last layer first. Each is defined on one rank.
  std::vector<NamedTensor> gradients;
  double lr;
};

using NamedDigests = std::vector<std::pair<std::string, std::uint32_t>>;

/// Digests of the step under way, from all ranks.
class StepFingerprint {
 public:
  struct MicroBatch {
    std::vector<std::int64_t> indices{};
    std::uint32_t digest = 0;

    void fields(auto&& field) {
      field("indices", indices);
      field("digest", digest);
    }
  };

  struct Update {
    std::string model;
    std::vector<std::pair<std::int64_t, double>> losses;
    NamedDigests gradients;
    double lr;
  };

  explicit StepFingerprint(Group group) : group_(std::move(group)) {}

  const std::map<std::int64_t, MicroBatch>& data() const { return data_; }
  const std::vector<Update>& updates() const { return updates_; }

  void begin_step() {
    own_.clear();
    data_.clear();
    updates_.clear();
  }

  void begin_micro_batch(std::int64_t index, std::vector<std::int64_t> indices) {
    own_[index] = {std::move(indices)};
  }

  void add_data(std::int64_t index, const at::Tensor& tensor) {
    const auto checksum = checksum_of(tensor.layout() == at::kStrided ? tensor : tensor.to_dense());
    own_[index].digest = crc32c(&checksum, sizeof(checksum), own_[index].digest);
  }

  /// Collective.
  void add_update(const UpdateSums& sums) {
    std::vector<std::uint32_t> digests;
    auto& update = updates_.emplace_back(Update{sums.model, sums.losses, {}, sums.lr});
    for (const auto& [name, tensor] : sums.gradients) {
      digests.push_back(tensor.defined() ? checksum_of(tensor) : 0);
      update.gradients.emplace_back(name, 0);
    }
    const std::vector<std::pair<std::int64_t, MicroBatch>> data(own_.begin(), own_.end());
    own_.clear();
    for (const auto& [their_digests, their_data] : all_gather_encoded(group_, std::pair(digests, data))) {
      for (std::size_t index = 0; index < digests.size(); ++index)
        update.gradients[index].second |= their_digests[index];
      data_.insert(their_data.begin(), their_data.end());
    }
  }

 private:
  Group group_;
  std::map<std::int64_t, MicroBatch> own_;  ///< Not yet sent.
  std::map<std::int64_t, MicroBatch> data_;
  std::vector<Update> updates_;
};

}  // namespace lockstep::detail

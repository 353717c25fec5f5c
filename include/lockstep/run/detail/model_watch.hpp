#pragma once

#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/model/detail/modules.hpp>
#include <lockstep/model/model_ref.hpp>

#include <string>
#include <unordered_set>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// Refuses a model that is no longer the one which the run took, and so would not come back from a
/// checkpoint.
class ModelWatch {
 public:
  ModelWatch(std::string name, ModelRef model)
      : name_(std::move(name)), model_(std::move(model)), weights_(unique_weights(*model_)) {
    for (const auto& weight : weights_) known_.insert(weight.tensor.unsafeGetTensorImpl());
  }

  void note_start() { was_held_ = !is_abandoned(model_); }

  void require_held() const {
    require<UsageError>(
        !was_held_ || !is_abandoned(model_),
        "Run: the holder of '{}' was given another module, which no checkpoint would have; copy the "
        "weights into the first instead, as average_weights(target, source, 1) does",
        name_);
  }

  void require_same_weights() const {
    for (const auto& weight : unique_weights(*model_)) {
      require<UsageError>(
          known_.contains(weight.tensor.unsafeGetTensorImpl()),
          "Run: {}.{} was registered or replaced after the run took the model, so ranks would not keep it "
          "equal, nor a resume find it; complete the model first",
          name_, weight.name);
    }
  }

 private:
  std::string name_;
  ModelRef model_;
  std::vector<NamedTensor> weights_;  ///< Held, so that no new tensor takes the address of one.
  std::unordered_set<const void*> known_;
  bool was_held_ = false;
};

}  // namespace lockstep::detail

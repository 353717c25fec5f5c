#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/core/detail/crc32c.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/model/detail/modules.hpp>
#include <lockstep/model/optimizers.hpp>
#include <lockstep/random/detail/generators.hpp>
#include <lockstep/train/detail/optimizer_fields.hpp>
#include <lockstep/train/detail/reducer.hpp>
#include <lockstep/train/detail/sharding.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty_like.h>
#include <ATen/ops/where.h>
#include <c10/core/GradMode.h>
#include <c10/util/ScopeExit.h>
#include <torch/optim/optimizer.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <unordered_map>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// A model's optimizers, and where their state is: on which rank, and with which fp32 master copies.
class ModelOptimizers {
 public:
  /// Collective.
  ModelOptimizers(Group group, std::string name, const std::vector<NamedTensor>& parameters,
                  const Optimizers& optimizers, bool sharded, bool master_weights)
      : group_(std::move(group)),
        name_(std::move(name)),
        all_(optimizers.begin(), optimizers.end()),
        master_weights_(master_weights) {
    require_own(parameters);
    if (sharded && group_.size() > 1) choose_owners_of(parameters);
    for (auto* optimizer : all_) {
      if (group_.size() > 1) collect_shards(*optimizer, parameters);
      for (const auto& [unused, parameter] : parameters) fit_state(*optimizer, parameter);
    }
  }

  /// True if the optimizers alone no longer hold all their state, and no checkpoint has been told of the
  /// rest.
  bool has_unsaved_state() const {
    return !is_saved_ && (is_sharded() || std::ranges::any_of(masters_, [](const auto& entry) {
                            return entry.second.defined();
                          }));
  }
  void note_saved() { is_saved_ = true; }

  int ranks() const { return group_.size(); }
  const std::vector<torch::optim::Optimizer*>& all() const { return all_; }
  bool is_sharded() const { return !owners_.empty(); }

  bool keeps_state_of(const at::Tensor& parameter) const {
    const auto found = owners_.find(parameter.unsafeGetTensorImpl());
    return found == owners_.end() || found->second == group_.rank();
  }

  /// The owner of each parameter. Empty unless the optimizers are sharded.
  std::vector<int> owners_of(const std::vector<at::Tensor>& parameters) const {
    std::vector<int> owners(is_sharded() ? parameters.size() : 0);
    for (std::size_t index = 0; index < owners.size(); ++index)
      owners[index] = owners_.at(parameters[index].unsafeGetTensorImpl());
    return owners;
  }

  bool needs_master(const at::Tensor& parameter) const {
    return master_weights_ && parameter.is_floating_point() && parameter.element_size() == 2;
  }
  /// The fp32 copy of a parameter, which is undefined until its first step.
  at::Tensor& master_of(const at::Tensor& parameter) { return masters_[parameter.unsafeGetTensorImpl()]; }

  /// True if the parameter's optimizer steps only the rows of a sparse gradient, to the same result.
  bool takes_sparse_gradient(const at::Tensor& parameter) const {
    const auto* optimizer = holder_of(parameter);
    if (optimizer == nullptr || parameter.element_size() < 4) return false;
    return std::ranges::all_of(optimizer->param_groups(), [&](const auto& group) {
      if (typeid(*optimizer) == typeid(torch::optim::Adagrad))
        return static_cast<const torch::optim::AdagradOptions&>(group.options()).weight_decay() == 0;
      const auto* sgd = dynamic_cast<const torch::optim::SGDOptions*>(&group.options());
      return typeid(*optimizer) == typeid(torch::optim::SGD) && sgd->momentum() == 0 &&
             sgd->weight_decay() == 0;
    });
  }

  /// Null if no optimizer has the parameter.
  const torch::optim::Optimizer* holder_of(const at::Tensor& parameter) const {
    const auto found = holders_.find(parameter.unsafeGetTensorImpl());
    return found == holders_.end() ? nullptr : found->second;
  }

  /// Refuses a parameter that the program has since given an optimizer, unless it is one of the model's.
  void require_own(const std::vector<NamedTensor>& parameters) {
    auto next = held_.begin();
    bool is_same = true;
    for_each_held([&](auto* /*optimizer*/, const at::Tensor& tensor) {
      is_same = is_same && next != held_.end() && tensor.is_same(*next);
      if (is_same) ++next;
    });
    if (is_same && next == held_.end()) return;
    for (auto* optimizer : all_) require_usable_optimizers(name_, parameters, *optimizer);
    held_.clear();
    holders_.clear();
    for_each_held([&](auto* optimizer, const at::Tensor& tensor) {
      holders_[held_.emplace_back(tensor).unsafeGetTensorImpl()] = optimizer;
    });
  }

  /// Of the rates and other options of LibTorch's kinds of optimizer.
  std::uint32_t checksum_of_options() const {
    std::uint32_t checksum = 0;
    for (auto* optimizer : all_) {
      const auto* kind = kind_of(*optimizer);
      if (kind == nullptr) continue;
      for (auto& group : optimizer->param_groups()) {
        for (const auto& [name, number] : kind->option_fields(group.options()).numbers)
          checksum = crc32c(number, sizeof(*number), checksum);
      }
    }
    return checksum;
  }

  /// Collective if the optimizers are sharded. Steps the parameters that were `used`, by the reducer's sums.
  void step(Reducer& reducer, std::vector<bool> used, std::int64_t bucket_bytes) {
    const auto& parameters = reducer.parameters();
    std::vector<std::size_t> mastered;
    for (std::size_t index = 0; index < parameters.size(); ++index) {
      const bool own = used[index] && keeps_state_of(parameters[index]);
      if (own && needs_master(parameters[index])) mastered.push_back(index);
      used[index] = own && !needs_master(parameters[index]);
    }
    reducer.give_gradients(used);
    step_with_masters(reducer, mastered);
    if (is_sharded()) share_from_owners(group_, parameters, owners_of(parameters), bucket_bytes);
  }

 private:
  template <class Visit>
  void for_each_held(const Visit& visit) const {
    for (auto* optimizer : all_) {
      for (const auto& group : optimizer->param_groups()) {
        for (const auto& tensor : group.params()) visit(optimizer, tensor);
      }
    }
  }

  /// The parameters that are trained at the start are balanced first, apart from the frozen ones.
  void choose_owners_of(const std::vector<NamedTensor>& parameters) {
    std::vector<std::int64_t> loads(group_.size());
    for (const bool trained : {true, false}) {
      std::vector<const void*> tensors;
      std::vector<std::int64_t> sizes;
      for (auto each = parameters.rbegin(); each != parameters.rend(); ++each) {
        if (each->tensor.requires_grad() != trained) continue;
        tensors.push_back(each->tensor.unsafeGetTensorImpl());
        sizes.push_back(each->tensor.numel());
      }
      const auto owners = choose_owners(sizes, loads);
      for (std::size_t index = 0; index < owners.size(); ++index) owners_[tensors[index]] = owners[index];
    }
  }

  /// Collective. An earlier run may have sharded the optimizer. A parameter's state then stays on its rank
  /// or, if this run has no shards, goes to all.
  void collect_shards(torch::optim::Optimizer& optimizer, const std::vector<NamedTensor>& parameters) {
    std::vector<std::uint8_t> own;
    own.reserve(parameters.size());
    for (const auto& each : parameters)
      own.push_back(optimizer.state().count(each.tensor.unsafeGetTensorImpl()) > 0);
    const auto by_rank = group_.all_gather(own);
    for (std::size_t index = 0; index < parameters.size(); ++index) {
      const auto has_state = [&](const auto& flags) { return flags[index] != 0; };
      if (std::ranges::count_if(by_rank, has_state) != 1) continue;
      const auto holder = static_cast<int>(std::ranges::find_if(by_rank, has_state) - by_rank.begin());
      if (is_sharded()) {
        owners_[parameters[index].tensor.unsafeGetTensorImpl()] = holder;
      } else {
        broadcast_state(optimizer, parameters[index].tensor, holder);
      }
    }
  }

  /// Collective.
  void broadcast_state(torch::optim::Optimizer& optimizer, const at::Tensor& parameter, int holder) const {
    const auto* kind = kind_of(optimizer);
    require<UsageError>(
        is_stock(optimizer, kind),
        "{}: each rank has a part of its optimizer's state, as an earlier run has sharded it; set "
        "shard_optimizer here too, or make a new optimizer",
        name_);
    auto& state = optimizer.state()[parameter.unsafeGetTensorImpl()];
    if (group_.rank() != holder) state = kind->new_state();
    const auto fields = kind->state_fields(*state);
    if (fields.step != nullptr) *fields.step = group_.broadcast(*fields.step, holder);
    for (const auto& [name, tensor] : fields.tensors) {
      const int type =
          group_.broadcast(tensor->defined() ? static_cast<int>(tensor->scalar_type()) : -1, holder);
      if (type < 0) continue;
      if (group_.rank() != holder)
        *tensor = at::empty_like(parameter.detach(), static_cast<at::ScalarType>(type));
      group_.broadcast(*tensor, holder);
    }
  }

  /// An optimizer may have state before its first step here.
  void fit_state(torch::optim::Optimizer& optimizer, const at::Tensor& parameter) const {
    const auto found = optimizer.state().find(parameter.unsafeGetTensorImpl());
    if (found == optimizer.state().end()) return;
    const auto* kind = kind_of(optimizer);
    if (!keeps_state_of(parameter)) {
      optimizer.state().erase(found);
    } else if (const auto* state = found->second.get(); needs_master(parameter) && kind != nullptr &&
                                                        state != nullptr &&
                                                        typeid(*state) == *kind->state_type) {
      for (const auto& [name, tensor] : kind->state_fields(*found->second).tensors) {
        if (tensor->defined()) *tensor = tensor->to(at::kFloat);
      }
    }
  }

  /// During the step, the `mastered` parameters hold their masters' data, so that any optimizer works on
  /// these.
  void step_with_masters(const Reducer& reducer, const std::vector<std::size_t>& mastered) {
    std::vector<std::pair<at::Tensor, at::Tensor>> swapped;
    const auto swap_back = c10::make_scope_exit([&] {
      for (const auto& [parameter, narrow] : swapped) {
        parameter.mutable_grad().reset();
        auto& master = master_of(parameter) = parameter.variable_data();
        parameter.set_data(narrow.copy_(master));
      }
    });
    for (const auto index : mastered) {
      const auto& parameter = reducer.parameters()[index];
      const auto& narrow = swapped.emplace_back(parameter, parameter.variable_data()).second;
      auto& master = master_of(parameter);
      // Where the program has changed a weight, that counts.
      if (master.defined())
        at::where_out(master, master.to(narrow.dtype()) == narrow, master, narrow.to(at::kFloat));
      parameter.set_data(master.defined() ? master : narrow.to(at::kFloat));
      parameter.mutable_grad() = reducer.sum(index);
    }
    for (auto* optimizer : all_) {
      const auto drawn = [&] {
        return is_sharded() ? generator_positions(group_.device()) : GeneratorPositions();
      };
      const auto before = drawn();
      optimizer->step();
      require<UsageError>(drawn() == before,
                          "{}: shard_optimizer is on, but its optimizer draws random numbers, which would "
                          "depend on the layout; turn sharding off",
                          name_);
      if (is_sharded() && optimizer->state().empty()) require_no_hidden_state(*optimizer);
    }
  }

  void require_no_hidden_state(const torch::optim::Optimizer& optimizer) const {
    require<UsageError>(is_stock(optimizer, kind_of(optimizer)) || !has_gradient(&optimizer),
                        "{}: shard_optimizer is on, but its optimizer keeps nothing in state(), so no "
                        "checkpoint could move its "
                        "state between ranks; keep that there, or turn sharding off",
                        name_);
  }

  Group group_;
  std::string name_;
  std::vector<torch::optim::Optimizer*> all_;
  bool master_weights_;
  bool is_saved_ = false;
  std::vector<at::Tensor> held_;  ///< The optimizers' parameters, as they were last checked.
  std::unordered_map<const void*, const torch::optim::Optimizer*> holders_;
  std::unordered_map<const void*, int> owners_;
  std::unordered_map<const void*, at::Tensor> masters_;
};

}  // namespace lockstep::detail

#pragma once

#include <lockstep/checkpoint/detail/entries.hpp>
#include <lockstep/checkpoint/detail/json_writer.hpp>
#include <lockstep/checkpoint/detail/optimizer_state.hpp>
#include <lockstep/checkpoint/detail/restore.hpp>
#include <lockstep/checkpoint/detail/saved_objects.hpp>
#include <lockstep/checkpoint/detail/tensor_marks.hpp>
#include <lockstep/checkpoint/detail/tensor_origins.hpp>
#include <lockstep/core/detail/crc32c.hpp>
#include <lockstep/model/detail/modules.hpp>
#include <lockstep/run/detail/run_state.hpp>
#include <lockstep/train/detail/optimizer_fields.hpp>
#include <lockstep/train/detail/trained_model.hpp>
#include <lockstep/train/detail/trainer.hpp>
#include <lockstep/train/scheduler.hpp>
#include <lockstep/train/update.hpp>

#include <c10/util/FunctionRef.h>
#include <c10/util/ScopeExit.h>
#include <fmt/format.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// All that a checkpoint would hold as a step ends, to be had again until the next update. What is small is
/// copied. Of weights and optimizer state it knows only whether they are still the same.
class StepMark {
 public:
  StepMark(const Trainer& trainer, SavedObjects& objects, RunState& state)
      : objects_(objects), state_(state) {
    std::set<std::string> ours{"run"};
    for (const auto& model : trainer.trained()) {
      trained_.push_back({model.get(), model->scheduler()});
      ours.insert({model->name() + "/update", model->name() + "/scheduler"});
    }
    for (auto* entry : objects.all<ObjectEntry>()) {
      if (!ours.contains(entry->name())) added_.push_back(entry);
    }
    for (const auto* entry : objects.all<ModelEntry>()) add_model(entry->name(), entry->model());
    for (const auto* entry : objects.all<OptimizersEntry>()) {
      for (auto* optimizer : entry->optimizers()) optimizers_.push_back({optimizer});
    }
  }

  std::int64_t step() const { return noted_state_.progress.steps; }

  void take() {
    noted_state_ = state_;
    for (auto& [model, scheduler, update] : trained_) {
      scheduler = model->scheduler();
      update = model->state();
    }
    for (auto& mark : optimizers_) mark = OptimizerMark::of(*mark.optimizer);
    parameter_marks_.take(parameters_);
    buffer_marks_.take(buffers_);
    flags_.clear();
    for (const auto& parameter : parameters_) flags_.push_back(parameter.tensor.requires_grad());
    for (const auto& module : modules_) flags_.push_back(module->is_training());
    if (!added_.empty()) take_added();
  }

  /// Of what may differ between ranks. Never 0.
  std::uint32_t checksum() const {
    auto crc = crc32c(flags_.data(), flags_.size());
    if (added_.empty()) return crc | 1;
    const auto text = added_state_.objects.dump();
    return added_marks_.checksum(crc32c(text.data(), text.size(), crc)) | 1;
  }

  /// What has changed since the mark and cannot be put back, if anything.
  std::optional<std::string> find_lost() const {
    for (const auto* marks : {&parameter_marks_, &buffer_marks_, &added_marks_}) {
      if (auto name = marks->find_lost()) return name;
    }
    for (const auto& mark : optimizers_) {
      const auto now = OptimizerMark::of(*mark.optimizer);
      if (now.options.size() != mark.options.size() || now.tally != mark.tally) return "an optimizer's state";
    }
    return std::nullopt;
  }

  /// Calls `use` with the run as it was at the mark, and then makes it as it is now. Nothing may be lost.
  void go_back_for(c10::function_ref<void()> use) {
    Restore present(objects_);
    present.remember(added_);
    exchange();
    const auto forward = c10::make_scope_exit([&] { ignoring_device_errors([&] { exchange(); }); });
    auto added = added_state_;
    for (std::size_t index = 0; auto& [name, tensor] : added.file.tensors)
      tensor = added_marks_.values(index++);
    read_own_snapshot(objects_, added_, added, [](const std::string&, const auto& read) { read(); });
    for (auto* entry : objects_.all<ModelEntry>()) {
      entry->flags().note_modes([&](const torch::nn::Module& module) {
        const auto found = std::ranges::find(modules_, &module, [](const auto& each) { return each.get(); });
        return found == modules_.end() ? module.is_training()
                                       : flags_[parameters_.size() + (found - modules_.begin())] != 0;
      });
    }
    use();
  }

 private:
  static constexpr std::size_t room_bytes = 16 << 20;

  struct TrainedMark {
    TrainedModel* model;
    Scheduler scheduler;
    UpdateState update{};
  };

  struct OptimizerMark {
    torch::optim::Optimizer* optimizer;
    std::vector<GroupOptions> options{};
    std::uint64_t tally = 0;  ///< Changes with the parameters that it has, and the tensors of their state.

    static OptimizerMark of(torch::optim::Optimizer& optimizer) {
      const auto* kind = kind_of(optimizer);
      OptimizerMark mark{&optimizer};
      for (auto& group : optimizer.param_groups()) {
        mark.options.push_back(options_of(group.options(), kind));
        mark.tally += group.params().size();
      }
      for (const auto& [parameter, state] : optimizer.state()) {
        auto* held = state.get();
        mark.tally += reinterpret_cast<std::uintptr_t>(held);
        if (held == nullptr || kind == nullptr || typeid(*held) != *kind->state_type) continue;
        for (const auto& [name, tensor] : kind->state_fields(*held).tensors) {
          if (tensor->defined())
            mark.tally +=
                reinterpret_cast<std::uintptr_t>(tensor->unsafeGetTensorImpl()) + version_of(*tensor);
        }
      }
      return mark;
    }
  };

  void add_model(const std::string& name, const ModelRef& model) {
    for (const auto& [path, tensor] : distinct(model->named_parameters()))
      parameters_.push_back({fmt::format("{}.{}", name, path), tensor});
    for (const auto& [path, tensor] : distinct(model->named_buffers())) {
      const auto is_this = [&, tensor = tensor](const NamedTensor& known) {
        return known.tensor.is_same(tensor);
      };
      if (std::ranges::none_of(buffers_, is_this))
        buffers_.push_back({fmt::format("{}.{}", name, path), tensor});
    }
    modules_.emplace_back(std::shared_ptr<void>(), &*model);
    for (auto& part : model->modules(/*include_self=*/false)) modules_.push_back(std::move(part));
    if (const auto& own = own_state_of(model); own.object != nullptr)
      added_.push_back(module_states_.emplace_back(std::make_unique<ObjectEntry>(name, own, false)).get());
  }

  void take_added() {
    const auto present = SavedObjects::survey(added_);
    const TensorOrigins origins(objects_.initial_tensors(), present);
    added_state_ = {};
    for (auto* entry : added_)
      SavedObjects::write(*entry, JsonWriter(added_state_, Walk::checksum, &origins));
    std::vector<NamedTensor> tensors;
    for (const auto& [name, tensor] : added_state_.file.tensors) tensors.push_back({name, tensor});
    added_marks_.take(tensors);
  }

  /// Exchanges the run's own state with the mark's.
  void exchange() {
    std::swap(state_, noted_state_);
    for (auto& [model, scheduler, update] : trained_) {
      std::swap(model->scheduler(), scheduler);
      model->restore(std::exchange(update, model->state()));
    }
    for (auto& [optimizer, options, tally] : optimizers_) {
      const auto noted = std::exchange(options, OptimizerMark::of(*optimizer).options);
      for (std::size_t group = 0; group < noted.size(); ++group)
        set_options(optimizer->param_groups()[group].options(), kind_of(*optimizer), noted[group]);
    }
    std::vector<std::uint8_t> present;
    present.reserve(parameters_.size());
    for (const auto& parameter : parameters_) present.push_back(parameter.tensor.requires_grad());
    for (std::size_t index = 0; index < present.size(); ++index) {
      if (std::exchange(flags_[index], present[index]) != present[index])
        parameters_[index].tensor.set_requires_grad(present[index] == 0);
    }
    buffer_marks_.exchange();
  }

  SavedObjects& objects_;
  RunState& state_;
  std::vector<NamedTensor> parameters_, buffers_;
  std::vector<std::shared_ptr<torch::nn::Module>> modules_;
  std::vector<std::unique_ptr<ObjectEntry>> module_states_;
  Entries added_;  ///< The program's objects, and the `state()` of its modules.

  RunState noted_state_;
  std::vector<TrainedMark> trained_;
  std::vector<OptimizerMark> optimizers_;
  std::vector<std::uint8_t> flags_;  ///< Whether each parameter is trained, then whether each module trains.
  SavedState added_state_;
  TensorMarks parameter_marks_{0}, buffer_marks_{room_bytes}, added_marks_{room_bytes};
};

}  // namespace lockstep::detail

#pragma once

#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/ir/constants.h>
#include <torch/csrc/jit/passes/inliner.h>

#include <cstddef>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace lockstep::detail {

inline std::vector<torch::jit::Node*> nodes_in(torch::jit::Graph& graph) {
  std::vector<torch::jit::Node*> nodes;
  for (auto* node : graph.nodes()) nodes.push_back(node);
  for (std::size_t next = 0; next < nodes.size(); ++next) {
    for (auto* block : nodes[next]->blocks()) {
      for (auto* node : block->nodes()) nodes.push_back(node);
    }
  }
  return nodes;
}

/// Scripted code may assign to its module's attributes. Only buffers are reset for each micro-batch and
/// saved, and only as the tensors that they were at first.
class ScriptState {
 public:
  explicit ScriptState(const torch::jit::Module& module) {
    std::set<std::string> assigned;
    for (const auto& part : module.modules()) {
      for (const auto& method : part.get_methods()) {
        for (const auto* node : nodes_in(*method.graph())) {
          if (node->kind() == c10::prim::SetAttr) assigned.insert(node->s(c10::attr::name));
        }
      }
    }
    for (const auto& part : module.named_modules()) {
      const auto type = part.value.type();
      for (std::size_t slot = 0; slot < type->numAttributes(); ++slot) {
        const auto& name = type->getAttributeName(slot);
        const auto& value = part.value._ivalue()->getSlot(slot);
        if (name == "training" || !(value.isTensor() || value.isScalar())) continue;
        slots_.push_back({part.name.empty() ? name : part.name + '.' + name, part.value._ivalue(), slot,
                          value, type->is_buffer(slot), assigned.contains(name)});
      }
    }
  }

  /// Gives the code copies of the buffers that it is known to assign, since backward may need their earlier
  /// values.
  void lend_copies() const {
    for (const auto& slot : slots_) {
      if (slot.is_assigned && slot.is_buffer) slot.object->setSlot(slot.index, slot.first.toTensor().clone());
    }
  }

  void take_back_assignments() const {
    for (const auto& [name, object, slot, first, is_buffer, is_assigned] : slots_) {
      const auto now = object->getSlot(slot);
      if (first.isTensor() ? now.is(first) : now == first) continue;
      object->setSlot(slot, first);
      require<UsageError>(
          is_buffer && now.isTensor() && now.toTensor().sizes() == first.toTensor().sizes() &&
              now.toTensor().dtype() == first.toTensor().dtype(),
          "ScriptModel: its code assigns {}, which would then differ between ranks and be lost at "
          "a resume; make it a buffer that keeps its shape and dtype",
          name);
      const at::NoGradGuard no_grad;
      first.toTensor().copy_(now.toTensor());
    }
  }

 private:
  struct Slot {
    std::string name;
    c10::intrusive_ptr<c10::ivalue::Object> object;
    std::size_t index;
    c10::IValue first;
    bool is_buffer;
    bool is_assigned;
  };

  std::vector<Slot> slots_;
};

/// Tracing makes a constant of the mode that dropout and batch norm take.
inline void require_traced_mode(const torch::jit::Method& method, bool training) {
  const auto graph = method.graph()->copy();
  torch::jit::Inline(*graph);
  std::string fixed;
  for (const auto* node : nodes_in(*graph)) {
    if (node->kind() == c10::prim::GetAttr && node->s(c10::attr::name) == "training") return;
    const auto* schema = node->maybeSchema();
    for (const char* name : {"train", "training"}) {
      const auto index = schema != nullptr ? schema->argumentIndexWithName(name) : std::nullopt;
      if (index && torch::jit::constant_as<bool>(node->input(*index)) == !training) fixed = schema->name();
    }
  }
  require<UsageError>(fixed.empty(),
                      "ScriptModel: {} runs in {} mode, but its {} is fixed in the other, as torch.jit.trace "
                      "does; put the model in that mode, or use torch.jit.script or lockstep_export",
                      method.name(), training ? "train()" : "eval()", fixed);
}

}  // namespace lockstep::detail

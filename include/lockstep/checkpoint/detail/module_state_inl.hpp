#pragma once

#include <lockstep/checkpoint/detail/module_state.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/text.hpp>
#include <lockstep/model/detail/state_visitor.hpp>

#include <torch/nn/module.h>

#include <map>
#include <string>

namespace lockstep::detail {

LOCKSTEP_INLINE void write_module(const StateWriter& writer, const torch::nn::Module& module,
                                  const WeightDigests& omitted) {
  if (!omitted.empty()) {
    const auto digests = writer.field(frozen_field);
    for (const auto& [name, digest] : omitted) digests.field(name).text(digest);
  }
  const auto section = writer.section(weights_section);
  section.begin_fields();
  std::map<const void*, std::string> paths;
  for (const auto& [name, tensor] : state_dict(module)) {
    if (omitted.contains(name)) continue;
    const auto field = section.field(name);
    const auto [first, is_first] = paths.emplace(tensor.unsafeGetTensorImpl(), field.path());
    is_first ? field.weight(tensor) : field.tensor_at(first->second);
  }
}

LOCKSTEP_INLINE void read_module(const StateReader& reader, const torch::nn::Module& module) {
  const OmittedWeights omitted(saved_digests(reader), module);
  require(omitted.other.empty(),
          "in {}, the checkpoint was trained on other frozen weights ({}), and does not hold them; load that "
          "base "
          "before the resume",
          reader.path(), first_few(omitted.other));
  const WeightMatch match(module, saved_weights(reader), /*convert_dtype=*/false, omitted.same,
                          [&](const at::Tensor& saved) { return reader.values(saved); });
  const auto problems = match.problems(false, false);
  require(problems.empty(), "in {}, {}", reader.path(), problems);
  if (!reader.applies()) return;
  for (const auto& [target, saved] : match.copies) reader.restore_weight(target, saved);
}

}  // namespace lockstep::detail

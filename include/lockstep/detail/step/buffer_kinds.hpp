#pragma once

#include <lockstep/detail/base/lists.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/state/mirror_module.hpp>
#include <lockstep/detail/step/model_tensors.hpp>
#include <lockstep/train/model_ref.hpp>

#include <algorithm>
#include <cstddef>
#include <string>
#include <vector>

namespace lockstep::detail {

/// A model's buffers, sorted by what its `BufferOptions` say of them.
struct BufferKinds {
  std::vector<NamedTensor> constant;
  std::vector<NamedTensor> changing;
  std::vector<std::size_t> summed;  ///< Indices into `changing`.

  explicit BufferKinds(const ModelRef& model) {
    const auto& options = model.buffer_options();
    const auto all = distinct(model->named_buffers());
    for (const auto* names : {&options.constant, &options.summed}) {
      for (const auto& name : *names) require_known(name, all);
    }
    const auto known_constant = MirrorModule::notes_in(*model).constant;
    for (const auto& buffer : all) {
      const auto is_in = [&](const std::vector<std::string>& names) {
        return std::ranges::any_of(names, [&](const std::string& name) { return answers_to(buffer, name); });
      };
      const bool is_summed = is_in(options.summed);
      require(!is_summed || !is_in(options.constant),
              "BufferOptions: {} is both constant and summed; name it once", buffer.name);
      require(!is_summed || !(buffer.tensor.is_complex() || buffer.tensor.scalar_type() == at::kBool),
              "BufferOptions: {} is {}, which cannot be summed; use real numbers", buffer.name,
              c10::toString(buffer.tensor.scalar_type()));
      if (is_summed) summed.push_back(changing.size());
      const bool is_constant =
          is_in(options.constant) || (known_constant.contains(buffer.name) && !is_summed);
      (is_constant ? constant : changing).push_back(buffer);
    }
  }

 private:
  static bool answers_to(const NamedTensor& buffer, const std::string& name) {
    return buffer.name == name || buffer.name.ends_with('.' + name);
  }

  static void require_known(const std::string& name, const std::vector<NamedTensor>& all) {
    std::vector<std::string> names;
    for (const auto& buffer : all) {
      if (answers_to(buffer, name)) return;
      names.push_back(buffer.name);
    }
    fail("BufferOptions: the model has no buffer '{}'; choose from [{}]", name, first_few(names));
  }
};

}  // namespace lockstep::detail

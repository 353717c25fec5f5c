#pragma once

#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/text.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/model/detail/modules.hpp>
#include <lockstep/model/detail/tensors.hpp>
#include <lockstep/model/model_ref.hpp>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <utility>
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

/// Checks that forward leaves alone the buffers that were declared constant: by their versions, and in the
/// first micro-batch by their values too.
class ConstantBuffers {
 public:
  ConstantBuffers(std::vector<NamedTensor> buffers, bool by_values)
      : buffers_(std::move(buffers)), by_values_(by_values) {}

  void begin_pass() { marks_ = marks(); }

  void end_micro_batch() {
    const auto now = marks();
    for (std::size_t index = 0; index < now.size(); ++index) {
      require<UsageError>(now[index] == marks_[index],
                          "lockstep: forward changed the buffer {}, which is declared constant; take it out "
                          "of BufferOptions::constant",
                          buffers_[index].name);
    }
    if (std::exchange(by_values_, false)) begin_pass();
  }

 private:
  std::vector<std::pair<std::int64_t, std::uint32_t>> marks() const {
    std::vector<std::pair<std::int64_t, std::uint32_t>> all;
    all.reserve(buffers_.size());
    for (const auto& [name, tensor] : buffers_)
      all.emplace_back(version_of(tensor), by_values_ ? checksum_of(tensor) : 0);
    return all;
  }

  std::vector<NamedTensor> buffers_;
  bool by_values_;
  std::vector<std::pair<std::int64_t, std::uint32_t>> marks_;
};

}  // namespace lockstep::detail

#pragma once

#include <lockstep/core/error.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/step/buffer_copy.hpp>
#include <lockstep/detail/step/model_tensors.hpp>

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

namespace lockstep::detail {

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

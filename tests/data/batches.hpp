#pragma once

#include <lockstep/data/loader.hpp>

#include <numeric>

namespace support {

using Numbers = std::vector<std::int64_t>;

inline Numbers numbers_of(const at::Tensor& tensor) {
  const auto flat = tensor.to(at::kCPU, at::kLong).contiguous();
  return {flat.data_ptr<std::int64_t>(), flat.data_ptr<std::int64_t>() + flat.numel()};
}

inline Numbers between(std::int64_t begin, std::int64_t end) { return numbers_of(at::arange(begin, end)); }

Numbers read_epoch(auto& loader) {
  Numbers all;
  for (auto& step : loader) {
    for (auto& batch : step) std::ranges::copy(numbers_of(batch), std::back_inserter(all));
  }
  return all;
}

template <class Source>
auto first_batch(Source source, std::int64_t size) {
  lockstep::Loader loader(source, {.batch = size, .loader = {.shuffle = false}});
  return *(*loader.begin()).begin();
}

}  // namespace support

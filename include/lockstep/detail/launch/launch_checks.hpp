#pragma once

#include <lockstep/comm/launch_options.hpp>
#include <lockstep/detail/base/require.hpp>

#include <chrono>
#include <utility>

namespace lockstep::detail {

inline void validate_launch(const LaunchOptions& options, const char* who = "launch") {
  require(options.nproc >= 1 && options.nproc <= 1024, "launch: nproc is {}; give 1 to 1024", options.nproc);
  for (const auto& [name, limit] :
       {std::pair("timeout", options.timeout), std::pair("start_timeout", options.start_timeout),
        std::pair("main_first_timeout", options.main_first_timeout)}) {
    require(limit.count() > 0 && limit <= std::chrono::years(1),
            "{}: {} is {} ms; give more than 0, and a year at most", who, name, limit.count());
  }
  require(options.device != DeviceChoice::cpu || options.backend != Backend::nccl,
          "{}: backend is nccl but device is cpu; use Backend::gloo or DeviceChoice::cuda", who);
}

}  // namespace lockstep::detail

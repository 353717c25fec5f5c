#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>

namespace lockstep {

struct CheckpointInfo {
  std::filesystem::path path{};
  std::int64_t step = 0;
  std::optional<double> score{};
};

}  // namespace lockstep

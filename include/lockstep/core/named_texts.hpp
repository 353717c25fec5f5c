#pragma once

#include <string>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// Settings as text, for comparing ranks with each other and a resumed run with its checkpoint.
using NamedTexts = std::vector<std::pair<std::string, std::string>>;

}  // namespace lockstep::detail

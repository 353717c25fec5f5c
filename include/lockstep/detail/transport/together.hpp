#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/core/error.hpp>

#include <fmt/format.h>

#include <cstddef>
#include <exception>
#include <functional>
#include <string>

namespace lockstep::detail {

/// A letter for the type of the error, then its message.
inline std::string encode_error(const std::exception_ptr& error) {
  try {
    std::rethrow_exception(error);
  } catch (const OptionError& known) {
    return std::string("O") + known.what();
  } catch (const UsageError& known) {
    return std::string("U") + known.what();
  } catch (const FileError& known) {
    return std::string("F") + known.what();
  } catch (const std::exception& other) {
    return std::string("E") + other.what();
  } catch (...) {
    return "Ean exception of unknown type";
  }
}

/// Collective. Does `work` on each rank, and throws on all if it throws on any. `work` is not collective.
inline void succeed_together(const Group& group, const std::function<void()>& work) {
  std::exception_ptr own;
  try {
    work();
  } catch (...) {
    own = std::current_exception();
  }
  const auto errors = group.all_gather(own ? encode_error(own) : std::string());
  if (own) std::rethrow_exception(own);
  for (std::size_t rank = 0; rank < errors.size(); ++rank) {
    if (errors[rank].empty()) continue;
    const auto message = fmt::format("{} (on rank {})", errors[rank].substr(1), rank);
    if (errors[rank][0] == 'O') throw OptionError(message);
    if (errors[rank][0] == 'U') throw UsageError(message);
    if (errors[rank][0] == 'F') throw FileError(message);
    throw Error(message);
  }
}

}  // namespace lockstep::detail

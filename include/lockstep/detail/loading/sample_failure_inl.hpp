#pragma once

#include <lockstep/detail/base/inline.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/loading/sample_failure.hpp>

#include <c10/util/Exception.h>
#include <fmt/format.h>

#include <stdexcept>
#include <string_view>

namespace lockstep::detail {

LOCKSTEP_INLINE void rethrow_with_samples(const SampleFailure& failure) {
  const auto note = "while loading " + failure.samples;
  // Assigning to the standard base replaces the message and keeps the derived type.
  const auto append = [&]<class Base>(Base& error) {
    error = Base(fmt::format("{} ({})", error.Base::what(), note));
    return std::string_view(error.what()).find(note) != std::string_view::npos;
  };
  bool noted = true;
  try {
    std::rethrow_exception(failure.cause);
  } catch (c10::Error& error) {
    error.add_context(note);
  } catch (std::runtime_error& error) {
    noted = append(error);
  } catch (std::logic_error& error) {
    noted = append(error);
  } catch (...) {
    noted = false;
  }
  if (!noted) warn("an exception was thrown {}", note);
  std::rethrow_exception(failure.cause);
}

}  // namespace lockstep::detail

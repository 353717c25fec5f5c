#pragma once

#include <lockstep/detail/state/state_io.hpp>

#include <torch/nn/module.h>

#include <map>
#include <string>

namespace lockstep::detail {

/// No weight's name starts with a dot.
inline constexpr const char* module_state_field = ".state";

/// Of the weights in `omitted`, only those digests are written.
void write_module(const StateWriter& writer, const torch::nn::Module& module,
                  const std::map<std::string, std::string>& omitted = {});

void read_module(const StateReader& reader, const torch::nn::Module& module);

}  // namespace lockstep::detail

#ifndef LOCKSTEP_COMPILED
#include <lockstep/detail/state/module_state_inl.hpp>
#endif

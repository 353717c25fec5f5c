#pragma once

#include <lockstep/checkpoint/safetensors_contents.hpp>
#include <lockstep/core/error.hpp>

#include <filesystem>

namespace lockstep {

/// Writes a new file and renames it over `path`, so a failure leaves what was there. Creates missing folders.
/// Equal contents give equal bytes, whatever the tensors' device and strides.
void save_safetensors(const Safetensors& contents, const std::filesystem::path& path);

/// The tensors are on the CPU.
Safetensors load_safetensors(const std::filesystem::path& path);

}  // namespace lockstep

#ifndef LOCKSTEP_COMPILED
#include <lockstep/checkpoint/safetensors_inl.hpp>
#endif

#pragma once

#include <lockstep/core/error.hpp>
#include <lockstep/model/model_ref.hpp>

#include <torch/nn/module.h>

#include <filesystem>
#include <functional>
#include <string>
#include <vector>

namespace lockstep {

struct LoadWeightsOptions {
  std::string model{};         ///< The model's name in a checkpoint. Needed only if that has several models.
  std::string prefix{};        ///< Takes only the names that start with this, and removes it from them.
  bool allow_missing = false;  ///< Weights that the file lacks stay as they are.
  bool allow_unexpected = false;  ///< Tensors that the module lacks are ignored.
  bool convert_dtype = false;     ///< One floating-point type may be converted to another.
  /// Turns a name in the file, less the prefix, into the model's. An empty result passes over the tensor.
  std::function<std::string(const std::string&)> rename{};
};

struct ExportOptions {
  /// A tied weight is written under each of its names, as `load_state_dict` needs. Otherwise it has only its
  /// first, as in Hugging Face's files.
  bool tied_copies = true;
  /// Leaves out frozen parameters, and the buffers that a model from Python never changes.
  bool trainable_only = false;
  /// Turns a name in the model into the file's. An empty result leaves the tensor out.
  std::function<std::string(const std::string&)> rename{};
};

/// What `allow_missing` and `allow_unexpected` let through.
struct LoadedWeights {
  std::vector<std::string> missing{};
  std::vector<std::string> unexpected{};
};

/// Writes parameters and buffers as safetensors, named as in Python's `state_dict`. Equal weights give equal
/// bytes. Not collective: call it on one rank.
void export_weights(const torch::nn::Module& module, const std::filesystem::path& path);
void export_weights(const ModelRef& model, const std::filesystem::path& path,
                    const ExportOptions& options = {});

/// Copies weights into the module from a safetensors file, an index of several, a Hugging Face folder, a
/// checkpoint, or the newest checkpoint of a directory. Reads only the tensors that it takes. If it throws,
/// the module is as it was. Not collective.
LoadedWeights load_weights(const ModelRef& model, const std::filesystem::path& path,
                           const LoadWeightsOptions& options = {});

}  // namespace lockstep

#ifndef LOCKSTEP_COMPILED
#include <lockstep/checkpoint/weights_inl.hpp>
#endif

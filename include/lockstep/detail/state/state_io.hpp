#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Device.h>
#include <nlohmann/json_fwd.hpp>

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep::detail {

class ResumeChanges;
struct SavedState;

/// A node of a SavedState, to be filled.
class StateWriter {
 public:
  /// Without `copy_tensors`, the state shares the objects' tensors, and must be used before they change.
  StateWriter(SavedState& state, bool copy_tensors);

  const std::string& path() const { return path_; }

  StateWriter field(std::string_view name) const;
  /// A field that adds nothing to the names of its tensors.
  StateWriter section(const char* name) const;
  StateWriter item(std::size_t index) const;
  void begin_fields() const;
  void begin_items() const;
  void boolean(bool value) const;
  void integer(std::int64_t value) const;
  void natural(std::uint64_t value) const;
  void number(double value) const;
  void text(const std::string& value) const;
  void tensor(const at::Tensor& value) const;
  /// A module's.
  void weight(const at::Tensor& value) const;
  /// Refers to a tensor that is already there.
  void tensor_at(const std::string& path) const;

 private:
  StateWriter at(nlohmann::json& node, std::string path) const;

  SavedState* state_;
  nlohmann::json* node_;
  bool copy_tensors_;
  std::string path_;
};

/// A node of a SavedState, to be read. Whatever does not fit is an OptionError that gives both sides.
class StateReader {
 public:
  /// A restore walks the objects twice: first only to check, and then to `apply`.
  StateReader(const SavedState& state, c10::Device device, bool apply, ResumeChanges* changes = nullptr);

  const std::string& path() const { return path_; }
  bool applies() const { return apply_; }
  /// Only while it applies.
  ResumeChanges& changes() const { return *changes_; }
  bool is_null() const;
  bool has(std::string_view name) const;

  /// For the result of an object's state(), whose tensors may be the object's own: they are replaced.
  StateReader replacing_tensors() const;

  [[noreturn]] void mismatch(std::string_view saved, std::string_view current) const;
  void expect(bool fits, std::string_view current) const;
  StateReader field(std::string_view name) const;
  StateReader section(const char* name) const;
  std::vector<std::string> field_names() const;
  void require_no_other_fields(const std::vector<std::string>& known) const;
  /// Whether the fields are those of an earlier version of their struct. A later one is refused.
  bool is_older_than(std::int64_t version) const;

  std::size_t item_count() const;
  void require_item_count(std::size_t count) const;
  StateReader item(std::size_t index) const;
  bool boolean() const;
  std::int64_t integer(std::int64_t lowest, std::int64_t highest) const;
  std::uint64_t natural(std::uint64_t highest) const;
  double number() const;
  std::string text() const;

  /// Undefined if it was when it was saved. It may be a placeholder, with only a shape and a type.
  at::Tensor tensor() const;
  /// Of what `tensor` gave, on the CPU.
  at::Tensor values(const at::Tensor& saved) const;
  void restore_weight(const at::Tensor& target, const at::Tensor& saved) const;

  /// A tensor that has elements keeps its storage, and so must match. Any other becomes what was saved.
  void restore_tensor(at::Tensor& target) const;

 private:
  StateReader at(const nlohmann::json& node, std::string path) const;

  const SavedState* state_;
  const nlohmann::json* node_;
  c10::Device device_;
  bool apply_;
  ResumeChanges* changes_;
  bool in_place_ = true;
  std::string path_;
};

}  // namespace lockstep::detail

#ifndef LOCKSTEP_COMPILED
#include <lockstep/detail/state/state_io_inl.hpp>
#endif

// What a checkpoint's format gives to the walk over a saved object.
#pragma once

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <torch/nn/module.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep::detail {

class ResumeChanges;

/// One node of the state that is being saved. The checkpoint's format implements it.
class StateWriter {
 public:
  virtual ~StateWriter() = default;

  virtual const std::string& path() const = 0;
  virtual void begin_fields() const = 0;
  virtual void begin_items() const = 0;
  virtual std::unique_ptr<StateWriter> enter_field(std::string_view name) const = 0;
  virtual std::unique_ptr<StateWriter> enter_item(std::size_t index) const = 0;
  /// This node, for the result of an object's state(). Null if this walk has no use for it.
  virtual std::unique_ptr<StateWriter> enter_state() const = 0;

  virtual void boolean(bool value) const = 0;
  virtual void integer(std::int64_t value) const = 0;
  virtual void natural(std::uint64_t value) const = 0;
  virtual void number(double value) const = 0;
  virtual void text(const std::string& value) const = 0;
  virtual void tensor(const at::Tensor& value) const = 0;
  /// Copies `count` numbers.
  virtual void numbers(const void* data, std::size_t count, at::ScalarType type) const = 0;
  virtual void generator(const at::Generator& value) const = 0;
  virtual void weights(const torch::nn::Module& module) const = 0;
};

/// One node of a saved state. Whatever does not fit is an OptionError that gives both sides.
class StateReader {
 public:
  virtual ~StateReader() = default;

  /// A restore walks the objects twice: first only to check, and then to apply.
  virtual bool applies() const = 0;
  /// Where differences are noted. Use it only while the reader applies.
  virtual ResumeChanges& changes() const = 0;
  [[noreturn]] virtual void mismatch(std::string_view saved, std::string_view current) const = 0;
  virtual void expect(bool fits, std::string_view current) const = 0;

  virtual bool is_null() const = 0;
  virtual bool has(std::string_view name) const = 0;
  virtual std::vector<std::string> field_names() const = 0;
  virtual void require_no_other_fields(const std::vector<std::string>& known) const = 0;
  /// True if the fields are those of an earlier version of their struct. A later version is refused.
  virtual bool is_older_than(std::int64_t version) const = 0;
  virtual std::size_t item_count() const = 0;
  virtual void require_item_count(std::size_t count) const = 0;
  virtual std::unique_ptr<StateReader> enter_field(std::string_view name) const = 0;
  virtual std::unique_ptr<StateReader> enter_item(std::size_t index) const = 0;
  /// This node, for the result of an object's state(). Its tensors may be the object's own, so they are
  /// replaced.
  virtual std::unique_ptr<StateReader> enter_state() const = 0;

  virtual bool boolean() const = 0;
  virtual std::int64_t integer(std::int64_t lowest, std::int64_t highest) const = 0;
  virtual std::uint64_t natural(std::uint64_t highest) const = 0;
  virtual double number() const = 0;
  virtual std::string text() const = 0;
  /// What `StateWriter::numbers` wrote, with values only if the reader applies. Undefined if the node is a
  /// list.
  virtual at::Tensor numbers(at::ScalarType type) const = 0;
  virtual void restore_tensor(at::Tensor& target) const = 0;
  virtual void restore_generator(at::Generator& target) const = 0;
  virtual void restore_weights(const torch::nn::Module& module) const = 0;
};

/// A saved object, whatever its type. It must outlive this.
struct StateAccess {
  void* object = nullptr;
  void (*write_object)(const StateWriter&, void*) = nullptr;
  void (*read_object)(const StateReader&, void*) = nullptr;

  void write(const StateWriter& writer) const { write_object(writer, object); }
  void read(const StateReader& reader) const { read_object(reader, object); }
};

/// The field for a module's own state(). No weight's name starts with a dot.
inline constexpr const char* module_state_field = ".state";

}  // namespace lockstep::detail

#pragma once

#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/traits.hpp>
#include <lockstep/core/state.hpp>
#include <lockstep/model/saveable.hpp>

#include <ATen/core/Tensor.h>
#include <c10/core/Device.h>
#include <torch/nn/module.h>

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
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

  virtual void boolean(bool value) const = 0;
  virtual void integer(std::int64_t value) const = 0;
  virtual void natural(std::uint64_t value) const = 0;
  virtual void number(double value) const = 0;
  virtual void text(const std::string& value) const = 0;
  virtual void tensor(const at::Tensor& value) const = 0;
  virtual void weights(const torch::nn::Module& module) const = 0;
};

/// One node of a saved state. Whatever does not fit is an OptionError that gives both sides.
class StateReader {
 public:
  virtual ~StateReader() = default;

  /// A restore walks the objects twice: first only to check, and then to apply.
  virtual bool applies() const = 0;
  /// Where differences are noted, while the reader applies.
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
  virtual std::unique_ptr<StateReader> replacing_tensors() const = 0;

  virtual bool boolean() const = 0;
  virtual std::int64_t integer(std::int64_t lowest, std::int64_t highest) const = 0;
  virtual std::uint64_t natural(std::uint64_t highest) const = 0;
  virtual double number() const = 0;
  virtual std::string text() const = 0;
  /// A tensor that has elements keeps its storage, and so must match. Any other becomes what was saved.
  virtual void restore_tensor(at::Tensor& target) const = 0;
  virtual void restore_weights(const torch::nn::Module& module) const = 0;
};

/// The field for a module's own state(). No weight's name starts with a dot.
inline constexpr const char* module_state_field = ".state";

template <SavedScalar T>
void write_scalar(const StateWriter& writer, const T& value) {
  if constexpr (std::is_enum_v<T>) {
    write_scalar(writer, static_cast<std::underlying_type_t<T>>(value));
  } else if constexpr (std::same_as<T, bool>) {
    writer.boolean(value);
  } else if constexpr (std::signed_integral<T>) {
    writer.integer(value);
  } else if constexpr (std::unsigned_integral<T>) {
    writer.natural(value);
  } else if constexpr (std::floating_point<T>) {
    writer.number(value);
  } else {
    writer.text(value);
  }
}

template <SavedScalar T>
T read_scalar(const StateReader& reader) {
  if constexpr (std::is_enum_v<T>) {
    return static_cast<T>(read_scalar<std::underlying_type_t<T>>(reader));
  } else if constexpr (std::same_as<T, bool>) {
    return reader.boolean();
  } else if constexpr (std::signed_integral<T>) {
    return static_cast<T>(reader.integer(std::numeric_limits<T>::min(), std::numeric_limits<T>::max()));
  } else if constexpr (std::unsigned_integral<T>) {
    return static_cast<T>(reader.natural(std::numeric_limits<T>::max()));
  } else if constexpr (std::floating_point<T>) {
    return static_cast<T>(reader.number());
  } else {
    return reader.text();
  }
}

/// An element of vector<bool> cannot be referred to, so it is handled as a copy.
template <class Vector>
using SavedElement =
    std::conditional_t<std::same_as<typename Vector::value_type, bool>, bool, typename Vector::value_type&>;

/// Takes `value` as non-const because `fields` does, and does not change it.
template <class T>
void write_state(const StateWriter& writer, T& value) {
  static_assert(Saveable<T>,
                "a checkpoint cannot hold this field's type; give it fields(), or state() and restore()");
  if constexpr (SavedScalar<T>) {
    write_scalar(writer, value);
  } else if constexpr (std::same_as<T, at::Tensor>) {
    writer.tensor(value);
  } else if constexpr (SavedModulePointer<T>) {
    require(static_cast<bool>(value), "Checkpointer: the module {} is empty; construct it first",
            writer.path());
    write_state(writer, *value);
  } else if constexpr (SavedModule<T> || Stateful<T>) {
    if constexpr (SavedModule<T>) writer.weights(value);
    if constexpr (Stateful<T>) {
      auto state = std::as_const(value).state();
      write_state(SavedModule<T> ? *writer.enter_field(module_state_field) : writer, state);
    }
  } else if constexpr (HasFields<T>) {
    writer.begin_fields();
    value.fields([&](std::string_view name, auto& field) { write_state(*writer.enter_field(name), field); });
  } else if constexpr (instance_of<T, std::optional>) {
    if (value) write_state(writer, *value);
  } else if constexpr (instance_of<T, std::vector>) {
    writer.begin_items();
    for (std::size_t i = 0; i < value.size(); ++i) {
      SavedElement<T> element = value[i];
      write_state(*writer.enter_item(i), element);
    }
  } else if constexpr (SavedMap<T>) {
    writer.begin_fields();
    for (auto& [name, element] : value) write_state(*writer.enter_field(name), element);
  } else if constexpr (SavedTuple<T>) {
    writer.begin_items();
    std::size_t i = 0;
    std::apply([&](auto&... element) { (write_state(*writer.enter_item(i++), element), ...); }, value);
  }
}

template <class T>
void read_state(const StateReader& reader, T& value);

/// Reads an element that its container does not have yet.
template <class T>
T read_new_state(const StateReader& reader) {
  if constexpr (std::default_initializable<T> && !SavedModulePointer<T>) {
    T value{};
    read_state(reader, value);
    return value;
  } else {
    reader.mismatch("present", "absent");
    __builtin_unreachable();  // Compilers ignore [[noreturn]] in a virtual call.
  }
}

template <HasFields T>
void read_fields(const StateReader& reader, T& value) {
  bool older = false;
  if constexpr (requires { requires std::same_as<decltype(value.version), int>; }) {
    older = reader.is_older_than(value.version);
  }
  std::vector<std::string> names;
  value.fields([&](std::string_view name, auto& field) {
    names.emplace_back(name);
    if (!older || reader.has(name)) read_state(*reader.enter_field(name), field);
  });
  if (!older) reader.require_no_other_fields(names);
}

template <class T>
void read_vector(const StateReader& reader, T& value) {
  const auto count = reader.item_count();
  while (reader.applies() && value.size() > count) value.pop_back();
  for (std::size_t i = 0; i < count; ++i) {
    if (i < value.size()) {
      SavedElement<T> element = value[i];
      read_state(*reader.enter_item(i), element);
      if constexpr (!std::is_reference_v<SavedElement<T>>) value[i] = element;
    } else {
      auto element = read_new_state<typename T::value_type>(*reader.enter_item(i));
      if (reader.applies()) value.push_back(std::move(element));
    }
  }
}

template <class T>
void read_map(const StateReader& reader, T& value) {
  for (const auto& name : reader.field_names()) {
    if (const auto found = value.find(name); found != value.end()) {
      read_state(*reader.enter_field(name), found->second);
    } else {
      auto element = read_new_state<typename T::mapped_type>(*reader.enter_field(name));
      if (reader.applies()) value.emplace(name, std::move(element));
    }
  }
  if (reader.applies()) std::erase_if(value, [&](const auto& entry) { return !reader.has(entry.first); });
}

template <Stateful T>
void read_stateful(const StateReader& reader, T& value) {
  auto state = std::as_const(value).state();
  read_state(*reader.replacing_tensors(), state);
  if (!reader.applies()) return;
  if constexpr (ComparesOnRestore<T>) {
    restore_comparing(value, state, reader.changes());
  } else {
    value.restore(std::move(state));
  }
}

/// Changes nothing unless the reader applies.
template <class T>
void read_state(const StateReader& reader, T& value) {
  if constexpr (SavedScalar<T>) {
    auto saved = read_scalar<T>(reader);
    if (reader.applies()) value = std::move(saved);
  } else if constexpr (std::same_as<T, at::Tensor>) {
    reader.restore_tensor(value);
  } else if constexpr (SavedModulePointer<T>) {
    reader.expect(static_cast<bool>(value), "an empty module");
    read_state(reader, *value);
  } else if constexpr (SavedModule<T> || Stateful<T>) {
    if constexpr (SavedModule<T>) reader.restore_weights(value);
    if constexpr (Stateful<T>)
      read_stateful(SavedModule<T> ? *reader.enter_field(module_state_field) : reader, value);
  } else if constexpr (HasFields<T>) {
    read_fields(reader, value);
  } else if constexpr (instance_of<T, std::optional>) {
    if (reader.is_null()) {
      if (reader.applies()) value.reset();
    } else if (value) {
      read_state(reader, *value);
    } else {
      auto element = read_new_state<typename T::value_type>(reader);
      if (reader.applies()) value.emplace(std::move(element));
    }
  } else if constexpr (instance_of<T, std::vector>) {
    read_vector(reader, value);
  } else if constexpr (SavedMap<T>) {
    read_map(reader, value);
  } else if constexpr (SavedTuple<T>) {
    reader.require_item_count(std::tuple_size_v<T>);
    std::size_t i = 0;
    std::apply([&](auto&... element) { (read_state(*reader.enter_item(i++), element), ...); }, value);
  }
}

}  // namespace lockstep::detail

// Walks a Saveable object, to write it or to restore it.
#pragma once

#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/traits.hpp>
#include <lockstep/core/state.hpp>
#include <lockstep/model/detail/state_nodes.hpp>
#include <lockstep/model/detail/torch_scheduler.hpp>
#include <lockstep/model/saveable.hpp>

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <algorithm>
#include <bit>
#include <complex>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <limits>
#include <locale>
#include <memory>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

namespace lockstep::detail {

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

template <class T>
concept TensorNumber = std::is_arithmetic_v<T> && !std::same_as<T, bool>;

template <TensorNumber T>
constexpr at::ScalarType tensor_type_of() {
  constexpr at::ScalarType integers[2][4] = {{at::kByte, at::kUInt16, at::kUInt32, at::kUInt64},
                                             {at::kChar, at::kShort, at::kInt, at::kLong}};
  if (std::floating_point<T>) return sizeof(T) == 4 ? at::kFloat : at::kDouble;
  return integers[std::is_signed_v<T>][std::countr_zero(sizeof(T))];
}

/// A longer list of numbers is stored as a tensor.
inline constexpr std::size_t most_listed_numbers = 256;

template <class Items>
using ItemOf = std::iter_value_t<decltype(std::begin(std::declval<Items&>()))>;

/// An element of vector<bool> cannot be referred to, so it is handled as a copy.
template <class Items>
using ItemReference = std::conditional_t<std::same_as<ItemOf<Items>, bool>, bool, ItemOf<Items>&>;

/// The container within a queue or a stack, which the standard makes a protected member.
template <SavedAdaptor T>
auto& container_of(T& adaptor) {
  struct Opened : T {
    static auto& in(T& closed) { return closed.*&Opened::c; }
  };
  return Opened::in(adaptor);
}

/// The standard allows a complex number to be used as this array.
template <class T>
auto& parts_of(std::complex<T>& number) {
  return reinterpret_cast<T(&)[2]>(number);
}

template <class T>
void write_state(const StateWriter& writer, T& value);

template <class Items>
void write_items(const StateWriter& writer, Items& items) {
  using Item = ItemOf<Items>;
  if constexpr (TensorNumber<Item>) {
    if (std::size(items) > most_listed_numbers) {
      if constexpr (requires { std::data(items); }) {
        return writer.numbers(std::data(items), std::size(items), tensor_type_of<Item>());
      } else {
        std::vector<Item> copy(items.begin(), items.end());
        return write_items(writer, copy);
      }
    }
  }
  writer.begin_items();
  std::size_t index = 0;
  for (ItemReference<Items> item : items) write_state(*writer.enter_item(index++), item);
}

template <Stateful T>
void write_stateful(const StateWriter& writer, const T& value) {
  if (const auto state_writer = writer.enter_state()) {
    auto state = value.state();
    write_state(*state_writer, state);
  }
}

/// Takes `value` as non-const because `fields` does, and does not change it.
template <class T>
void write_state(const StateWriter& writer, T& value) {
  static_assert(Saveable<T>,
                "a checkpoint cannot hold this field's type; give it fields(), or state() and restore()");
  if constexpr (SavedScalar<T>) {
    write_scalar(writer, value);
  } else if constexpr (std::same_as<T, at::Tensor>) {
    writer.tensor(value);
  } else if constexpr (std::same_as<T, at::Generator>) {
    writer.generator(value);
  } else if constexpr (SavedModulePointer<T>) {
    require(static_cast<bool>(value), "Checkpointer: the module {} is empty; construct it first",
            writer.path());
    write_state(writer, *value);
  } else if constexpr (SavedModule<T> || Stateful<T>) {
    if constexpr (SavedModule<T>) writer.weights(value);
    if constexpr (Stateful<T>)
      write_stateful(SavedModule<T> ? *writer.enter_field(module_state_field) : writer, value);
  } else if constexpr (HasFields<T>) {
    writer.begin_fields();
    value.fields([&](std::string_view name, auto& field) { write_state(*writer.enter_field(name), field); });
  } else if constexpr (instance_of<T, std::optional>) {
    if (value) write_state(writer, *value);
  } else if constexpr (instance_of<T, std::complex>) {
    write_items(writer, parts_of(value));
  } else if constexpr (SavedList<T> || SavedArray<T>) {
    write_items(writer, value);
  } else if constexpr (SavedAdaptor<T>) {
    write_state(writer, container_of(value));
  } else if constexpr (SavedMap<T>) {
    writer.begin_fields();
    for (auto& [name, element] : value) write_state(*writer.enter_field(name), element);
  } else if constexpr (SavedSorted<T>) {
    std::vector<typename SortedElement<T>::type> copy(value.begin(), value.end());
    write_items(writer, copy);
  } else if constexpr (SavedTuple<T>) {
    writer.begin_items();
    std::size_t i = 0;
    std::apply([&](auto&... element) { (write_state(*writer.enter_item(i++), element), ...); }, value);
  } else if constexpr (SavedAsText<T>) {
    std::ostringstream text;
    text.imbue(std::locale::classic());
    text << value;
    writer.text(text.str());
  } else if constexpr (SavedScheduler<T>) {
    write_state(writer, TorchStepCount::of(value));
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

/// A list takes the saved size, and an array must have it.
template <class Items>
void read_items(const StateReader& reader, Items& items) {
  using Item = ItemOf<Items>;
  if constexpr (TensorNumber<Item>) {
    if (const auto numbers = reader.numbers(tensor_type_of<Item>()); numbers.defined()) {
      const auto count = static_cast<std::size_t>(numbers.numel());
      if (SavedArray<Items> && count != std::size(items))
        reader.mismatch("a list of " + std::to_string(count), "of " + std::to_string(std::size(items)));
      if (!reader.applies()) return;
      if constexpr (SavedList<Items>) items.resize(count);
      std::copy_n(static_cast<const Item*>(numbers.const_data_ptr()), count, std::begin(items));
      return;
    }
  }
  const auto count = reader.item_count();
  if constexpr (SavedList<Items>) {
    while (reader.applies() && items.size() > count) items.pop_back();
  } else {
    reader.require_item_count(std::size(items));
  }
  std::size_t index = 0;
  for (auto next = std::begin(items); next != std::end(items) && index < count; ++next) {
    ItemReference<Items> item = *next;
    read_state(*reader.enter_item(index++), item);
    if constexpr (std::same_as<Item, bool>) *next = item;
  }
  if constexpr (SavedList<Items>) {
    for (; index < count; ++index) {
      auto item = read_new_state<Item>(*reader.enter_item(index));
      if (reader.applies()) items.push_back(std::move(item));
    }
  }
}

template <SavedAsText T>
void read_text(const StateReader& reader, T& value) {
  std::istringstream text(reader.text());
  text.imbue(std::locale::classic());
  auto saved = value;
  char rest = 0;
  reader.expect(text >> saved && !(text >> rest), "a random engine or distribution of another type");
  if (reader.applies()) value = saved;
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
  read_state(*reader.enter_state(), state);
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
  } else if constexpr (std::same_as<T, at::Generator>) {
    reader.restore_generator(value);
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
  } else if constexpr (instance_of<T, std::complex>) {
    read_items(reader, parts_of(value));
  } else if constexpr (SavedList<T> || SavedArray<T>) {
    read_items(reader, value);
  } else if constexpr (SavedAdaptor<T>) {
    read_state(reader, container_of(value));
  } else if constexpr (SavedMap<T>) {
    read_map(reader, value);
  } else if constexpr (SavedSorted<T>) {
    auto saved = read_new_state<std::vector<typename SortedElement<T>::type>>(reader);
    if (reader.applies()) value = T(saved.begin(), saved.end(), value.key_comp());
  } else if constexpr (SavedTuple<T>) {
    reader.require_item_count(std::tuple_size_v<T>);
    std::size_t i = 0;
    std::apply([&](auto&... element) { (read_state(*reader.enter_item(i++), element), ...); }, value);
  } else if constexpr (SavedAsText<T>) {
    read_text(reader, value);
  } else if constexpr (SavedScheduler<T>) {
    read_state(reader, TorchStepCount::of(value));
  }
}

template <class T>
StateAccess state_access(T& object) {
  return {std::addressof(object),
          [](const StateWriter& writer, void* held) { write_state(writer, *static_cast<T*>(held)); },
          [](const StateReader& reader, void* held) { read_state(reader, *static_cast<T*>(held)); }};
}

/// Only the state() of a module, without its weights.
template <Stateful T>
StateAccess module_state_access(T& module) {
  return {std::addressof(module),
          [](const StateWriter& writer, void* held) { write_stateful(writer, *static_cast<T*>(held)); },
          [](const StateReader& reader, void* held) { read_stateful(reader, *static_cast<T*>(held)); }};
}

}  // namespace lockstep::detail

#pragma once

#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/traits.hpp>
#include <lockstep/core/state.hpp>
#include <lockstep/model/detail/tensors.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/stack.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

namespace lockstep {
namespace detail {

template <class T>
concept NumberVector = instance_of<T, std::vector> && std::is_arithmetic_v<typename T::value_type>;

/// Integers become int64, which losses and embeddings expect.
template <class Number>
using TensorElement =
    std::conditional_t<std::is_integral_v<Number> && !std::is_same_v<Number, bool>, std::int64_t, Number>;

template <class Numbers>
at::Tensor to_tensor(const Numbers& numbers) {
  using Element = TensorElement<typename Numbers::value_type>;
  auto tensor = at::empty({std::ssize(numbers)}, c10::CppTypeToScalarType<Element>::value);
  std::copy(numbers.begin(), numbers.end(), tensor.template data_ptr<Element>());
  return tensor;
}

inline at::Tensor stack_equal(const std::vector<at::Tensor>& tensors) {
  for (const auto& tensor : tensors) {
    require(tensor.defined(), "collate: an item holds an undefined tensor; fill it in, or bring a collate()");
    if (tensor.sizes() != tensors.front().sizes()) {
      fail("collate: items have shapes {} and {}; give the dataset a collate() that calls pad_sequences",
           c10::str(tensors.front().sizes()), c10::str(tensor.sizes()));
    }
  }
  return at::stack(tensors);
}

/// One part of each item.
template <class Item, class Part>
auto column(const std::vector<Item>& items, const Part& part) {
  std::vector<std::decay_t<decltype(part(items.front()))>> parts;
  parts.reserve(items.size());
  for (const auto& item : items) parts.push_back(part(item));
  return parts;
}

template <class Example, class Data, class Target>
struct Rebind;
template <template <class, class> class Example, class OldData, class OldTarget, class Data, class Target>
struct Rebind<Example<OldData, OldTarget>, Data, Target> {
  using Type = Example<Data, Target>;
};

template <HasFields Item>
Item collate_fields(std::vector<Item> items);

template <class Item>
auto collate_items(const std::vector<Item>& items) {
  require(!items.empty(), "collate: there are no items; give 1 or more");
  if constexpr (std::is_same_v<Item, at::Tensor>) {
    return stack_equal(items);
  } else if constexpr (std::is_arithmetic_v<Item>) {
    return to_tensor(items);
  } else if constexpr (NumberVector<Item>) {
    return stack_equal(column(items, to_tensor<Item>));
  } else if constexpr (std::is_same_v<Item, std::string>) {
    return items;
  } else if constexpr (HasFields<Item>) {
    return collate_fields(items);
  } else if constexpr (instance_of<Item, std::pair>) {
    return std::pair(collate_items(column(items, [](const Item& item) { return item.first; })),
                     collate_items(column(items, [](const Item& item) { return item.second; })));
  } else if constexpr (instance_of<Item, std::tuple>) {
    return [&]<std::size_t... I>(std::index_sequence<I...>) {
      return std::make_tuple(
          collate_items(column(items, [](const Item& item) { return std::get<I>(item); }))...);
    }(std::make_index_sequence<std::tuple_size_v<Item>>());
  } else if constexpr (ExampleLike<Item>) {
    auto data = collate_items(column(items, [](const Item& item) { return item.data; }));
    if constexpr (std::is_void_v<typename Item::TargetType>) {
      return typename Rebind<Item, decltype(data), void>::Type(std::move(data));
    } else {
      auto target = collate_items(column(items, [](const Item& item) { return item.target; }));
      return
          typename Rebind<Item, decltype(data), decltype(target)>::Type(std::move(data), std::move(target));
    }
  } else if constexpr (instance_of<Item, std::map>) {
    const auto same_key = [](const auto& a, const auto& b) { return a.first == b.first; };
    const auto& first = items.front();
    for (const auto& item : items) {
      require(std::equal(item.begin(), item.end(), first.begin(), first.end(), same_key),
              "collate: items have different keys; give all the same ones, or bring a collate()");
    }
    using Values = std::vector<typename Item::mapped_type>;
    std::map<typename Item::key_type, decltype(collate_items(Values()))> batch;
    for (const auto& entry : first) {
      batch[entry.first] =
          collate_items(column(items, [&](const Item& item) { return item.at(entry.first); }));
    }
    return batch;
  } else {
    static_assert(sizeof(Item) == 0,
                  "lockstep cannot join these items; list their members in fields(), or give the dataset "
                  "a collate(std::vector<Item>)");
    return at::Tensor();  // So that this is the only error.
  }
}

template <HasFields Item>
Item collate_fields(std::vector<Item> items) {
  Item batch = items.front();
  batch.fields([&]<class Field>(std::string_view name, Field& joined) {
    std::vector<Field> parts;
    parts.reserve(items.size());
    for (auto& item : items) {
      item.fields([&]<class Other>(std::string_view other_name, Other& part) {
        if constexpr (std::is_same_v<Other, Field>) {
          if (other_name == name) parts.push_back(std::move(part));
        }
      });
    }
    static_assert(std::is_same_v<decltype(collate_items(parts)), Field>,
                  "A batch of these structs is the same struct, so each field must be a tensor or be made of "
                  "tensors; for other fields, give the dataset a collate(std::vector<Item>)");
    require(parts.size() == items.size(), "collate: two fields are named \"{}\"; rename one", name);
    joined = collate_items(parts);
  });
  return batch;
}

}  // namespace detail

/// Joins items into a batch. Tensors are stacked, numbers and vectors of numbers become tensors, and strings
/// stay a vector. Pairs, tuples, maps, Examples and structs with fields() are joined member by member.
template <class Item>
auto collate(const std::vector<Item>& items) {
  return detail::collate_items(items);
}

}  // namespace lockstep

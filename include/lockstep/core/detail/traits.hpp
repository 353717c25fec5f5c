#pragma once

#include <cstddef>
#include <iterator>
#include <string_view>
#include <type_traits>
#include <utility>

namespace lockstep::detail {

template <class T, template <class...> class Template>
inline constexpr bool instance_of = false;
template <template <class...> class Template, class... Args>
inline constexpr bool instance_of<Template<Args...>, Template> = true;

struct IgnoreFields {
  void operator()(std::string_view, auto&) const {}
};

/// Containers claim to be copyable whatever they hold.
template <class T>
constexpr bool can_copy() {
  if constexpr (requires {
                  typename T::allocator_type;
                  typename T::value_type;
                }) {
    return can_copy<typename T::value_type>();
  } else {
    return std::is_copy_constructible_v<T>;
  }
}

/// The iterator of every loop that the user writes: over steps, micro-batches or evaluation batches.
/// `Owner::advance()` gives the next item, or null at the end. `Owner::leave()` runs once, however the loop
/// ends: by itself, by `break` or by an exception.
template <class Owner, class Item>
class LoopIterator {
 public:
  using value_type = Item;
  using difference_type = std::ptrdiff_t;

  explicit LoopIterator(Owner& owner) : guard_{&owner} { ++*this; }

  Item& operator*() const { return *item_; }
  Item* operator->() const { return item_; }
  bool operator==(std::default_sentinel_t) const { return item_ == nullptr; }

  LoopIterator& operator++() {
    item_ = guard_.owner->advance();
    if (item_ == nullptr) guard_.release();
    return *this;
  }
  void operator++(int) { ++*this; }

 private:
  struct Guard {
    Owner* owner;

    explicit Guard(Owner* guarded) : owner(guarded) {}
    Guard(Guard&& other) noexcept : owner(std::exchange(other.owner, nullptr)) {}
    Guard& operator=(Guard&& other) noexcept {
      std::swap(owner, other.owner);
      return *this;
    }
    ~Guard() { release(); }

    void release() noexcept {
      if (owner != nullptr) std::exchange(owner, nullptr)->leave();
    }
  };

  Guard guard_;
  Item* item_ = nullptr;
};

}  // namespace lockstep::detail

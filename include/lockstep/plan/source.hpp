#pragma once

#include <lockstep/core/error.hpp>
#include <lockstep/detail/order/source_traits.hpp>

namespace lockstep {

/// A sequence of items: a range, or an object whose `next()` returns a `std::optional`. It may also have
/// - `size()`: how many items an epoch has, as a number or an optional one;
/// - `skip(count)`, beside `next()`: passes over items without making them and returns how many there were;
/// - `reset()` or `set_epoch(epoch)`: goes back to the first item;
/// - `sharded()`: true if it holds only this replica's items.
template <class S>
concept StreamSource = detail::NextSource<S> || detail::RangeSource<S>;

}  // namespace lockstep

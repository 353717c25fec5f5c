#pragma once

#include <memory>
#include <mutex>
#include <unordered_map>

namespace lockstep::detail {

/// Finds a `Value` by the address of the user's object that it belongs to, for as long as that value lives. A
/// Checkpointer is given only modules and optimizers, and learns through this what trains them.
template <class Value>
class WeakIndex {
 public:
  static void add(const void* object, const std::shared_ptr<Value>& value) {
    const std::scoped_lock lock(mutex);
    std::erase_if(values, [](const auto& entry) { return entry.second.expired(); });
    values[object] = value;
  }

  /// Null if the object has none.
  static std::shared_ptr<Value> find(const void* object) {
    const std::scoped_lock lock(mutex);
    const auto found = values.find(object);
    return found == values.end() ? nullptr : found->second.lock();
  }

 private:
  static inline std::mutex mutex;
  static inline std::unordered_map<const void*, std::weak_ptr<Value>> values;
};

}  // namespace lockstep::detail

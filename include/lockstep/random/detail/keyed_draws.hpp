#pragma once

#include <lockstep/core/detail/draw_key.hpp>
#include <lockstep/random/detail/generators.hpp>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/core/Generator.h>
#include <ATen/core/dispatch/Dispatcher.h>
#include <c10/core/impl/LocalDispatchKeySet.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <mutex>
#include <optional>
#include <unordered_map>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// While it lives, this thread's random operators use generators that `next_draw_key` keys, in place of the
/// default ones, which all threads share.
///
/// It turns on a dispatch key for the thread. Operators that take a generator have a kernel there, which
/// fills that argument in. All others fall through, at no cost.
class KeyedDraws {
 public:
  /// A dataset may seed the default generator itself, as with `manual_seed(index)`, and must then draw from
  /// that. Only with `watch_seed` is that noticed.
  explicit KeyedDraws(bool watch_seed) : outer_(std::exchange(current, this)) {
    [[maybe_unused]] static const auto* const kernels = register_kernels();
    if (watch_seed) seed_before_ = exchange_seed(watched_seed);
  }
  KeyedDraws(const KeyedDraws&) = delete;
  KeyedDraws& operator=(const KeyedDraws&) = delete;
  ~KeyedDraws() {
    if (seed_before_ && !was_reseeded()) exchange_seed(*seed_before_);
    current = outer_;
  }

  bool was_reseeded() const {
    return seed_before_ && at::detail::getDefaultCPUGenerator().current_seed() != watched_seed;
  }

 private:
  /// LibTorch reserves this key for an extension, and has no kernel on it.
  static constexpr auto key = c10::DispatchKey::DeferredInit;
  /// Stands in for the seed, so that setting the same one again shows too.
  static constexpr std::uint64_t watched_seed = 0x6c6f'636b'7374'6570;

  /// Changes the seed that the default generator reports, and none of its numbers.
  static std::uint64_t exchange_seed(std::uint64_t seed) {
    auto* cpu = at::detail::getDefaultCPUGenerator().get<at::CPUGeneratorImpl>();
    const std::scoped_lock lock(cpu->mutex_);
    auto engine = cpu->engine();
    auto data = engine.data();
    std::swap(data.seed_, seed);
    engine.set_data(data);
    cpu->set_engine(engine);
    return seed;
  }

  static std::optional<std::size_t> generator_argument(const c10::FunctionSchema& schema) {
    const auto index = schema.argumentIndexWithName("generator");
    return index ? std::optional<std::size_t>(*index) : std::nullopt;
  }

  /// The handles are never freed, since workers may outlive static objects.
  static const std::vector<c10::RegistrationHandleRAII>* register_kernels() {
    auto& dispatcher = c10::Dispatcher::singleton();
    auto* handles = new std::vector<c10::RegistrationHandleRAII>();
    if (!dispatcher.hasBackendFallbackForDispatchKey(key))
      handles->push_back(
          dispatcher.registerFallback(key, c10::KernelFunction::makeFallthrough(), "lockstep"));
    for (const auto& name : dispatcher.getAllOpNames()) {
      const auto op = dispatcher.findSchema(name);
      if (!op || !generator_argument(op->schema()) || op->hasKernelForDispatchKey(key)) continue;
      handles->push_back(
          dispatcher.registerImpl(name, key, c10::KernelFunction::makeFromBoxedFunction<&fill_in_generator>(),
                                  std::nullopt, nullptr, "lockstep"));
    }
    return handles;
  }

  /// A factory has no tensor to take the device from, and draws by another operator that has.
  static void fill_in_generator(const c10::OperatorHandle& op, c10::DispatchKeySet keys, c10::Stack* stack) {
    const auto arguments = stack->end() - std::ssize(op.schema().arguments());
    auto& generator = arguments[static_cast<std::ptrdiff_t>(*generator_argument(op.schema()))];
    const auto tensor =
        std::find_if(arguments, stack->end(), [](const c10::IValue& value) { return value.isTensor(); });
    if (current != nullptr && generator.isNone() && tensor != stack->end() && !tensor->toTensor().is_meta() &&
        !current->was_reseeded())
      generator = current->generator_for(tensor->toTensor().device());
    op.redispatchBoxed(keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, key), stack);
  }

  at::Generator generator_for(c10::Device device) {
    if (const auto next = std::exchange(next_draw_key, std::nullopt)) {
      key_ = *next;
      generators_.clear();
    }
    auto& generator = generators_[device];
    if (generator.defined()) return generator;
    if (device.is_cpu()) {
      key_cpu_generator(generator = at::make_generator<at::CPUGeneratorImpl>(), key_);
    } else {
      (generator = default_generator(device).clone()).set_current_seed(key_);
    }
    return generator;
  }

  static inline thread_local KeyedDraws* current = nullptr;

  c10::impl::IncludeDispatchKeyGuard on_thread_{key};
  KeyedDraws* outer_;
  std::optional<std::uint64_t> seed_before_;
  std::uint64_t key_ = 0;
  std::unordered_map<c10::Device, at::Generator> generators_;
};

}  // namespace lockstep::detail

// Each hand-written fast path beside the plain code that it replaces. One that gains nothing here should go.
#include <lockstep/data/in_memory.hpp>
#include <lockstep/train/detail/gradient_stack.hpp>

#include <fmt/format.h>
#include <torch/torch.h>

#include <algorithm>
#include <chrono>
#include <functional>

namespace {
bool allow_avx2 = true;
}  // namespace
// NOLINTNEXTLINE(bugprone-reserved-identifier): switches the permutation's choice of code.
#define __builtin_cpu_supports(feature) (allow_avx2 && __builtin_cpu_supports(feature))
#include <lockstep/plan/permutation.hpp>

namespace {

double seconds_of(const std::function<void()>& work) {
  const auto start = std::chrono::steady_clock::now();
  work();
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

void compare(const char* name, const std::function<void()>& plain, const std::function<void()>& fast) {
  std::vector<double> ratios(41);
  for (auto& ratio : ratios) {
    ratio = seconds_of(plain);
    ratio /= seconds_of(fast);
  }
  std::ranges::sort(ratios);
  fmt::print("  {:<66}{:.2f} ({:.2f} to {:.2f})\n", name, ratios[20], ratios[10], ratios[30]);
}

void add_small_gradients() {
  const auto gradient = torch::ones({32, 32});
  lockstep::detail::GradientStack stack({gradient}, 1);
  const auto repeat = [](auto add) {
    return [add] {
      for (int i = 0; i < 5000; ++i) add();
    };
  };
  compare("Adding a gradient of 1024 floats, over add_", repeat([&] { stack.sum(0).add_(gradient); }),
          repeat([&] { stack.push(0, gradient, 1, 1); }));
}

void gather_images() {
  constexpr std::int64_t count = 30'000;
  constexpr std::int64_t batch = 128;
  const auto images = torch::rand({count, 28, 28});
  const auto order = torch::randperm(count);
  const auto epoch = [&](auto gather) {
    return [&, gather] {
      for (std::int64_t first = 0; first + batch <= count; first += batch) {
        gather(std::span(order.const_data_ptr<std::int64_t>() + first, batch));
      }
    };
  };
  const auto without_prefetch = [&](std::span<const std::int64_t> indices) {
    const auto rows = torch::empty({batch, 28, 28});
    auto* out = rows.mutable_data_ptr<float>();
    for (const auto index : indices)
      out = std::copy_n(images.const_data_ptr<float>() + index * 784, 784, out);
  };
  compare("Gathering shuffled 28x28 images, over the same with no prefetch", epoch(without_prefetch),
          epoch([&](auto indices) { lockstep::detail::gather_rows(images, indices); }));
}

void shuffle_indices() {
  const lockstep::Permutation permutation(100'000'000, 1);
  std::vector<std::int64_t> indices(1 << 20);
  const auto fill = [&](bool avx2) {
    return [&, avx2] {
      allow_avx2 = avx2;
      permutation.fill(0, indices);
    };
  };
  compare("Permutation::fill with AVX2, over the baseline's vectors", fill(false), fill(true));
}

}  // namespace

int main() {
  torch::set_num_threads(1);
  add_small_gradients();
  gather_images();
  shuffle_indices();
}

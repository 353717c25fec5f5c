#include <lockstep/core/detail/math.hpp>
#include <lockstep/data/detail/block_cache.hpp>
#include <lockstep/data/detail/prefetcher.hpp>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <atomic>
#include <chrono>
#include <thread>

#include "support/errors.hpp"

namespace prefetcher_test {
using namespace lockstep;
using Queue = detail::Prefetcher<int, int>;

Queue::NextJob count_to(int end) {
  return [end, next = 0]() mutable { return next < end ? std::optional(next++) : std::nullopt; };
}

int slow_square(int job) {
  std::this_thread::sleep_for(std::chrono::microseconds(detail::mix(static_cast<std::uint64_t>(job)) % 200));
  return job * job;
}

TEST_CASE("prefetched results come in the jobs' order, whichever finishes first", "[data][threads]") {
  const int workers = GENERATE(0, 1, 3, 8);
  const std::size_t capacity = GENERATE(1U, 5U);
  Queue queue(workers, capacity, count_to(60), slow_square);
  for (int job = 0; job < 60; ++job) {
    REQUIRE(*queue.front() == job);
    if (job % 7 == 3) {
      queue.drop();
    } else {
      REQUIRE(queue.take() == job * job);
    }
  }
  CHECK(queue.front() == nullptr);
  CHECK_THROWS_AS(queue.take(), UsageError);
}

TEST_CASE("workers run ahead of the consumer by the capacity and no further", "[data][threads]") {
  std::atomic<int> started = 0;
  Queue queue(3, 4, count_to(1000), [&](int) { return ++started; });
  for (int taken = 0; taken < 5; ++taken) {
    const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(60);
    while (started < taken + 4 && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
    std::this_thread::sleep_for(std::chrono::milliseconds(5));
    REQUIRE(started == taken + 4);
    queue.take();
  }
}

TEST_CASE("exceptions of jobs and of their source arrive in their turn", "[data][threads]") {
  const int workers = GENERATE(0, 1, 4);
  const auto next_job = [next = 0]() mutable -> std::optional<int> {
    if (next == 6) throw std::length_error("no more");
    return next++;
  };
  Queue queue(workers, 8, next_job, [](int job) { return job == 2 ? throw job : slow_square(job); });
  for (int job = 0; job < 6; ++job) {
    if (job == 2) {
      CHECK_THROWS_AS(queue.take(), int);
    } else {
      CHECK(queue.take() == job * job);
    }
  }
  CHECK_THROWS_AS(queue.front(), std::length_error);
  CHECK_THROWS_AS(queue.front(), std::length_error);
}

TEST_CASE("a prefetcher can be destroyed at any moment, and then runs nothing", "[data][threads]") {
  for (int taken = 0; taken < 40; ++taken) {
    std::atomic<int> running = 0;
    {
      Queue queue(4, 8, count_to(30), [&](int job) {
        ++running;
        const auto result = slow_square(job);
        --running;
        return result;
      });
      for (int i = 0; i < taken && queue.front() != nullptr; ++i) queue.take();
    }
    REQUIRE(running == 0);
  }
}

}  // namespace prefetcher_test

#pragma once

#include <nlohmann/json.hpp>

#include <chrono>
#include <cstdint>
#include <fstream>
#include <iostream>
#include <stdexcept>
#include <string>

namespace bench {

using Json = nlohmann::json;
using Clock = std::chrono::steady_clock;

inline double seconds_since(Clock::time_point start) {
  return std::chrono::duration<double>(Clock::now() - start).count();
}

inline Json job_from(int argc, char** argv) {
  if (argc != 2) throw std::invalid_argument("tests/benchmarks/bench.py starts this program");
  return Json::parse(argv[1]);
}

/// Works in timed bursts, and sleeps in between while the other sides take their turn. See sides.py.
class Pace {
 public:
  /// Waits for the first request for work.
  explicit Pace(const Json& job, int rank = 0)
      : requests_(job.at("requests").get<std::string>() + "/" + std::to_string(rank)), replies_(rank == 0) {
    if (!wait()) throw std::runtime_error("the driver made no request");
  }

  /// Call after each unit of work. At a burst's end, `result()` gives the reply. False: stop working.
  bool advance(const auto& result) {
    if (--left_ > 0) return true;
    answer(result());
    return wait();
  }

 private:
  void answer(Json reply) const {
    reply["seconds"] = seconds_since(start_);

    if (replies_) std::cout << reply << '\n' << std::flush;
  }

  bool wait() {
    while (requests_ >> left_) {
      start_ = Clock::now();
      if (left_ > 0) return true;
      answer({{"check", 0}});
    }
    return false;
  }

  std::ifstream requests_;
  bool replies_;
  std::int64_t left_ = 0;
  Clock::time_point start_;
};

}  // namespace bench

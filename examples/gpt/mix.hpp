#pragma once

#include <lockstep/lockstep.hpp>

#include <CLI/CLI.hpp>

#include <functional>
#include <memory>
#include <sstream>
#include <string>
#include <vector>

/// Windows of text or of tokens, so that one mixture can hold both.
class AnyWindows {
 public:
  template <lockstep::Dataset Windows>
  explicit AnyWindows(Windows windows) : size_(windows.size()) {
    if constexpr (requires { windows.digest(); }) {
      digest_ = windows.digest();
    } else {
      digest_ = windows.shards().origin().digest;
    }
    get_ = [shared = std::make_shared<Windows>(std::move(windows))](std::span<const std::int64_t> indices) {
      return shared->get_batch(indices).to(torch::kLong);
    };
  }

  std::int64_t size() const { return size_; }
  std::string digest() const { return digest_; }
  torch::Tensor get_batch(std::span<const std::int64_t> indices) const { return get_(indices); }

 private:
  std::int64_t size_;
  std::string digest_;
  std::function<torch::Tensor(std::span<const std::int64_t>)> get_;
};

/// From "PATH:WEIGHT PATH:WEIGHT". A path may hold spaces and colons.
inline std::vector<lockstep::MixtureSource> parse_mix(const std::string& text) {
  std::vector<lockstep::MixtureSource> sources;
  std::istringstream words(text);
  std::string path;
  for (std::string word; words >> word;) {
    const auto colon = word.rfind(':');
    char* rest = nullptr;
    const double weight =
        colon == std::string::npos || colon + 1 == word.size() ? 0 : std::strtod(&word[colon + 1], &rest);
    if (rest == nullptr || *rest != '\0') {
      path += word + ' ';
      continue;
    }
    sources.push_back({.name = std::exchange(path, "") + word.substr(0, colon), .weight = weight});
  }
  if (sources.empty() || !path.empty())
    throw CLI::ValidationError("--mix", "the value is \"" + text + "\"; write \"web.txt:0.7 code.txt:0.3\"");
  return sources;
}

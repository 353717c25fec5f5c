#pragma once

#include <torch/torch.h>

#include <array>
#include <cmath>
#include <cstdint>

/// The task of Barto, Sutton and Anderson (1983), with the limits of Gymnasium's CartPole-v1.
struct CartPole {
  static constexpr std::int64_t longest_episode = 500;

  std::array<float, 4> state{};  ///< Position, speed, angle, and the angle's speed.
  std::int64_t age = 0;

  CartPole() { restart(); }

  void fields(auto&& field) {
    field("state", state);
    field("age", age);
  }

  void restart() {
    torch::from_blob(state.data(), {4}).uniform_(-0.05, 0.05);
    age = 0;
  }

  void push(bool to_the_right) {
    constexpr float gravity = 9.8F, mass = 1.1F, pole_mass = 0.1F, half_length = 0.5F, seconds = 0.02F;
    const auto [position, speed, angle, spin] = state;
    const float sine = std::sin(angle), cosine = std::cos(angle);
    const float drive =
        ((to_the_right ? 10.0F : -10.0F) + pole_mass * half_length * spin * spin * sine) / mass;
    const float turning =
        (gravity * sine - cosine * drive) / (half_length * (4.0F / 3 - pole_mass * cosine * cosine / mass));
    const float moving = drive - pole_mass * half_length * turning * cosine / mass;
    state = {position + seconds * speed, speed + seconds * moving, angle + seconds * spin,
             spin + seconds * turning};
    ++age;
  }

  bool has_fallen() const { return std::abs(state[0]) > 2.4F || std::abs(state[2]) > 0.2095F; }
  bool is_over() const { return has_fallen() || age == longest_episode; }
};

#include "scenarios/check_programs.hpp"
#include "scenarios/random_restarts.hpp"

namespace model_based_test {
using namespace random_program;

struct Line : torch::nn::Module {
  explicit Line(c10::Device device) { to(device); }

  at::Tensor mean_loss(const at::Tensor& inputs) {
    const auto error = slope * inputs * (is_training() ? 1 : 0.5) + bias + 0.01 * first - (1 - inputs);
    seen += inputs.sum();
    first.div_(2).add_(inputs[0]);
    return error.square().mean();
  }

  at::Tensor slope = register_parameter("slope", torch::full({}, 0.5, torch::kDouble));
  at::Tensor bias = register_parameter("bias", torch::full({}, -0.25, torch::kDouble));
  at::Tensor seen = register_buffer("seen", torch::zeros({}, torch::kDouble));
  at::Tensor first = register_buffer("first", torch::zeros({}, torch::kDouble));
  at::Tensor by_hand = register_buffer("by_hand", torch::zeros({}, torch::kDouble));
};

const RankProgram line_starts("random programs", take_starts<Line>);

TEST_CASE("random programs do what a plain reference does, with the same bits on any layout",
          "[run][device][extra]") {
  check_programs(line_starts, /*compiled=*/false, 1, 30, 3);
}

TEST_CASE("many more random programs do what a plain reference does", "[.][programs]") {
  check_many_programs(line_starts, /*compiled=*/false, 5);
}

const RankProgram restarts("random restarts", random_restarts::take_starts);

TEST_CASE("random restarts end as an unbroken run does, or are refused with the checkpoint intact",
          "[run][extra]") {
  CHECK(random_restarts::check_restarts(restarts, 21, 20, 3) > 20);
}

TEST_CASE("many more random restarts end as an unbroken run does, or are refused", "[.][programs]") {
  CHECK(random_restarts::check_restarts(restarts, std::uint64_t{Catch::getSeed()} * 1000, 250, 4) > 250);
}

}  // namespace model_based_test

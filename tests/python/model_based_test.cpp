#include <lockstep/python/compiled_model.hpp>

#include "python/training.hpp"
#include "run/check_programs.hpp"

namespace random_program {

struct CompiledLine : CompiledModel {
  explicit CompiledLine(c10::Device device)
      : CompiledModel(python_training::exported("line", "model.pt2"), device) {}

  /// It was exported without autocast, and would refuse the run's.
  at::Tensor mean_loss(const at::Tensor& inputs) {
    const Autocast no_autocast(inputs.device(), Precision::fp32);
    return loss(inputs).mean;
  }
};

const RankProgram compiled_starts("random programs", take_starts<CompiledLine>);

TEST_CASE("random programs with a compiled model do what a plain reference does", "[python]") {
  check_programs(compiled_starts, /*compiled=*/true, 101, 20, 3);
}

TEST_CASE("many more random programs with a compiled model do what a plain reference does", "[.][programs]") {
  check_many_programs(compiled_starts, /*compiled=*/true, 1);
}

}  // namespace random_program

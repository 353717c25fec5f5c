#pragma once

#include <torch/optim/optimizer.h>

#include <concepts>
#include <vector>

namespace lockstep {

/// One optimizer, or several in braces, that share a schedule. They must outlive whatever is given them.
class Optimizers {
 public:
  template <std::derived_from<torch::optim::Optimizer> First,
            std::derived_from<torch::optim::Optimizer>... Rest>
  Optimizers(First& first, Rest&... rest) : all_{&first, &rest...} {}

  auto begin() const { return all_.begin(); }
  auto end() const { return all_.end(); }

 private:
  std::vector<torch::optim::Optimizer*> all_;
};

}  // namespace lockstep

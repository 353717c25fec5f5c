#pragma once

#include <lockstep/core/seed.hpp>
#include <lockstep/model/detail/device.hpp>
#include <lockstep/random/detail/generators.hpp>
#include <lockstep/run/detail/part_keys.hpp>
#include <lockstep/train/detail/step_state.hpp>

#include <optional>
#include <utility>

namespace lockstep::detail {

class PartKeys::Loop {
 public:
  static inline thread_local bool is_open = false;

  explicit Loop(std::shared_ptr<PartKeys> keys) : keys_(std::move(keys)), before_(keys_->device_) {
    is_open = true;
  }
  Loop(const Loop&) = delete;
  Loop& operator=(const Loop&) = delete;
  ~Loop() {
    is_open = false;
    ignoring_device_errors([&] {
      leave_part();
      before_.restore();
    });
  }

  void visit(std::size_t part) {
    if (part == part_ || part >= keys_->draws_.size()) return;
    leave_part();
    part_ = part;
    rekey_default_generators(
        derive_seed(keys_->seed_, Purpose::part, keys_->first_ + part, keys_->draws_[part]), keys_->device_);
  }

 private:
  void leave_part() {
    if (part_ && generator_positions(keys_->device_) != GeneratorPositions()) ++keys_->draws_[*part_];
  }

  std::shared_ptr<PartKeys> keys_;
  SavedGenerators before_;
  std::optional<std::size_t> part_;
};

LOCKSTEP_INLINE std::shared_ptr<PartKeys::Loop> PartKeys::begin_loop(const std::shared_ptr<PartKeys>& keys) {
  const auto step = keys->step_.lock();
  return Loop::is_open || (step && step->phase() == Phase::in_pass) ? nullptr : std::make_shared<Loop>(keys);
}

LOCKSTEP_INLINE void PartKeys::visit(Loop& loop, std::ptrdiff_t part) {
  if (Loop::is_open) loop.visit(static_cast<std::size_t>(part));
}

}  // namespace lockstep::detail

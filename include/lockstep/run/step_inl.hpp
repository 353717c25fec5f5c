#pragma once

#include <lockstep/core/detail/require.hpp>
#include <lockstep/plan/lr_schedule.hpp>
#include <lockstep/run/step.hpp>

#include <string>

namespace lockstep {

LOCKSTEP_INLINE const std::string& Trainee::name() const { return model_->name(); }

LOCKSTEP_INLINE const AppliedWork& Trainee::applied() const { return model_->scheduler().applied(); }

LOCKSTEP_INLINE double Trainee::loss_scale() const { return model_->loss_scale(); }

LOCKSTEP_INLINE double Trainee::gradient_scale() const { return model_->gradient_scale(); }

}  // namespace lockstep

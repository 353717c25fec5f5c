// lockstep::compiled: updates, runs and evaluations.
#ifndef LOCKSTEP_COMPILED
#error "Define LOCKSTEP_COMPILED for this file, and for every file that includes lockstep."
#endif

#include <lockstep/detail/step/autocast_inl.hpp>
#include <lockstep/detail/step/average_inl.hpp>
#include <lockstep/detail/step/data_parallel_inl.hpp>
#include <lockstep/detail/step/evaluation_pass_inl.hpp>
#include <lockstep/detail/step/fused_adamw_inl.hpp>
#include <lockstep/detail/step/loss_scaler_inl.hpp>
#include <lockstep/detail/step/metrics_inl.hpp>
#include <lockstep/detail/step/model_inl.hpp>
#include <lockstep/detail/step/number_inl.hpp>
#include <lockstep/detail/step/recomputation_inl.hpp>
#include <lockstep/detail/step/run_contents_inl.hpp>
#include <lockstep/detail/step/run_loop_inl.hpp>
#include <lockstep/detail/step/run_step_inl.hpp>
#include <lockstep/detail/step/torch_optim_inl.hpp>
#include <lockstep/detail/step/trainee_inl.hpp>
#include <lockstep/detail/step/unscale_gradients_inl.hpp>

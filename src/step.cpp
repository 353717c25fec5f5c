// lockstep::compiled: updates, runs and evaluations.
#ifndef LOCKSTEP_COMPILED
#error "Define LOCKSTEP_COMPILED for this file, and for every file that includes lockstep."
#endif

#include <lockstep/run/detail/loop_inl.hpp>
#include <lockstep/run/detail/part_keys_inl.hpp>
#include <lockstep/run/run_inl.hpp>
#include <lockstep/run/step_inl.hpp>
#include <lockstep/train/autocast_inl.hpp>
#include <lockstep/train/data_parallel_inl.hpp>
#include <lockstep/train/detail/trainer_inl.hpp>
#include <lockstep/train/evaluation_inl.hpp>
#include <lockstep/train/fused_adamw_inl.hpp>
#include <lockstep/train/model_inl.hpp>
#include <lockstep/train/recompute_inl.hpp>
#include <lockstep/train/scheduler_inl.hpp>

// lockstep::compiled: orders, schedules, generators and loading.
#ifndef LOCKSTEP_COMPILED
#error "Define LOCKSTEP_COMPILED for this file, and for every file that includes lockstep."
#endif

#include <lockstep/data/detail/dataset_readers_inl.hpp>
#include <lockstep/data/detail/feed_inl.hpp>
#include <lockstep/data/file_list_inl.hpp>
#include <lockstep/data/text_lines_inl.hpp>
#include <lockstep/data/token_files_inl.hpp>
#include <lockstep/data/torch_loader_inl.hpp>
#include <lockstep/plan/batch_schedule_inl.hpp>
#include <lockstep/plan/describe_inl.hpp>
#include <lockstep/plan/detail/schedule_clock_inl.hpp>
#include <lockstep/plan/lr_schedule_inl.hpp>
#include <lockstep/plan/sampler_inl.hpp>
#include <lockstep/plan/sampling_inl.hpp>
#include <lockstep/plan/step_plan_inl.hpp>
#include <lockstep/random/determinism_inl.hpp>
#include <lockstep/random/seed_inl.hpp>

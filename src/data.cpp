// lockstep::compiled: orders, schedules, generators and loading.
#ifndef LOCKSTEP_COMPILED
#error "Define LOCKSTEP_COMPILED for this file, and for every file that includes lockstep."
#endif

#include <lockstep/detail/loading/file_list_inl.hpp>
#include <lockstep/detail/loading/gather_rows_inl.hpp>
#include <lockstep/detail/loading/padding_inl.hpp>
#include <lockstep/detail/loading/sample_failure_inl.hpp>
#include <lockstep/detail/loading/text_lines_inl.hpp>
#include <lockstep/detail/loading/token_files_inl.hpp>
#include <lockstep/detail/loading/torch_sampler_inl.hpp>
#include <lockstep/detail/loading/transfer_inl.hpp>
#include <lockstep/detail/order/batch_schedule_inl.hpp>
#include <lockstep/detail/order/dataset_reader_inl.hpp>
#include <lockstep/detail/order/mixture_inl.hpp>
#include <lockstep/detail/order/rampup_inl.hpp>
#include <lockstep/detail/order/sample_weights_inl.hpp>
#include <lockstep/detail/order/sampler_inl.hpp>
#include <lockstep/detail/order/step_plan_inl.hpp>
#include <lockstep/detail/random/determinism_inl.hpp>
#include <lockstep/detail/random/seed_inl.hpp>
#include <lockstep/detail/schedule/describe_inl.hpp>
#include <lockstep/detail/schedule/lr_curve_inl.hpp>
#include <lockstep/detail/schedule/lr_schedule_inl.hpp>
#include <lockstep/detail/schedule/schedule_clock_inl.hpp>

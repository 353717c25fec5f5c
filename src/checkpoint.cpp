// lockstep::compiled: checkpoints and reports.
#ifndef LOCKSTEP_COMPILED
#error "Define LOCKSTEP_COMPILED for this file, and for every file that includes lockstep."
#endif

#include <lockstep/detail/formats/safetensors_inl.hpp>
#include <lockstep/detail/report/diff_runs_inl.hpp>
#include <lockstep/detail/report/reporter_inl.hpp>
#include <lockstep/detail/state/module_state_inl.hpp>
#include <lockstep/detail/state/registry_inl.hpp>
#include <lockstep/detail/state/state_io_inl.hpp>
#include <lockstep/detail/state/weights_inl.hpp>
#include <lockstep/detail/store/catalog_inl.hpp>
#include <lockstep/detail/store/checkpointer_inl.hpp>

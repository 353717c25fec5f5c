// lockstep::compiled: checkpoints and reports.
#ifndef LOCKSTEP_COMPILED
#error "Define LOCKSTEP_COMPILED for this file, and for every file that includes lockstep."
#endif

#include <lockstep/checkpoint/catalog_inl.hpp>
#include <lockstep/checkpoint/checkpointer_inl.hpp>
#include <lockstep/checkpoint/safetensors_inl.hpp>
#include <lockstep/checkpoint/weights_inl.hpp>
#include <lockstep/report/diff_runs_inl.hpp>
#include <lockstep/report/reporter_inl.hpp>

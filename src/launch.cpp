// lockstep::compiled: groups and their launch.
#ifndef LOCKSTEP_COMPILED
#error "Define LOCKSTEP_COMPILED for this file, and for every file that includes lockstep."
#endif

#include <lockstep/comm/connect_inl.hpp>
#include <lockstep/comm/group_inl.hpp>
#include <lockstep/comm/launch_inl.hpp>

// lockstep::compiled: groups and their launch.
#ifndef LOCKSTEP_COMPILED
#error "Define LOCKSTEP_COMPILED for this file, and for every file that includes lockstep."
#endif

#include <lockstep/detail/launch/connect_inl.hpp>
#include <lockstep/detail/launch/launch_inl.hpp>
#include <lockstep/detail/transport/group_inl.hpp>

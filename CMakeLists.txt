cmake_minimum_required(VERSION 3.25)

file(STRINGS include/lockstep/core/version.hpp version REGEX "^#define LOCKSTEP_VERSION_")
list(TRANSFORM version REPLACE "^.* " "")
list(JOIN version "." version)
project(lockstep VERSION ${version} LANGUAGES CXX
        DESCRIPTION "LibTorch training loops that do not depend on the number of processes")

set(LOCKSTEP_WITH_TORCH AUTO CACHE STRING "Define the targets that need LibTorch: ON, OFF or AUTO (if found)")
option(LOCKSTEP_BUILD_EXAMPLES "Build the examples" ${PROJECT_IS_TOP_LEVEL})
option(LOCKSTEP_BUILD_TESTS "Build the tests, which need the examples" ${PROJECT_IS_TOP_LEVEL})
option(LOCKSTEP_INSTALL "Generate the install rules" ${PROJECT_IS_TOP_LEVEL})
option(LOCKSTEP_WERROR "Treat warnings in the examples and tests as errors" OFF)

include(GNUInstallDirs)
include(cmake/Dependencies.cmake)
include(cmake/Targets.cmake)

if(LOCKSTEP_INSTALL)
  include(cmake/Install.cmake)
endif()
if(LOCKSTEP_BUILD_EXAMPLES OR LOCKSTEP_BUILD_TESTS)
  include(cmake/Programs.cmake)
  add_subdirectory(examples)
endif()
if(LOCKSTEP_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()

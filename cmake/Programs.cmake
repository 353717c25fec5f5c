# What the project's own programs share: examples, tests and benchmarks. None of it reaches users' targets.
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
# A precompiled header is valid only under equal flags, and MPI would add -pthread to some programs.
set(common_flags -pthread -Wall -Wextra $<$<BOOL:${LOCKSTEP_WERROR}>:-Werror>)
add_compile_options(${common_flags})

# Targets with a precompiled header go without it: hashing a gigabyte costs more than it saves.
find_program(LOCKSTEP_CCACHE ccache)
if(LOCKSTEP_CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  set(CMAKE_CXX_COMPILER_LAUNCHER ${LOCKSTEP_CCACHE} depend_mode=true)
endif()

function(lockstep_reuse_precompiled target)
  if(CMAKE_DISABLE_PRECOMPILE_HEADERS)
    return()
  endif()
  target_precompile_headers(${target} REUSE_FROM lockstep_precompiled)
  target_compile_definitions(${target} PRIVATE $<TARGET_PROPERTY:lockstep_precompiled,COMPILE_DEFINITIONS>)
  set_target_properties(${target} PROPERTIES CXX_COMPILER_LAUNCHER "")
  # GCC accepts macros that the header does not use; where it cannot, it reads the plain header instead.
  target_compile_options(${target} PRIVATE -Wno-error=invalid-pch)
endfunction()

lockstep_require(CLI11 2.1 CLI11::CLI11 CLIUtils/CLI11 v2.5.0)

if(TARGET lockstep::lockstep)
  enable_language(C) # for FindHDF5
  set(MPI_CXX_SKIP_MPICXX ON)
  find_package(MPI QUIET GLOBAL COMPONENTS CXX)
  find_package(ZLIB QUIET GLOBAL)
  find_package(HDF5 QUIET GLOBAL COMPONENTS C)
  if(HDF5_FOUND)
    lockstep_require(HighFive "" HighFive::HighFive highfive-devs/highfive v3.1.1)
    if(NOT TARGET HighFive::HighFive)
      set(HDF5_FOUND FALSE)
    endif()
  endif()

  # LibTorch's headers take most of a program's compile time, so all programs share one precompiled copy.
  file(CONFIGURE OUTPUT precompiled.cpp CONTENT "")
  add_library(lockstep_precompiled OBJECT EXCLUDE_FROM_ALL ${PROJECT_BINARY_DIR}/precompiled.cpp)
  target_link_libraries(lockstep_precompiled PRIVATE lockstep::lockstep)
  if(HDF5_FOUND)
    # HDF5 asks for macros that the C library's headers read, so every user of the precompiled header gets them.
    target_link_libraries(lockstep_precompiled PRIVATE HDF5::HDF5)
  endif()
  target_precompile_headers(lockstep_precompiled PRIVATE <torch/torch.h> <fmt/format.h> <fmt/ranges.h>
                            <nlohmann/json.hpp> <filesystem> <fstream> <ranges> <thread>)
  set_target_properties(lockstep_precompiled PROPERTIES CXX_COMPILER_LAUNCHER "")

  # Defined before this file, so it has none of the settings above.
  target_compile_options(lockstep_compiled PRIVATE ${common_flags})
  set_target_properties(lockstep_compiled PROPERTIES CXX_EXTENSIONS OFF CXX_SCAN_FOR_MODULES OFF
                                                     POSITION_INDEPENDENT_CODE "${CMAKE_POSITION_INDEPENDENT_CODE}")
  lockstep_reuse_precompiled(lockstep_compiled)
endif()

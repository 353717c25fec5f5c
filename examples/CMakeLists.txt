# Each folder also builds on its own, copied anywhere, against an installed lockstep.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/examples)

# The programs take the folders' names, so the folders' own build files go elsewhere.
function(lockstep_add_example name)
  add_subdirectory(${name} ${PROJECT_BINARY_DIR}/example-files/${name})
endfunction()

lockstep_add_example(plan)
if(NOT TARGET lockstep::lockstep)
  return()
endif()

set(examples minimal gpt components)
if(NOT LOCKSTEP_QUICK)
  list(APPEND examples gan torch_loader python_model ppo)
  if(MPI_CXX_FOUND)
    list(APPEND examples mpi_solver)
  endif()
  if(ZLIB_FOUND)
    list(APPEND examples fashion_mnist)
  else()
    message(STATUS "lockstep: zlib is missing (Debian: zlib1g-dev), so fashion_mnist is not built")
  endif()
  if(HDF5_FOUND)
    list(APPEND examples hdf5_shards)
  else()
    message(STATUS "lockstep: HDF5 is missing (Debian: libhdf5-dev), so hdf5_shards is not built")
  endif()
endif()

lockstep_add_example(diff_runs) # Includes nothing of LibTorch.
lockstep_add_example(tutorial)
lockstep_reuse_precompiled(tutorial_plain)
lockstep_reuse_precompiled(tutorial)
foreach(example IN LISTS examples)
  lockstep_add_example(${example})
  lockstep_reuse_precompiled(${example})
endforeach()

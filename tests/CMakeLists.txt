lockstep_require(Catch2 3.8 Catch2::Catch2 catchorg/Catch2 v3.8.1)
lockstep_require(nlohmann_json 3.11 nlohmann_json::nlohmann_json nlohmann/json v3.12.0)
find_package(Threads REQUIRED)
include(Catch)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
set(LOCKSTEP_PEERS "" CACHE PATH "The folder of python and torchrun; by default the PATH is searched")

add_library(test_support STATIC support/faults.cpp support/process.cpp)
target_include_directories(test_support PUBLIC .)
target_link_libraries(test_support PUBLIC lockstep::plan nlohmann_json::nlohmann_json Catch2::Catch2 Threads::Threads)
target_compile_definitions(test_support PRIVATE LOCKSTEP_SOURCE_DIR="${PROJECT_SOURCE_DIR}"
                           LOCKSTEP_EXAMPLES_DIR="${PROJECT_BINARY_DIR}/examples" LOCKSTEP_PEERS="${LOCKSTEP_PEERS}")

# Files are compiled many at a time, since each unit spends 15 s on LibTorch's templates alone.
set(LOCKSTEP_TEST_BATCH 20 CACHE STRING "Test files in one translation unit; 0 for all")
function(lockstep_add_test_program name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE test_support)
  set_target_properties(${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE ${LOCKSTEP_TEST_BATCH})
endfunction()

# The arguments are properties. A case that is tagged [extra] gets that label, which the quick suite leaves out.
function(lockstep_discover_tests name)
  catch_discover_tests(${name} DISCOVERY_MODE PRE_TEST ADD_TAGS_AS_LABELS PROPERTIES TIMEOUT 900 ${ARGN})
endfunction()

# The tests of headers that need no LibTorch.
file(GLOB pure_tests CONFIGURE_DEPENDS core/*.cpp plan/*.cpp report/*.cpp parity/*.cpp)
foreach(test checkpoint/manifest checkpoint/safetensors_header checkpoint/save_clock checkpoint/store
             comm/environment comm/wire
             data/block_cache data/file_list data/prefetcher data/step_reader data/text_lines data/token_formats
             train/loss_scaler train/sum_route)
  list(APPEND pure_tests ${CMAKE_CURRENT_SOURCE_DIR}/${test}_test.cpp)
endforeach()
lockstep_add_test_program(pure_test ${pure_tests})
target_link_libraries(pure_test PRIVATE Catch2::Catch2WithMain)
lockstep_discover_tests(pure_test)

add_subdirectory(fuzz)
if(NOT TARGET lockstep::lockstep)
  return()
endif()

function(lockstep_use_torch name)
  target_link_libraries(${name} PRIVATE lockstep::compiled CLI11::CLI11 $<TARGET_NAME_IF_EXISTS:HighFive::HighFive>)
  lockstep_reuse_precompiled(${name})
  set_property(TARGET ${name} APPEND PROPERTY UNITY_BUILD_CODE_BEFORE_INCLUDE "#include <support/torch_and_catch.hpp>")
endfunction()

file(GLOB torch_tests CONFIGURE_DEPENDS model/*.cpp random/*.cpp comm/*.cpp data/*.cpp train/*.cpp checkpoint/*.cpp
     run/*.cpp scenarios/*.cpp release/*.cpp)
list(REMOVE_ITEM torch_tests ${pure_tests})
if(NOT HDF5_FOUND)
  message(WARNING "HDF5 is missing (Debian: libhdf5-dev), so Hdf5Shards is not tested")
  list(FILTER torch_tests EXCLUDE REGEX "hdf5[^/]*$")
endif()
lockstep_add_test_program(torch_test support/main.cpp ${torch_tests})
lockstep_use_torch(torch_test)
lockstep_discover_tests(torch_test)

option(LOCKSTEP_NULL_RUNTIME "Add the tests on the null CUDA runtime, for PyTorch's CUDA wheel" OFF)
if(LOCKSTEP_NULL_RUNTIME)
  add_subdirectory(cuda_host)
endif()
add_subdirectory(examples)
add_subdirectory(benchmarks)
add_subdirectory(headers)
if(NOT LOCKSTEP_QUICK)
  add_subdirectory(gpu)
  add_subdirectory(mpi)
  add_subdirectory(python)
  add_subdirectory(install)
endif()

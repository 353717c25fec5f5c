lockstep_require(Catch2 3.8 Catch2::Catch2 catchorg/Catch2 v3.8.1)
lockstep_require(nlohmann_json 3.11 nlohmann_json::nlohmann_json nlohmann/json v3.12.0)
find_package(Threads REQUIRED)
include(Catch)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)
set(LOCKSTEP_PEERS "" CACHE PATH "The folder of python, torchrun and mpirun; by default the PATH is searched")

add_library(test_support STATIC support/process.cpp)
target_include_directories(test_support PUBLIC .)
target_link_libraries(test_support PUBLIC lockstep::plan nlohmann_json::nlohmann_json Catch2::Catch2 Threads::Threads)
target_compile_definitions(test_support PRIVATE LOCKSTEP_SOURCE_DIR="${PROJECT_SOURCE_DIR}"
                           LOCKSTEP_EXAMPLES_DIR="${PROJECT_BINARY_DIR}/examples" LOCKSTEP_PEERS="${LOCKSTEP_PEERS}")

# Files are compiled many at a time, since each unit spends 20 s on LibTorch's templates alone.
set(LOCKSTEP_TEST_BATCH 12 CACHE STRING "Test files in one translation unit; 0 for all")
function(lockstep_add_test name)
  add_executable(${name} ${ARGN})
  target_link_libraries(${name} PRIVATE test_support)
  set_target_properties(${name} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE ${LOCKSTEP_TEST_BATCH})
  catch_discover_tests(${name} DISCOVERY_MODE PRE_TEST ADD_TAGS_AS_LABELS PROPERTIES TIMEOUT 900)
endfunction()

file(GLOB_RECURSE all_tests CONFIGURE_DEPENDS *_test.cpp)
file(GLOB api_tests CONFIGURE_DEPENDS api/*.cpp)
file(GLOB parity_tests CONFIGURE_DEPENDS parity/*.cpp)
file(GLOB example_tests CONFIGURE_DEPENDS examples/*_test.cpp)
file(GLOB pure_tests CONFIGURE_DEPENDS core/*_test.cpp plan/*_test.cpp */*_pure_test.cpp)
list(REMOVE_ITEM pure_tests ${example_tests})
set(torch_tests ${all_tests})
list(REMOVE_ITEM torch_tests ${pure_tests} ${parity_tests} ${example_tests})

lockstep_add_test(pure_test ${pure_tests})
lockstep_add_test(parity_test ${parity_tests})
target_link_libraries(pure_test PRIVATE Catch2::Catch2WithMain)
target_link_libraries(parity_test PRIVATE Catch2::Catch2WithMain)

add_subdirectory(fuzz)
if(NOT TARGET lockstep::lockstep)
  return()
endif()

lockstep_add_test(examples_test ${example_tests})
target_link_libraries(examples_test PRIVATE Catch2::Catch2WithMain)
target_compile_options(examples_test PRIVATE -O0)

list(APPEND torch_tests ${api_tests})
if(NOT HDF5_FOUND)
  list(FILTER torch_tests EXCLUDE REGEX "hdf5[^/]*$")
endif()
lockstep_add_test(torch_test support/main.cpp ${torch_tests})
target_link_libraries(torch_test PRIVATE lockstep::lockstep CLI11::CLI11 $<TARGET_NAME_IF_EXISTS:HighFive::HighFive>)
# The time goes into compiling these, not running them. The examples test the optimised code.
target_compile_options(torch_test PRIVATE -O0)
if(CMAKE_DISABLE_PRECOMPILE_HEADERS)
  target_compile_options(torch_test PRIVATE -include${CMAKE_CURRENT_SOURCE_DIR}/support/precompiled.hpp)
else()
  target_precompile_headers(torch_test PRIVATE support/precompiled.hpp)
  set_target_properties(torch_test PROPERTIES CXX_COMPILER_LAUNCHER "")
endif()

# Run by `./run test-gpu`, and compiled by `./run build-cuda`.
if(TARGET torch_cuda)
  add_executable(gpu_test EXCLUDE_FROM_ALL gpu/gpu_only.cpp)
  target_link_libraries(gpu_test PRIVATE test_support lockstep::lockstep Catch2::Catch2WithMain)
  target_compile_options(gpu_test PRIVATE -O0)
endif()

add_subdirectory(benchmarks)
add_subdirectory(install)

# A CPU-only LibTorch gets the simulated device, and a CUDA build the real one.
set(gpu_tests data_test.cpp examples_test.cpp nccl_test.cpp numbers_test.cpp)
if(TARGET torch_cuda)
  # Run by `./run test-gpu`, and compiled by `./run build-cuda`.
  add_executable(gpu_test EXCLUDE_FROM_ALL ../support/main.cpp ${gpu_tests} gpu_only.cpp)
  set(programs ${PROJECT_BINARY_DIR}/examples)
else()
  add_executable(gpu_test ../support/main.cpp ${gpu_tests} costs_test.cpp faults_test.cpp simulator_test.cpp)
  set(programs ${CMAKE_CURRENT_BINARY_DIR}/simulated)
endif()
set_target_properties(gpu_test PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
set_source_files_properties(gpu_only.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_link_libraries(gpu_test PRIVATE test_support)
target_compile_definitions(gpu_test PRIVATE GPU_EXAMPLES_DIR="${programs}")
lockstep_use_torch(gpu_test)
if(TARGET torch_cuda)
  return()
endif()

# Objects, not an archive: nothing refers to the code that installs it.
file(GLOB sources CONFIGURE_DEPENDS simulator/*.cpp)
add_library(simulator OBJECT ${sources})
set_target_properties(simulator PROPERTIES UNITY_BUILD ON)
target_include_directories(simulator PRIVATE ..)
target_link_libraries(simulator PUBLIC lockstep::lockstep)
lockstep_reuse_precompiled(simulator)

foreach(example gpt minimal)
  add_executable(simulated_${example} $<TARGET_OBJECTS:${example}>)
  target_link_libraries(simulated_${example} PRIVATE simulator)
  set_target_properties(simulated_${example} PROPERTIES OUTPUT_NAME ${example} RUNTIME_OUTPUT_DIRECTORY ${programs})
  add_dependencies(gpu_test simulated_${example})
endforeach()
target_link_libraries(simulated_gpt PRIVATE lockstep::compiled)
target_link_libraries(gpu_test PRIVATE simulator)
target_link_libraries(torch_test PRIVATE simulator)

# With one device the ranks share it over Gloo. With four, each has its own, and they use the stand-in for NCCL.
function(lockstep_test_simulated program devices spec label)
  catch_discover_tests(${program} TEST_SPEC "${spec}" TEST_PREFIX "simulated GPU x${devices}: " DISCOVERY_MODE PRE_TEST
                       EXTRA_ARGS --name ${program}_x${devices}
                       PROPERTIES TIMEOUT 900 LABELS ${label} ENVIRONMENT LOCKSTEP_SIMULATED_GPUS=${devices})
endfunction()
lockstep_test_simulated(torch_test 1 "[device]~[comm]~[slow]" long-simulated-gpu)
lockstep_test_simulated(torch_test 1 "[device][comm]" extra-simulated-gpu)
lockstep_test_simulated(torch_test 4 "[device]~[slow]" extra-simulated-gpu)
lockstep_test_simulated(torch_test 4 "[device][slow]" long-simulated-gpu)
lockstep_test_simulated(gpu_test 1 "[one-gpu]" extra-simulated-gpu)
lockstep_test_simulated(gpu_test 4 "[gpu]" extra-simulated-gpu)

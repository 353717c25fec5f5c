# Built and run by `./run test-cuda-host`, against PyTorch's CUDA wheel.
cmake_path(SET wheel NORMALIZE ${Torch_DIR}/../../..)
cmake_path(APPEND LOCKSTEP_PEERS python3 OUTPUT_VARIABLE python)
find_package(CUDAToolkit REQUIRED)
find_library(LOCKSTEP_DRIVER_STUB cuda HINTS ${CUDAToolkit_LIBRARY_DIR}/stubs ${CUDAToolkit_TARGET_DIR}/lib/stubs REQUIRED)
file(GLOB libraries ${wheel}/lib/libtorch*.so ${wheel}/lib/libc10*.so)
add_custom_command(OUTPUT stubs.cpp DEPENDS null_runtime/stubs.py
                   COMMAND ${python} ${CMAKE_CURRENT_SOURCE_DIR}/null_runtime/stubs.py stubs.cpp ${LOCKSTEP_DRIVER_STUB} ${libraries})

# It has the driver's name, since Triton and compiled models link to that.
set(driver_dir ${CMAKE_CURRENT_BINARY_DIR}/driver)
add_library(null_runtime SHARED null_runtime/cuda.cpp null_runtime/nccl.cpp stubs.cpp)
set_target_properties(null_runtime PROPERTIES OUTPUT_NAME cuda SOVERSION 1 LIBRARY_OUTPUT_DIRECTORY ${driver_dir})
target_compile_features(null_runtime PRIVATE cxx_std_20)
target_compile_options(null_runtime PRIVATE -Wno-missing-field-initializers)
target_include_directories(null_runtime SYSTEM PRIVATE ${wheel}/../nvidia/nccl/include ${CUDAToolkit_INCLUDE_DIRS})

set(exported ${CMAKE_CURRENT_BINARY_DIR}/noisy.pt2)
add_executable(cuda_host_test ../support/main.cpp host_code_test.cpp)
set_target_properties(cuda_host_test PROPERTIES UNITY_BUILD ON)
target_link_libraries(cuda_host_test PRIVATE null_runtime test_support)
target_compile_definitions(cuda_host_test PRIVATE EXPORTED_MODEL="${exported}")
lockstep_use_torch(cuda_host_test)

set(environment LD_PRELOAD=${driver_dir}/libcuda.so.1 LIBRARY_PATH=${driver_dir} TRITON_LIBCUDA_PATH=${driver_dir}
                LOCKSTEP_TEST_DEVICE=cuda PYTHONPATH=${PROJECT_SOURCE_DIR}/python:${CMAKE_CURRENT_SOURCE_DIR}/../python)
add_test(NAME cuda_host.export COMMAND ${python} -B ${CMAKE_CURRENT_SOURCE_DIR}/export_test.py ${exported})
add_test(NAME cuda_host.training COMMAND cuda_host_test ~[exported])
add_test(NAME cuda_host.exported COMMAND cuda_host_test [exported])
set_tests_properties(cuda_host.export cuda_host.training cuda_host.exported PROPERTIES TIMEOUT 1800 ENVIRONMENT "${environment}")
set_tests_properties(cuda_host.export PROPERTIES FIXTURES_SETUP exported_for_cuda)
set_tests_properties(cuda_host.exported PROPERTIES FIXTURES_REQUIRED exported_for_cuda)

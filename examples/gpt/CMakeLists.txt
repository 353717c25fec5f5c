cmake_minimum_required(VERSION 3.25)
project(gpt CXX)

if(NOT TARGET lockstep::compiled)
  find_package(lockstep REQUIRED)
endif()
if(NOT TARGET CLI11::CLI11)
  find_package(CLI11 REQUIRED)
endif()

add_executable(gpt gpt.cpp)
target_link_libraries(gpt PRIVATE lockstep::compiled CLI11::CLI11)

# With no --data, the model learns from the C++ API headers of the LibTorch that it is built against.
cmake_path(SET corpus NORMALIZE "${Torch_DIR}/../../../include/torch/csrc/api/include")
target_compile_definitions(gpt PRIVATE LOCKSTEP_DEFAULT_CORPUS="${corpus}")

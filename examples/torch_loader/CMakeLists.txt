cmake_minimum_required(VERSION 3.25)
project(torch_loader CXX)

if(NOT TARGET lockstep::torch)
  find_package(lockstep REQUIRED)
endif()

add_executable(torch_loader torch_loader.cpp)
target_link_libraries(torch_loader PRIVATE lockstep::torch)

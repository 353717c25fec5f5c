cmake_minimum_required(VERSION 3.25)
project(python_model CXX)

if(NOT TARGET lockstep::compiled)
  find_package(lockstep REQUIRED)
endif()
if(NOT TARGET CLI11::CLI11)
  find_package(CLI11 REQUIRED)
endif()

add_executable(python_model python_model.cpp)
target_link_libraries(python_model PRIVATE lockstep::compiled CLI11::CLI11)

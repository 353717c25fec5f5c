cmake_minimum_required(VERSION 3.25)
project(tutorial CXX)

if(NOT TARGET lockstep::compiled)
  find_package(lockstep REQUIRED)
endif()
if(NOT TARGET CLI11::CLI11)
  find_package(CLI11 REQUIRED)
endif()

add_executable(tutorial_plain plain.cpp)
target_link_libraries(tutorial_plain PRIVATE lockstep::lockstep) # For the LibTorch that it brings.

add_executable(tutorial tutorial.cpp)
target_link_libraries(tutorial PRIVATE lockstep::compiled CLI11::CLI11)

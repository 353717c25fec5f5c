cmake_minimum_required(VERSION 3.25)
project(plan CXX)

if(NOT TARGET lockstep::plan)
  find_package(lockstep REQUIRED COMPONENTS plan)
endif()
if(NOT TARGET CLI11::CLI11)
  find_package(CLI11 REQUIRED)
endif()

add_executable(plan plan.cpp)
target_link_libraries(plan PRIVATE lockstep::plan CLI11::CLI11)

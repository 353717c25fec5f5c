cmake_minimum_required(VERSION 3.25)
project(diff_runs CXX)

if(NOT TARGET lockstep::compiled)
  find_package(lockstep REQUIRED)
endif()

add_executable(diff_runs diff_runs.cpp)
target_link_libraries(diff_runs PRIVATE lockstep::compiled)

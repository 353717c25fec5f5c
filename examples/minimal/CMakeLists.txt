cmake_minimum_required(VERSION 3.25)
project(minimal CXX)

if(NOT TARGET lockstep::lockstep)
  find_package(lockstep REQUIRED)
endif()

add_executable(minimal minimal.cpp)
target_link_libraries(minimal PRIVATE lockstep::lockstep)

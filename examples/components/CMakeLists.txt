cmake_minimum_required(VERSION 3.25)
project(components CXX)

if(NOT TARGET lockstep::compiled)
  find_package(lockstep REQUIRED)
endif()

add_executable(components components.cpp)
target_link_libraries(components PRIVATE lockstep::compiled)

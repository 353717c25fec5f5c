cmake_minimum_required(VERSION 3.25)
project(ppo CXX)

if(NOT TARGET lockstep::compiled)
  find_package(lockstep REQUIRED)
endif()
if(NOT TARGET CLI11::CLI11)
  find_package(CLI11 REQUIRED)
endif()

add_executable(ppo ppo.cpp)
target_link_libraries(ppo PRIVATE lockstep::compiled CLI11::CLI11)

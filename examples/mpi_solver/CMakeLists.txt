cmake_minimum_required(VERSION 3.25)
project(mpi_solver CXX)

if(NOT TARGET lockstep::compiled)
  find_package(lockstep REQUIRED)
endif()
if(NOT TARGET CLI11::CLI11)
  find_package(CLI11 REQUIRED)
endif()
find_package(MPI REQUIRED COMPONENTS CXX)

add_executable(mpi_solver mpi_solver.cpp)
target_link_libraries(mpi_solver PRIVATE lockstep::compiled CLI11::CLI11 MPI::MPI_CXX)

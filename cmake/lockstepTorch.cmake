# Finds LibTorch and fits lockstep's targets to it. Used by the build and by the installed package.
include_guard(GLOBAL)

# Defines the target `torch` if there is a LibTorch. A macro, since a CUDA LibTorch enables a language.
macro(lockstep_find_torch)
  if(NOT TARGET torch)
    find_path(Torch_DIR TorchConfig.cmake PATH_SUFFIXES share/cmake/Torch Torch PATHS ${CMAKE_PREFIX_PATH} ${Torch_ROOT})
    find_program(LOCKSTEP_NVCC nvcc HINTS ${CUDAToolkit_ROOT} ENV CUDA_HOME /usr/local/cuda PATH_SUFFIXES bin)
    if(EXISTS ${Torch_DIR}/../../../lib/libtorch_cuda.so AND (LOCKSTEP_CPU_ONLY OR NOT LOCKSTEP_NVCC))
      lockstep_import_cpu_half()
    else()
      if(LOCKSTEP_NVCC AND NOT CMAKE_CUDA_COMPILER)
        set(CMAKE_CUDA_COMPILER ${LOCKSTEP_NVCC})
      endif()
      # The keyword GLOBAL would be an error before CMake 3.24, where this variable is only ignored.
      set(lockstep_outer_global ${CMAKE_FIND_PACKAGE_TARGETS_GLOBAL})
      set(CMAKE_FIND_PACKAGE_TARGETS_GLOBAL TRUE)
      find_package(Torch QUIET)
      set(CMAKE_FIND_PACKAGE_TARGETS_GLOBAL ${lockstep_outer_global})
      if(Torch_FOUND AND Torch_VERSION VERSION_LESS 2.10)
        message(FATAL_ERROR "lockstep: LibTorch in ${Torch_DIR} is ${Torch_VERSION}; use 2.10 or newer")
      endif()
    endif()
  endif()
endmacro()

# PyTorch's wheel is a CUDA build, whose own package file fails where there is no CUDA toolkit.
function(lockstep_import_cpu_half)
  message(STATUS "lockstep: using the CPU half of a CUDA LibTorch (no nvcc, or LOCKSTEP_CPU_ONLY)")
  cmake_path(SET root NORMALIZE ${Torch_DIR}/../../..)
  add_library(torch INTERFACE IMPORTED GLOBAL)
  target_include_directories(torch INTERFACE ${root}/include ${root}/include/torch/csrc/api/include)
  target_compile_definitions(torch INTERFACE USE_DISTRIBUTED USE_C10D_GLOO USE_RPC USE_TENSORPIPE)
  target_link_libraries(torch INTERFACE ${root}/lib/libtorch_cpu.so ${root}/lib/libc10.so)
  # Some of its CUDA libraries are found only when the program starts.
  target_link_options(torch INTERFACE LINKER:--allow-shlib-undefined)
endfunction()

# conda's libraries need conda's libstdc++, which is newer than that of most system compilers.
function(lockstep_link_runtime_of target package_dir)
  if(EXISTS ${package_dir}/../../../lib/libstdc++.so)
    cmake_path(SET libraries NORMALIZE ${package_dir}/../../../lib)
    target_link_directories(${target} INTERFACE $<BUILD_INTERFACE:${libraries}>)
  endif()
endfunction()

function(lockstep_fit_to_torch target)
  lockstep_link_runtime_of(${target} "${Torch_DIR}")
  cmake_path(SET root NORMALIZE ${Torch_DIR}/../../..)
  # The wheel carries fmt's headers without its library, and they may come first on the include path.
  if(EXISTS ${root}/include/fmt/format.h AND NOT EXISTS ${root}/lib/cmake/fmt)
    target_compile_definitions(${target} INTERFACE $<BUILD_INTERFACE:FMT_HEADER_ONLY=1>)
  endif()
  # PyTorch 2.11's own libtorch.so exports a std::filesystem::remove_all that crashes, so libstdc++ comes first.
  get_target_property(kind torch TYPE)
  if(kind STREQUAL SHARED_LIBRARY AND EXISTS ${root}/lib/libtorch.so AND NOT EXISTS ${root}/lib/libstdc++.so)
    string(JOIN "$<COMMA>" first --push-state --no-as-needed -lstdc++ ${root}/lib/libtorch.so --pop-state)
    target_link_options(${target} INTERFACE "$<BUILD_INTERFACE:$<HOST_LINK:LINKER:${first}>>")
  endif()
  if(NOT TARGET torch_cuda)
    return()
  endif()
  target_compile_definitions(${target} INTERFACE $<BUILD_INTERFACE:LOCKSTEP_CUDA>)
  # The wheel's NCCL is a package of its own, beside it.
  if(EXISTS ${root}/../nvidia/nccl/include/nccl.h)
    target_include_directories(${target} SYSTEM INTERFACE $<BUILD_INTERFACE:${root}/../nvidia/nccl/include>)
  endif()
  # The wheel's NVRTC opens this library by name, with no run path. It finds it only if it is loaded already.
  file(GLOB builtins ${root}/../nvidia/*/lib/libnvrtc-builtins.so.*)
  if(builtins)
    target_link_libraries(${target} INTERFACE
                          "$<BUILD_INTERFACE:-Wl,--push-state,--no-as-needed;${builtins};-Wl,--pop-state>")
  endif()
endfunction()

# The small libraries come from the system if they are there, else from their pinned sources.
include(FetchContent)
include(${CMAKE_CURRENT_LIST_DIR}/lockstepTorch.cmake)

set(LOCKSTEP_DEPS "" CACHE PATH "For builds with no network: a prefix, or a folder of sources named as the packages")
list(APPEND CMAKE_PREFIX_PATH ${LOCKSTEP_DEPS})

macro(lockstep_require package version target repository tag)
  if(NOT TARGET ${target})
    find_package(${package} ${version} QUIET GLOBAL)
  endif()
  if(NOT TARGET ${target})
    if(LOCKSTEP_DEPS AND EXISTS ${LOCKSTEP_DEPS}/${package}/CMakeLists.txt)
      FetchContent_Declare(${package} SOURCE_DIR ${LOCKSTEP_DEPS}/${package} SYSTEM)
    else()
      message(STATUS "lockstep: ${package} ${version} or newer is not installed; fetching ${tag}")
      FetchContent_Declare(${package} GIT_REPOSITORY https://github.com/${repository}.git GIT_TAG ${tag}
                           GIT_SHALLOW TRUE SYSTEM)
    endif()
    FetchContent_MakeAvailable(${package})
  endif()
endmacro()

# A fetched dependency is installed beside the headers that need it.
set(FMT_INSTALL ${LOCKSTEP_INSTALL} CACHE BOOL "")
set(JSON_Install ${LOCKSTEP_INSTALL} CACHE BOOL "")

lockstep_require(fmt 9 fmt::fmt fmtlib/fmt 12.1.0)

if(LOCKSTEP_WITH_TORCH)
  lockstep_find_torch()
  if(TARGET torch)
    lockstep_require(nlohmann_json 3.11 nlohmann_json::nlohmann_json nlohmann/json v3.12.0)
  elseif(LOCKSTEP_WITH_TORCH STREQUAL "AUTO")
    message(STATUS "lockstep: LibTorch is not on CMAKE_PREFIX_PATH, so only lockstep::plan is defined")
  else()
    message(FATAL_ERROR "lockstep: LibTorch was not found; add its folder to CMAKE_PREFIX_PATH")
  endif()
endif()

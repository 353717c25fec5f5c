# lockstep::plan needs fmt; lockstep::torch adds LibTorch; lockstep::lockstep adds nlohmann_json.
include(${CMAKE_CURRENT_LIST_DIR}/lockstepCompiled.cmake)

set(LOCKSTEP_VERIFIED_HEADERS HEADERS CACHE STRING "Which are compiled alone: HEADERS (the public ones), detail, or both")
mark_as_advanced(LOCKSTEP_VERIFIED_HEADERS)

# The arguments are folders of include/lockstep. The headers fall into three file sets: public, detail and definitions.
function(lockstep_add_library name)
  add_library(lockstep_${name} INTERFACE)
  add_library(lockstep::${name} ALIAS lockstep_${name})
  set_target_properties(lockstep_${name} PROPERTIES EXPORT_NAME ${name}
                                                    INTERFACE_HEADER_SETS_TO_VERIFY "${LOCKSTEP_VERIFIED_HEADERS}")
  set(base ${PROJECT_SOURCE_DIR}/include)
  foreach(folder IN LISTS ARGN)
    file(GLOB headers CONFIGURE_DEPENDS RELATIVE ${base} ${base}/lockstep/${folder}/*.hpp)
    foreach(header IN LISTS headers)
      set(file_set HEADERS)
      if(header MATCHES "_inl.hpp$")
        set(file_set definitions)
      elseif(header MATCHES "/detail/")
        set(file_set detail)
      endif()
      target_sources(lockstep_${name} INTERFACE FILE_SET ${file_set} TYPE HEADERS BASE_DIRS ${base} FILES ${base}/${header})
    endforeach()
  endforeach()
endfunction()

lockstep_add_library(plan core plan detail/base detail/order detail/schedule)
target_compile_features(lockstep_plan INTERFACE cxx_std_20)
target_link_libraries(lockstep_plan INTERFACE fmt::fmt)
lockstep_link_runtime_of(lockstep_plan "${fmt_DIR}")
set(lockstep_components plan)

if(LOCKSTEP_WITH_TORCH AND TARGET torch)
  find_package(Threads REQUIRED GLOBAL)
  lockstep_add_library(torch random comm data train detail/device detail/random detail/transport detail/launch detail/watchdog
                       detail/loading detail/formats detail/gradients detail/step)
  target_link_libraries(lockstep_torch INTERFACE lockstep::plan torch Threads::Threads)
  lockstep_fit_to_torch(lockstep_torch)
  # Searched last, so that Gloo's own headers win where LibTorch ships them.
  set(include_dir $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>$<INSTALL_INTERFACE:$<INSTALL_PREFIX>/${CMAKE_INSTALL_INCLUDEDIR}>)
  target_compile_options(lockstep_torch INTERFACE
                         $<$<COMPILE_LANGUAGE:CXX>:-idirafter${include_dir}/lockstep/comm/gloo_stand_ins>)

  lockstep_add_library(lockstep . checkpoint report run python detail/state detail/store detail/report detail/python)
  target_link_libraries(lockstep_lockstep INTERFACE lockstep::torch nlohmann_json::nlohmann_json)
  list(APPEND lockstep_components torch lockstep)

  lockstep_add_compiled(${PROJECT_SOURCE_DIR}/src)
endif()

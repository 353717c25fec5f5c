# lockstep::plan needs fmt; lockstep::torch adds LibTorch; lockstep::lockstep adds nlohmann_json.
function(lockstep_add_library name)
  list(TRANSFORM ARGN PREPEND ${PROJECT_SOURCE_DIR}/include/lockstep/)
  file(GLOB headers CONFIGURE_DEPENDS ${ARGN})
  add_library(lockstep_${name} INTERFACE)
  add_library(lockstep::${name} ALIAS lockstep_${name})
  set_target_properties(lockstep_${name} PROPERTIES EXPORT_NAME ${name})
  target_sources(lockstep_${name} INTERFACE FILE_SET HEADERS BASE_DIRS ${PROJECT_SOURCE_DIR}/include FILES ${headers})
endfunction()

lockstep_add_library(plan core/*.hpp plan/*.hpp)
target_compile_features(lockstep_plan INTERFACE cxx_std_20)
target_link_libraries(lockstep_plan INTERFACE fmt::fmt)
lockstep_link_runtime_of(lockstep_plan "${fmt_DIR}")
set(lockstep_components plan)

if(LOCKSTEP_WITH_TORCH AND TARGET torch)
  find_package(Threads REQUIRED GLOBAL)
  lockstep_add_library(torch random/*.hpp comm/*.hpp data/*.hpp train/*.hpp)
  target_link_libraries(lockstep_torch INTERFACE lockstep::plan torch Threads::Threads)
  lockstep_fit_to_torch(lockstep_torch)
  # Searched last, so that Gloo's own headers win where LibTorch ships them.
  set(include_dir $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>$<INSTALL_INTERFACE:$<INSTALL_PREFIX>/${CMAKE_INSTALL_INCLUDEDIR}>)
  target_compile_options(lockstep_torch INTERFACE
                         $<$<COMPILE_LANGUAGE:CXX>:-idirafter${include_dir}/lockstep/comm/gloo_stand_ins>)

  lockstep_add_library(lockstep *.hpp checkpoint/*.hpp report/*.hpp run/*.hpp)
  target_link_libraries(lockstep_lockstep INTERFACE lockstep::torch nlohmann_json::nlohmann_json)
  list(APPEND lockstep_components torch lockstep)
endif()

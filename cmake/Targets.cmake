# lockstep::plan needs fmt; lockstep::torch adds LibTorch; lockstep::lockstep adds nlohmann_json.
include(${CMAKE_CURRENT_LIST_DIR}/lockstepCompiled.cmake)

set(include_dir $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>$<INSTALL_INTERFACE:$<INSTALL_PREFIX>/${CMAKE_INSTALL_INCLUDEDIR}>)

function(lockstep_add_library name)
  add_library(lockstep_${name} INTERFACE)
  add_library(lockstep::${name} ALIAS lockstep_${name})
  set_target_properties(lockstep_${name} PROPERTIES EXPORT_NAME ${name})
endfunction()

lockstep_add_library(plan)
target_include_directories(lockstep_plan INTERFACE ${include_dir})
target_compile_features(lockstep_plan INTERFACE cxx_std_20)
target_link_libraries(lockstep_plan INTERFACE fmt::fmt)
lockstep_link_runtime_of(lockstep_plan "${fmt_DIR}")
set(lockstep_components plan)

if(LOCKSTEP_WITH_TORCH AND TARGET torch)
  find_package(Threads REQUIRED GLOBAL)
  lockstep_add_library(torch)
  target_link_libraries(lockstep_torch INTERFACE lockstep::plan torch Threads::Threads)
  lockstep_fit_to_torch(lockstep_torch)
  # Searched last, so that Gloo's own headers win where LibTorch ships them.
  target_compile_options(lockstep_torch INTERFACE
                         $<$<COMPILE_LANGUAGE:CXX>:-idirafter${include_dir}/lockstep/comm/gloo_stand_ins>)

  lockstep_add_library(lockstep)
  target_link_libraries(lockstep_lockstep INTERFACE lockstep::torch nlohmann_json::nlohmann_json)
  list(APPEND lockstep_components torch lockstep)

  lockstep_add_compiled(${PROJECT_SOURCE_DIR}/src)
endif()

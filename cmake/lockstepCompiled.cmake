# lockstep::compiled is lockstep::lockstep with the non-template code in a static library. It is built inside the
# project that links it, so it always has that project's compiler, flags and LibTorch.
include_guard(GLOBAL)

function(lockstep_add_compiled source_dir)
  file(GLOB sources ${source_dir}/*.cpp)
  add_library(lockstep_compiled STATIC EXCLUDE_FROM_ALL ${sources})
  add_library(lockstep::compiled ALIAS lockstep_compiled)
  target_compile_definitions(lockstep_compiled PUBLIC LOCKSTEP_COMPILED)
  target_link_libraries(lockstep_compiled PUBLIC lockstep::lockstep)
  set_target_properties(lockstep_compiled PROPERTIES POSITION_INDEPENDENT_CODE ON)
endfunction()

set(prefixes ${CMAKE_PREFIX_PATH})
# A copied example looks for an installed CLI11, so one that came as sources is given a package file.
if(CLI11_SOURCE_DIR)
  file(CONFIGURE OUTPUT cli11/CLI11Config.cmake CONTENT [[
add_library(CLI11::CLI11 INTERFACE IMPORTED)
target_include_directories(CLI11::CLI11 INTERFACE "@CLI11_SOURCE_DIR@/include")
]] @ONLY)
  list(APPEND prefixes ${CMAKE_CURRENT_BINARY_DIR}/cli11)
endif()
list(JOIN prefixes "|" prefixes)
cmake_path(APPEND LOCKSTEP_PEERS python3 OUTPUT_VARIABLE python)

# Each way of getting the library builds and runs an example that was copied out of the tree.
set(long_routes archive fetch_content subdirectory pip torch_without_json make)
foreach(route ${long_routes} optional_components plan_without_libtorch install_without_libtorch)
  add_test(NAME "a copied example builds and runs: ${route}"
           COMMAND ${CMAKE_COMMAND} -DROUTE=${route} -DSOURCE=${PROJECT_SOURCE_DIR} -DBUILD=${PROJECT_BINARY_DIR}
                   -DCOMPILER=${CMAKE_CXX_COMPILER} -DPREFIXES=${prefixes} -DGENERATOR=${CMAKE_GENERATOR}
                   -DMAKE=${CMAKE_MAKE_PROGRAM} -DDEPS=${LOCKSTEP_DEPS} -DPYTHON=${python}
                   -P ${CMAKE_CURRENT_SOURCE_DIR}/route.cmake)
  set_tests_properties("a copied example builds and runs: ${route}" PROPERTIES LABELS extra-install TIMEOUT 900 COST 100)
  if(route IN_LIST long_routes)
    set_property(TEST "a copied example builds and runs: ${route}" APPEND PROPERTY LABELS long)
  endif()
endforeach()

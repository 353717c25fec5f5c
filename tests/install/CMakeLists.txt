# Each way of getting the library builds and runs an example that was copied out of the tree.
foreach(route moved_prefix archive fetch_content subdirectory plan_without_libtorch)
  string(REPLACE ";" "|" prefixes "${CMAKE_PREFIX_PATH}")
  add_test(NAME "a copied example builds and runs: ${route}"
           COMMAND ${CMAKE_COMMAND} -DROUTE=${route} -DSOURCE=${PROJECT_SOURCE_DIR} -DBUILD=${PROJECT_BINARY_DIR}
                   -DCOMPILER=${CMAKE_CXX_COMPILER} -DPREFIXES=${prefixes} -DGENERATOR=${CMAKE_GENERATOR}
                   -DMAKE=${CMAKE_MAKE_PROGRAM} -DDEPS=${LOCKSTEP_DEPS} -P ${CMAKE_CURRENT_SOURCE_DIR}/route.cmake)
  set_tests_properties("a copied example builds and runs: ${route}" PROPERTIES LABELS install TIMEOUT 900 COST 100)
endforeach()

# Each line of headers.txt becomes a header-only unit that includes the path and names all that it must give.
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS headers.txt)
file(STRINGS headers.txt lines REGEX "^[a-z]")
foreach(line IN LISTS lines)
  string(REGEX MATCH "^([a-z0-9]+) ([^:]+): ?(.*)" _ "${line}")
  set(needs ${CMAKE_MATCH_1})
  set(paths ${CMAKE_MATCH_2})
  string(REGEX REPLACE "([^ ]+) ?" "using lockstep::\\1;\n" uses "${CMAKE_MATCH_3}")
  string(REGEX REPLACE "([^ ]+) ?" "#include <lockstep/\\1>\n" includes "${paths}")
  string(REGEX MATCH "^[^ ]+" unit "${paths}")
  string(MAKE_C_IDENTIFIER ${unit} unit)
  set(source ${CMAKE_CURRENT_BINARY_DIR}/released_headers/${unit}.cpp)
  file(CONFIGURE OUTPUT ${source} CONTENT "@includes@@uses@" @ONLY)
  list(APPEND ${needs}_units ${source})
  if(NOT paths MATCHES " ") # That unit has compiled the header alone, so CMake's own check need not.
    set_source_files_properties(${PROJECT_SOURCE_DIR}/include/lockstep/${paths} DIRECTORY ${PROJECT_SOURCE_DIR}
                                PROPERTIES SKIP_LINTING ON)
  endif()
endforeach()

add_library(released_plain_headers OBJECT ${plain_units})
target_link_libraries(released_plain_headers PRIVATE lockstep::lockstep)

# Linking the units together shows a definition that is not inline. `./run test-headers` compiles each alone, which
# takes minutes; `./run lint` compiles them in two batches.
file(CONFIGURE OUTPUT released_headers/main.cpp CONTENT "int main() {}\n")
foreach(target released_headers released_headers_batched)
  add_executable(${target} EXCLUDE_FROM_ALL ${CMAKE_CURRENT_BINARY_DIR}/released_headers/main.cpp ${torch_units}
                 $<$<BOOL:${HDF5_FOUND}>:${hdf5_units}>)
  target_link_libraries(${target} PRIVATE released_plain_headers lockstep::lockstep CLI11::CLI11
                        $<TARGET_NAME_IF_EXISTS:HighFive::HighFive>)
endforeach()
set_target_properties(released_headers_batched PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 15)
foreach(target released_plain_headers released_headers released_headers_batched)
  target_compile_options(${target} PRIVATE -O0 -ULOCKSTEP_COMPILED)
endforeach()

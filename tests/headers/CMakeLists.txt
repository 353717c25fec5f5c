# `./run test-headers` compiles each public header alone, header-only. Linking the units shows a definition that is
# not inline.
set(include_dir ${PROJECT_SOURCE_DIR}/include)
file(GLOB headers CONFIGURE_DEPENDS RELATIVE ${include_dir} ${include_dir}/lockstep/*.hpp ${include_dir}/lockstep/*/*.hpp)
list(FILTER headers EXCLUDE REGEX "_inl.hpp$")
file(CONFIGURE OUTPUT main.cpp CONTENT "int main() {}\n")
add_executable(headers_alone EXCLUDE_FROM_ALL ${CMAKE_CURRENT_BINARY_DIR}/main.cpp)
foreach(header IN LISTS headers)
  string(MAKE_C_IDENTIFIER ${header} unit)
  file(CONFIGURE OUTPUT ${unit}.cpp CONTENT "#include <@header@>\n" @ONLY)
  target_sources(headers_alone PRIVATE ${CMAKE_CURRENT_BINARY_DIR}/${unit}.cpp)
endforeach()
target_link_libraries(headers_alone PRIVATE lockstep::lockstep CLI11::CLI11 $<TARGET_NAME_IF_EXISTS:HighFive::HighFive>
                      $<TARGET_NAME_IF_EXISTS:MPI::MPI_CXX>)

# It is left out of the compile commands, which the linter reads.
add_executable(mistakes EXCLUDE_FROM_ALL mistakes.cpp)
target_link_libraries(mistakes PRIVATE lockstep::compiled)
lockstep_reuse_precompiled(mistakes)
set_target_properties(mistakes PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
set(name "a wrong dataset or an object that cannot be saved gets a sentence from the compiler")
add_test(NAME ${name} COMMAND ${CMAKE_COMMAND} --build ${PROJECT_BINARY_DIR} --target mistakes)
set(sentences "lockstep batches" "a tensor is no dataset" "this is no dataset" "this type cannot be saved"
              "a const object" "an optimizer is saved")
list(JOIN sentences ".*failed[^\n]*" sentences)
set_tests_properties(${name} PROPERTIES PASS_REGULAR_EXPRESSION "failed[^\n]*${sentences}" LABELS extra TIMEOUT 300)

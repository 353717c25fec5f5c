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

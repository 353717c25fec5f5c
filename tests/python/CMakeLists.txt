# An export takes most of a minute, so the tests share those that a fixture makes.
set(exported ${CMAKE_CURRENT_BINARY_DIR}/exported)
cmake_path(APPEND LOCKSTEP_PEERS python3 OUTPUT_VARIABLE python)
set(settings TIMEOUT 900 LABELS extra-python ENVIRONMENT_MODIFICATION PYTHONPATH=path_list_prepend:${PROJECT_SOURCE_DIR}/python)

foreach(model transformer convnet mixed line scripted)
  add_test(NAME python.export_${model}
           COMMAND ${python} -B ${CMAKE_CURRENT_SOURCE_DIR}/models.py export ${model} ${exported}/${model})
  set_tests_properties(python.export_${model} PROPERTIES ${settings} FIXTURES_SETUP exported)
endforeach()
foreach(test exporter idioms patches tuning architectures)
  add_test(NAME python.${test} COMMAND ${python} -B ${CMAKE_CURRENT_SOURCE_DIR}/${test}_test.py)
  set_tests_properties(python.${test} PROPERTIES ${settings})
endforeach()
# It is the longest test, so it starts first.
set_tests_properties(python.architectures PROPERTIES COST 1000 TIMEOUT 1800)

add_executable(train_exported EXCLUDE_FROM_ALL train_exported.cpp)
target_link_libraries(train_exported PRIVATE lockstep::compiled)
lockstep_reuse_precompiled(train_exported)

add_executable(python_test ../support/main.cpp compiled_model_test.cpp padded_rows_test.cpp script_model_test.cpp
               ../examples/python_model_test.cpp)
set_target_properties(python_test PROPERTIES UNITY_BUILD ON)
target_link_libraries(python_test PRIVATE test_support)
target_compile_definitions(python_test PRIVATE EXPORTED_DIR="${exported}")
lockstep_use_torch(python_test)

catch_discover_tests(python_test DISCOVERY_MODE PRE_TEST PROPERTIES ${settings} FIXTURES_REQUIRED exported)

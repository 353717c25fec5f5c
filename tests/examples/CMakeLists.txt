lockstep_add_test_program(examples_test components_test.cpp docs_test.cpp training_test.cpp tutorial_test.cpp)
target_link_libraries(examples_test PRIVATE Catch2::Catch2WithMain)
lockstep_discover_tests(examples_test)

if(NOT LOCKSTEP_QUICK)
  lockstep_add_test_program(extra_examples_test cluster_test.cpp data_test.cpp hosts_test.cpp restarts_test.cpp)
  target_link_libraries(extra_examples_test PRIVATE Catch2::Catch2WithMain)
  lockstep_discover_tests(extra_examples_test LABELS extra)
endif()

find_package(GTest REQUIRED)
include(GoogleTest)

file(GLOB test_sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(latentia_tests ${test_sources})
target_link_libraries(latentia_tests PRIVATE latentia_internal latentia::latentia GTest::gtest_main)
gtest_discover_tests(latentia_tests DISCOVERY_MODE PRE_TEST)

# These reach into the CUDA back end, which the library does not export. They need no GPU.
if(LATENTIA_WITH_CUDA)
  file(GLOB cuda_test_sources CONFIGURE_DEPENDS cuda/*_test.cpp)
  add_executable(latentia_cuda_tests ${cuda_test_sources})
  latentia_link_implementation(latentia_cuda_tests)
  target_link_libraries(latentia_cuda_tests PRIVATE GTest::gtest_main)
  gtest_discover_tests(latentia_cuda_tests DISCOVERY_MODE PRE_TEST)

  # The linker sends this one's CUDA calls to simulated GPUs.
  add_executable(latentia_simulated_tests simulated/calls.cpp simulated/gpus.cpp simulated/launches_test.cpp
                                          simulated/planner_test.cpp)
  latentia_link_implementation(latentia_simulated_tests)
  target_include_directories(latentia_simulated_tests PRIVATE .)
  target_link_libraries(latentia_simulated_tests PRIVATE GTest::gtest_main)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS simulated/gpus.cpp)
  file(STRINGS simulated/gpus.cpp simulated REGEX "^SIMULATED")
  list(TRANSFORM simulated REPLACE "^SIMULATED\\(([A-Za-z]+)\\).*" "LINKER:--wrap=\\1")
  target_link_options(latentia_simulated_tests PRIVATE ${simulated})
  gtest_discover_tests(latentia_simulated_tests DISCOVERY_MODE PRE_TEST)
endif()

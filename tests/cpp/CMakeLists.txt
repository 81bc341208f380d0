find_package(GTest REQUIRED)
include(GoogleTest)

file(GLOB test_sources CONFIGURE_DEPENDS *_test.cpp)
add_executable(latentia_tests ${test_sources})
target_link_libraries(latentia_tests PRIVATE latentia_internal latentia::latentia GTest::gtest_main)
gtest_discover_tests(latentia_tests DISCOVERY_MODE PRE_TEST)

cmake_minimum_required(VERSION 3.25)
project(latentia_example LANGUAGES CXX)

find_package(latentia 0.1 REQUIRED)

add_executable(decode decode.cpp)
target_link_libraries(decode PRIVATE latentia::latentia)

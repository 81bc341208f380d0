cmake_minimum_required(VERSION 3.25)
project(latentia VERSION 0.4.0 LANGUAGES CXX)

set(LATENTIA_CUDA AUTO CACHE STRING "Build the GPU kernels: ON, OFF, or AUTO for when nvcc is found")
set(LATENTIA_SINK_MODES "none,both" CACHE STRING "Sink modes of the GPU's attention kernels: none, tokens, logits, both")
set(LATENTIA_IMITATE "" CACHE STRING "For tests on Hopper: the compute capability of a GPU to stand in for, such as 86")
option(LATENTIA_PYTHON "Build the library that the Python package loads" OFF)
option(LATENTIA_TESTS "Build the C++ tests" OFF)
option(LATENTIA_WERROR "Fail on compiler warnings, and on register spills in a GPU kernel" OFF)
option(LATENTIA_SANITIZE "Check the host's code with AddressSanitizer and UndefinedBehaviorSanitizer" OFF)

if(NOT CMAKE_BUILD_TYPE AND PROJECT_IS_TOP_LEVEL)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
foreach(language CXX CUDA)
  set(CMAKE_${language}_STANDARD 20)
  set(CMAKE_${language}_EXTENSIONS OFF)
  set(CMAKE_${language}_VISIBILITY_PRESET hidden)
endforeach()

include(cmake/Headers.cmake)
include(cmake/Cuda.cmake)
latentia_find_headers(LATENTIA_DLPACK_INCLUDE_DIR dlpack/dlpack.h apache-tvm-ffi tvm_ffi include)

# What every source of the project is compiled with.
add_library(latentia_internal INTERFACE)
target_compile_features(latentia_internal INTERFACE cxx_std_20)
target_include_directories(latentia_internal INTERFACE src include)
target_include_directories(latentia_internal SYSTEM INTERFACE "${LATENTIA_DLPACK_INCLUDE_DIR}")
target_compile_options(latentia_internal INTERFACE
  "$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra;-Wno-missing-field-initializers;$<$<BOOL:${LATENTIA_WERROR}>:-Werror>>")
if(LATENTIA_SANITIZE)
  set(sanitizers -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all)
  # With these checks GCC warns falsely within <regex>.
  target_compile_options(latentia_internal INTERFACE
    "$<$<COMPILE_LANGUAGE:CXX>:${sanitizers};-O1;-g1;-Wno-maybe-uninitialized>")
  target_link_options(latentia_internal INTERFACE ${sanitizers})
endif()

add_subdirectory(src/cpu)
if(LATENTIA_WITH_CUDA)
  latentia_find_headers(LATENTIA_CUTLASS_INCLUDE_DIR cute/tensor.hpp nvidia-cutlass cutlass_library source/include)
  add_subdirectory(src/cuda)
endif()
add_subdirectory(src/runtime)

# The C++ library and Python's are each self-contained, and share these objects.
function(latentia_link_implementation target)
  target_link_libraries(${target} PRIVATE latentia_internal latentia_runtime latentia_cpu)
  if(LATENTIA_WITH_CUDA)
    target_link_libraries(${target} PRIVATE latentia_cuda)
  endif()
  # Keeps our static CUDA runtime apart from any other in the process.
  target_link_options(${target} PRIVATE LINKER:--exclude-libs,ALL)
  set_target_properties(${target} PROPERTIES LINKER_LANGUAGE CXX CUDA_RUNTIME_LIBRARY Static)
endfunction()

add_library(latentia SHARED)
add_library(latentia::latentia ALIAS latentia)
latentia_link_implementation(latentia)
target_compile_features(latentia PUBLIC cxx_std_20)
target_include_directories(latentia PUBLIC
  "$<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>" "$<BUILD_INTERFACE:${LATENTIA_DLPACK_INCLUDE_DIR}>")
set_target_properties(latentia PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION ${PROJECT_VERSION_MAJOR}.${PROJECT_VERSION_MINOR})
include(cmake/Install.cmake)

if(LATENTIA_PYTHON)
  add_subdirectory(src/bindings)
endif()
if(LATENTIA_TESTS)
  enable_testing()
  add_subdirectory(tests/cpp)
endif()

list(APPEND host_sources matmul/kernels.cpp)
list(APPEND portable_sources matmul/convert.cu)
include(matmul/mma/Sources.cmake)

list(APPEND host_sources matmul/hopper/division.cpp matmul/hopper/kernels.cpp)
# One source for each of kQ8Configs.
foreach(index RANGE 5)
  configure_file(matmul/hopper/instance.cu.in matmul/hopper_${index}.cu @ONLY)
  list(APPEND hopper_sources ${CMAKE_CURRENT_BINARY_DIR}/matmul/hopper_${index}.cu)
endforeach()

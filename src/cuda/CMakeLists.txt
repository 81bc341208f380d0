# Each folder's Sources.cmake adds to these lists. The first has host code, and kernels that set their own architectures.
set(host_sources device.cpp mla/kernels.cpp mla/layout.cpp mla/refusals.cpp tile/key_source.cpp tile/tensor_map.cpp)
# These use wgmma, which exists on sm_90a alone.
set(hopper_sources
    mla/instances/rows16.cu
    mla/instances/rows16_coded.cu
    mla/instances/rows16_fp8.cu
    mla/instances/rows32.cu
    mla/instances/rows32_coded.cu
    mla/instances/rows32_fp8.cu
    mla/instances/rows64.cu
    mla/instances/rows64_coded.cu
    mla/instances/rows64_fp8.cu
    mla/instances/rows64_paired.cu
    mla/instances/sparse_rows16.cu
    mla/instances/sparse_rows16_fp8.cu
    mla/instances/sparse_rows32.cu
    mla/instances/sparse_rows32_fp8.cu
    mla/instances/sparse_rows64.cu
    mla/instances/sparse_rows64_fp8.cu)
# These run on any GPU from Turing on.
set(portable_sources cache/append_kv.cu cache/slot_copy.cu merge/parts.cu merge/splits.cu)
include(attention/Sources.cmake)
include(dual/Sources.cmake)
include(matmul/Sources.cmake)
include(mla/mma/Sources.cmake)

add_library(latentia_cuda OBJECT ${host_sources} ${hopper_sources} ${portable_sources})
# ptxas may spill registers that a wgmma is still reading, so a spill in these would be a wrong result.
set_property(SOURCE ${hopper_sources} attention/every_sink_mode.cu
             APPEND PROPERTY COMPILE_OPTIONS -gencode=arch=compute_90a,code=sm_90a -Xptxas=--warning-as-error)
set_property(SOURCE ${portable_sources}
             APPEND PROPERTY COMPILE_OPTIONS -gencode=arch=compute_90,code=sm_90 -gencode=arch=compute_75,code=compute_75)
# Turing's PTX has to emulate the comparisons of bf16 pairs.
set_property(SOURCE cache/slot_copy.cu APPEND PROPERTY COMPILE_OPTIONS -gencode=arch=compute_80,code=compute_80)
if(LATENTIA_IMITATE)
  include(${PROJECT_SOURCE_DIR}/cmake/Imitate.cmake)
  latentia_imitate(${LATENTIA_IMITATE} ${host_sources} ${portable_sources})
endif()

# Fused multiply-adds are written out, so that two kernels that run the same merge give the same bits.
set(cuda_options --expt-relaxed-constexpr --fmad=false
                 -Xptxas=--warn-on-spills,--warn-on-local-memory-usage)
if(LATENTIA_WERROR)
  list(APPEND cuda_options --Werror=all-warnings -Xptxas=--warning-as-error)
endif()

set(cuda_targets latentia_cuda)
if(LATENTIA_TESTS)
  add_library(latentia_every_sink_mode OBJECT attention/every_sink_mode.cu)
  list(APPEND cuda_targets latentia_every_sink_mode)
endif()
foreach(target IN LISTS cuda_targets)
  set_target_properties(${target} PROPERTIES CUDA_ARCHITECTURES OFF)
  target_link_libraries(${target} PUBLIC latentia_internal CUDA::cudart_static)
  target_include_directories(${target} SYSTEM PRIVATE ${LATENTIA_CUTLASS_INCLUDE_DIR})
  target_compile_definitions(${target} PRIVATE CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED)
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_options}>")
endforeach()

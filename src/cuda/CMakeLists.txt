# The Hopper kernels use wgmma, which exists on sm_90a alone.
set(hopper_sources
    merge/splits.cu
    mla/instances/rows16.cu
    mla/instances/rows32.cu
    mla/instances/rows64.cu
    mla/instances/rows64_paired.cu
    mla/instances/sparse_rows16.cu
    mla/instances/sparse_rows16_fp8.cu
    mla/instances/sparse_rows32.cu
    mla/instances/sparse_rows32_fp8.cu
    mla/instances/sparse_rows64.cu
    mla/instances/sparse_rows64_fp8.cu)
add_library(
  latentia_cuda OBJECT
  ${hopper_sources}
  attention/kernels.cpp
  cache/append_kv.cu
  cache/slot_copy.cu
  device.cpp
  merge/parts.cu
  mla/kernels.cpp
  mla/layout.cpp
  mla/refusals.cpp
  tile/key_source.cpp)
set_target_properties(latentia_cuda PROPERTIES CUDA_ARCHITECTURES OFF)
set_source_files_properties(${hopper_sources} PROPERTIES COMPILE_OPTIONS -gencode=arch=compute_90a,code=sm_90a)
# These run on any GPU from Turing on.
set_source_files_properties(
  cache/append_kv.cu cache/slot_copy.cu merge/parts.cu
  PROPERTIES COMPILE_OPTIONS "-gencode=arch=compute_90,code=sm_90;-gencode=arch=compute_75,code=compute_75")

target_link_libraries(latentia_cuda PUBLIC latentia_internal CUDA::cudart_static)
target_include_directories(latentia_cuda SYSTEM PRIVATE ${LATENTIA_CUTLASS_INCLUDE_DIR})
target_compile_definitions(latentia_cuda PRIVATE CUTE_SM90_EXTENDED_MMA_SHAPES_ENABLED)

# Fused multiply-adds are written out, so that two kernels that run the same merge give the same bits.
set(cuda_options --expt-relaxed-constexpr --fmad=false
                 -Xptxas=--warn-on-spills,--warn-on-local-memory-usage)
if(LATENTIA_WERROR)
  list(APPEND cuda_options --Werror=all-warnings -Xptxas=--warning-as-error)
endif()
target_compile_options(latentia_cuda PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${cuda_options}>")

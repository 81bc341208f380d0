include(attention/Instances.cmake)

# The Hopper kernels use wgmma, which exists on sm_90a alone.
set(hopper_sources
    ${attention_instances}
    attention/reset_queue.cu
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
  attention/plan.cpp
  cache/append_kv.cu
  cache/slot_copy.cu
  device.cpp
  merge/parts.cu
  mla/kernels.cpp
  mla/layout.cpp
  mla/refusals.cpp
  tile/key_source.cpp
  tile/tensor_map.cpp)
set_source_files_properties(${hopper_sources} attention/every_sink_mode.cu
                            PROPERTIES COMPILE_OPTIONS -gencode=arch=compute_90a,code=sm_90a)
# ptxas may spill registers that a wgmma is still reading, so a spill here would be a wrong result.
set_property(SOURCE ${attention_instances} APPEND PROPERTY COMPILE_OPTIONS -Xptxas=--warning-as-error)
set_source_files_properties(attention/kernels.cpp
                            PROPERTIES COMPILE_DEFINITIONS "LATENTIA_SINK_MODES=${sink_mode_constants}")
# These run on any GPU from Turing on.
set_source_files_properties(
  cache/append_kv.cu cache/slot_copy.cu merge/parts.cu
  PROPERTIES COMPILE_OPTIONS "-gencode=arch=compute_90,code=sm_90;-gencode=arch=compute_75,code=compute_75")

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

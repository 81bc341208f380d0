# The attention kernels have a source for each family and sink mode.
set(constant_of_none kNone)
set(constant_of_tokens kTokens)
set(constant_of_logits kLogits)
set(constant_of_both kBoth)

string(REGEX MATCHALL "[^,; ]+" sink_modes "${LATENTIA_SINK_MODES}")
list(REMOVE_DUPLICATES sink_modes)
if(NOT sink_modes MATCHES "^((none|tokens|logits|both)(;|$))+$")
  message(FATAL_ERROR
    "LATENTIA_SINK_MODES is '${LATENTIA_SINK_MODES}'; it must list some of none, tokens, logits and both.")
endif()

foreach(name IN LISTS sink_modes)
  set(mode ${constant_of_${name}})
  list(APPEND sink_mode_constants ${mode})
  foreach(family Full Window General Decode Sliding Chunk)
    set(kernel hopper_kernel.cuh)
    if(family STREQUAL Sliding)
      set(kernel sliding/kernel.cuh)
    endif()
    string(TOLOWER "${family}_sinks_${name}.cu" file)
    configure_file(attention/instance.cu.in attention/${file} @ONLY)
    list(APPEND attention_instances ${CMAKE_CURRENT_BINARY_DIR}/attention/${file})
  endforeach()
  configure_file(attention/mma/instance.cu.in attention/mma_sinks_${name}.cu @ONLY)
  list(APPEND mma_attention_instances ${CMAKE_CURRENT_BINARY_DIR}/attention/mma_sinks_${name}.cu)
endforeach()
list(JOIN sink_mode_constants "," sink_mode_constants)

list(APPEND host_sources attention/kernels.cpp attention/plan.cpp attention/mma/plan.cpp)
list(APPEND hopper_sources ${attention_instances} attention/reset_queue.cu)
list(APPEND portable_sources ${mma_attention_instances})
# bf16 and cp.async need PTX for Ampere, which the driver prefers to Turing's wherever it can run.
set_property(SOURCE ${mma_attention_instances} APPEND PROPERTY COMPILE_OPTIONS -gencode=arch=compute_80,code=compute_80)
set_source_files_properties(attention/kernels.cpp
                            PROPERTIES COMPILE_DEFINITIONS "LATENTIA_SINK_MODES=${sink_mode_constants}")
# By default ptxas spills a predicate of the loader in these.
set_property(SOURCE ${CMAKE_CURRENT_BINARY_DIR}/attention/chunk_sinks_tokens.cu
                    ${CMAKE_CURRENT_BINARY_DIR}/attention/chunk_sinks_both.cu
             APPEND PROPERTY COMPILE_OPTIONS -Xptxas=--register-usage-level=2)

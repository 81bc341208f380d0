# Sets attention_instances, a source for each family and sink mode, and sink_mode_constants for kernels.cpp.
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
  foreach(family Full Window General Decode)
    string(TOLOWER "${family}_sinks_${name}.cu" file)
    configure_file(attention/instance.cu.in attention/${file} @ONLY)
    list(APPEND attention_instances ${CMAKE_CURRENT_BINARY_DIR}/attention/${file})
  endforeach()
endforeach()
list(JOIN sink_mode_constants "," sink_mode_constants)

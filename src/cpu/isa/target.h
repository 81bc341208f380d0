// Compiles a stretch of code for one instruction set, in a namespace of that set's own.
//
// With a flag such as -mavx2, the linker could hand a file's copy of any shared inline function to a processor that
// cannot run it. So the wider instructions are allowed only between these two macros, never around an #include.
// A source file first defines LATENTIA_ISA, the namespace, and LATENTIA_FEATURES, if it needs any.
#pragma once

#define LATENTIA_PRAGMA_TEXT(text) _Pragma(#text)
#define LATENTIA_PRAGMA(text) LATENTIA_PRAGMA_TEXT(text)

#if !defined(LATENTIA_FEATURES)
#define LATENTIA_BEGIN_TARGET
#define LATENTIA_END_TARGET
#elif defined(__clang__)
#define LATENTIA_BEGIN_TARGET \
  LATENTIA_PRAGMA(clang attribute push(__attribute__((target(LATENTIA_FEATURES))), apply_to = function))
#define LATENTIA_END_TARGET LATENTIA_PRAGMA(clang attribute pop)
#else
#define LATENTIA_BEGIN_TARGET LATENTIA_PRAGMA(GCC push_options) LATENTIA_PRAGMA(GCC target(LATENTIA_FEATURES))
#define LATENTIA_END_TARGET LATENTIA_PRAGMA(GCC pop_options)
#endif

// An array of vectors stays in registers only if the loops over it are unrolled.
#define LATENTIA_UNROLL LATENTIA_PRAGMA(GCC unroll 32)

// Every routine, for the instruction set whose primitives came before this header.
#pragma once

#include "cpu/routines.h"
#include "cpu/simd/formats.h"
#include "cpu/simd/products.h"
#include "cpu/simd/softmax.h"

namespace latentia::cpu::LATENTIA_ISA {

inline constexpr Routines kRoutines{
    .widen = widen, .narrow = narrow, .blend = blend, .score = score, .weigh = weigh, .accumulate = accumulate};

}  // namespace latentia::cpu::LATENTIA_ISA

// Every routine, for the instruction set whose primitives came before this header.
#pragma once

#include <algorithm>
#include <cstddef>

#include "cpu/routines.h"
#include "cpu/simd/formats.h"
#include "cpu/simd/fp8.h"
#include "cpu/simd/products.h"
#include "cpu/simd/softmax.h"

namespace latentia::cpu::LATENTIA_ISA {

inline constexpr Routines kRoutines{
    .widen = widen,
    .narrow = narrow,
    .blend = blend,
    .decode = decode,
    .encode = encode,
    .blocking = kBlocking,
    .packed_floats = [](int, int, int) { return std::size_t{0}; },
    .open = [](const RowBlock& block) { std::fill_n(block.sums, block.rows * block.latent_width, 0.0F); },
    .score = score,
    .weigh = weigh<kTileKeys>,
    .accumulate = accumulate,
    .close = [](const RowBlock&) {}};

}  // namespace latentia::cpu::LATENTIA_ISA

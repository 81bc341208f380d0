// Every routine, for the instruction set whose primitives came before this header.
#pragma once

#include <cstddef>

#include "cpu/routines.h"
#include "cpu/simd/formats.h"
#include "cpu/simd/fp8.h"
#include "cpu/simd/logits.h"
#include "cpu/simd/many_rows.h"
#include "cpu/simd/products.h"
#include "cpu/simd/softmax.h"
#include "cpu/simd/uniform.h"

namespace latentia::cpu::LATENTIA_ISA {

// `Operands` are those of keys that have the queries' dtype.
template <class Operands>
constexpr StepChoice steps_with(Steps::Product score_few_rows, Steps::Product accumulate_any_rows) {
  return {.few_rows = {.rows_in_lanes = false,
                       .packed_floats = [](int, Widths) { return std::size_t{0}; },
                       .open = [](const RowBlock&) {},
                       .score = score_few_rows,
                       .weigh = weigh<kTileKeys>,
                       .accumulate = accumulate_any_rows,
                       .close = [](const RowBlock&) {}},
          .many_rows = {.rows_in_lanes = true,
                        .packed_floats = many_rows::packed_floats,
                        .open = many_rows::open<Operands>,
                        .score = many_rows::score<Operands>,
                        .weigh = many_rows::weigh,
                        .accumulate = accumulate_any_rows,
                        .close = many_rows::close}};
}

inline constexpr Routines kRoutines{.widen = widen,
                                    .narrow = narrow,
                                    .blend = blend,
                                    .finish = finish,
                                    .decode_e4m3 = decode_e4m3,
                                    .quantize = quantize,
                                    .decode = decode,
                                    .encode = encode,
                                    .decode_uniform = decode_uniform,
                                    .encode_integers = encode_integers,
                                    .cap = cap,
                                    .slope = slope,
                                    .add_bias = add_bias,
                                    .mask = mask,
                                    .blocking = kBlocking,
                                    .fp32 = steps_with<WidenedOperands<Fp32>>(score, accumulate)};

}  // namespace latentia::cpu::LATENTIA_ISA

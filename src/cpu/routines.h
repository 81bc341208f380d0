// The vectorised steps that each instruction set supplies. All other CPU code is compiled once, for any processor.
#pragma once

#include <cstddef>

#include "core/arrays.h"
#include "core/softmax.h"
#include "cpu/prefetch.h"
#include "cpu/tile.h"

namespace latentia::cpu {

struct Routines {
  using Product = void (*)(const RowBlock&, const KeyTile&, core::Dtype keys, Lines ahead);

  // These three take any count and alignment. `narrow` multiplies by the factor first; `blend` leaves its result in a.
  void (*widen)(const std::byte* source, core::Dtype, int count, float* target);
  void (*narrow)(const float* source, float factor, int count, core::Dtype, std::byte* target);
  void (*blend)(const core::Merged&, float* a, const float* b, int count);

  Product score;                   // scores = scale * queries . keys
  void (*weigh)(const RowBlock&);  // turns scores into weights, and updates states and decays
  Product accumulate;              // sums = decays * sums + scores . values
  Product score_bf16 = nullptr;    // `score` for bf16 queries and keys, on a processor that multiplies those directly
};

const Routines& portable_routines();
#ifdef __x86_64__
const Routines& avx2_routines();
const Routines& avx512_routines();
const Routines& avx512_bf16_routines();
#endif

// Those of the widest instruction set that this processor has.
const Routines& widest_routines();

}  // namespace latentia::cpu

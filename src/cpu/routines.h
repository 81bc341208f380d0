// The vectorised steps that each instruction set supplies. All other CPU code is compiled once, for any processor.
#pragma once

#include <cstddef>

#include "core/arrays.h"
#include "core/paging.h"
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

  // One token's latent values in an FP8 cache. `decode` gives code * scale in fp32, rounded to the dtype.
  void (*decode)(const core::PagedCache&, core::KeyPlace, core::Dtype, std::byte* target);
  void (*encode)(const float* values, const core::PagedCache&, core::KeyPlace);

  Blocking blocking;
  std::size_t (*packed_floats)(int padded_rows, int latent_width, int rope_width);

  // The steps of a split, in order. Those between `open` and `close` run once for each tile.
  void (*open)(const RowBlock&);      // clears the sums, once the queries are in place
  Product score = nullptr;            // scores = scale * queries . keys
  Product score_bf16 = nullptr;       // replaces `score` for bf16 queries and keys of widths that need no padding
  void (*weigh)(const RowBlock&);     // turns scores into weights, and updates states and decays
  Product accumulate;                 // sums = decays * sums + scores . values
  Product accumulate_bf16 = nullptr;  // goes with score_bf16, and rounds the weights to bf16
  void (*close)(const RowBlock&);     // leaves the sums in RowBlock::sums
};

const Routines& portable_routines();
#ifdef __x86_64__
const Routines& avx2_routines();
const Routines& avx512_routines();
const Routines& avx512_bf16_routines();
const Routines& amx_routines();  // has the bf16 products alone
#endif

// Those of the widest instruction set that this processor has.
const Routines& widest_routines();

}  // namespace latentia::cpu

// The vectorised steps that each instruction set supplies. All other CPU code is compiled once, for any processor.
#pragma once

#include <cstddef>
#include <optional>

#include "core/arrays.h"
#include "core/paging.h"
#include "core/softmax.h"
#include "cpu/prefetch.h"
#include "cpu/tile.h"

namespace latentia::cpu {

// The steps of a split, in order. Those between `open` and `close` run once for each tile.
struct Steps {
  using Product = void (*)(const RowBlock&, const KeyTile&, core::Dtype stored, Lines ahead);

  // Whether the scores are [keys, block_rows] rather than [rows, tile_keys]. Keys must then have the queries' dtype.
  bool rows_in_lanes;
  std::size_t (*packed_floats)(int padded_rows, Widths);

  void (*open)(const RowBlock&);             // starts a split, once the queries are in place
  Product score;                             // scores = scale * queries . keys
  void (*weigh)(const RowBlock&, int keys);  // turns scores into weights, and updates the softmax and the decays
  Product accumulate;                        // sums = decays * sums + scores . values
  void (*close)(const RowBlock&);            // leaves the results in RowBlock::states and RowBlock::sums
};

struct StepChoice {
  Steps few_rows;
  Steps many_rows;
};

struct Routines {
  // These take any count and alignment. `narrow` multiplies by the factor first; `blend` leaves its result in a.
  void (*widen)(const std::byte* source, core::Dtype, int count, float* target);
  void (*narrow)(const float* source, float factor, int count, core::Dtype, std::byte* target);
  void (*blend)(const core::Merged&, float* a, const float* b, int count);
  // Right only for rows whose peak is finite, whose mass is a normal number and whose sink logit is finite or -inf.
  void (*finish)(FinishedRows&, bool sink_in_lse);
  // Writes zeros after the last value, up to a multiple of kWidthMultiple at most.
  void (*decode_e4m3)(const std::byte* codes, int count, core::Dtype, std::byte* target);
  void (*quantize)(const float* values, int count, float scale, std::byte* codes);  // as core::quantize

  // One token's latent values in an FP8 cache. `decode` gives code * scale in fp32, rounded to the dtype.
  void (*decode)(const core::PagedCache&, core::KeyPlace, core::Dtype, std::byte* target);
  void (*encode)(const float* values, const core::PagedCache&, core::KeyPlace);
  // The same for either part of a token in a uniform format.
  void (*decode_uniform)(const core::PagedCache&, const core::PagedRows& part, core::KeyPlace, core::Dtype,
                         std::byte* target);
  // A token's latent values and then its rotary ones, to int8 or int4.
  void (*encode_integers)(const float* values, const core::PagedCache&, core::KeyPlace);

  // These change a tile's base-2 logits. The bias is [padded rows, stride], in natural-log units.
  void (*cap)(const RowBlock&, const KeyTile&, float limit);
  void (*slope)(const RowBlock&, const KeyTile&, const Alibi&);
  void (*add_bias)(const RowBlock&, const KeyTile&, const float* bias, std::ptrdiff_t stride);
  void (*mask)(const RowBlock&, const KeyTile&, core::Range keys, const VisibleRanges&);

  Blocking blocking;
  std::optional<StepChoice> fp32;                 // fp32 queries, against keys and values of any dtype
  std::optional<StepChoice> bf16 = std::nullopt;  // all three are bf16, and the weights may be rounded to it
};

const Routines& portable_routines();
#ifdef __x86_64__
const Routines& avx2_routines();
const Routines& avx512_routines();
const Routines& avx512_bf16_routines();
const Routines& amx_routines();  // has the bf16 steps alone
#endif

// Those of the widest instruction set that this processor has.
const Routines& widest_routines();
// The same, with the bf16 steps where they are faster than the fp32 ones.
const Routines& fastest_vector_routines();

}  // namespace latentia::cpu

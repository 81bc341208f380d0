// The mask of a sliding step. Only the boxes at its two ends have hidden keys.
#pragma once

#include <cstdint>

#include "cuda/attention/tile_logits.cuh"

namespace latentia::gpu::sliding {

// Keys are counted in columns, from the start of the step's first tile.
struct StepMask {
  struct Columns {
    std::int16_t begin;
    std::int16_t end;

    __device__ __forceinline__ static Columns of(core::Range keys, int origin) {
      const auto column = [&](int key) {
        return static_cast<std::int16_t>(core::clamped(key - origin, 0, kMostTiles * kTileKeys));
      };
      return {column(keys.begin), column(keys.end)};
    }
  };

  struct alignas(8) Row {
    Columns window;
    Columns first_atom;  // which holds the sink tokens, if there are any
  };

  core::Range unmasked;
  Row rows[core::Packing::kRows];

  // A whole warp calls this.
  __device__ __forceinline__ void write(const Walk& walk, int step, int origin, const core::Divisor& heads) {
    const core::Range queries = walk.queries(step);
    core::Range seen_by_all{0, INT32_MAX};
#pragma unroll
    for (int i = 0; i < core::Packing::kRows / kWarpSize; ++i) {
      const int row = i * kWarpSize + lane_index();
      const auto [sinks, keys] = walk.seen_by(min(queries.begin + heads.quotient(row), queries.end - 1));
      const Columns window = Columns::of(keys, origin);
      rows[row] = {window, walk.has_sinks ? Columns::of(sinks, sinks.begin) : window};
      seen_by_all = {max(seen_by_all.begin, window.begin), min(seen_by_all.end, window.end)};
    }
    seen_by_all = {__reduce_max_sync(kAllLanes, seen_by_all.begin), __reduce_min_sync(kAllLanes, seen_by_all.end)};
    if (lane_index() == 0) unmasked = seen_by_all;
  }
};

// A thread's part of that mask for one tile.
template <class Traits>
class Edges {
  using Scores = typename Traits::Scores;
  static constexpr int kBoxKeys = core::kBoxKeys;
  static constexpr int kPerBox = Scores::kPerRow / Traits::kTileBoxes;

 public:
  __device__ __forceinline__ Edges(const StepMask& mask, int tile)
      : unmasked_(warp_uniform(moved(mask.unmasked, tile * kTileKeys))) {
    const int own_column = tile * kTileKeys + Scores::first_column(threadIdx.x);
#pragma unroll
    for (int i = 0; i < Scores::kRows; ++i) {
      const StepMask::Row row = mask.rows[Scores::row(threadIdx.x, i)];
      window_[i] = moved(row.window, own_column);
      first_atom_[i] = moved(Traits::kHasSinkTokens ? row.first_atom : row.window, own_column);
    }
  }

  __device__ __forceinline__ void hide(Scores& scores, bool is_first_tile) const {
    if (is_first_tile) {
      hide_in_box(scores, 0, [&](int i, int column) {
        const core::Range seen = column < kAtomKeys ? first_atom_[i] : window_[i];
        return column < seen.begin | column >= seen.end;
      });
    }
    const int first_box = is_first_tile ? 1 : 0;
#pragma unroll
    for (int box = first_box; box < Traits::kTileBoxes; ++box) {
      if (box * kBoxKeys >= unmasked_.begin) break;
      hide_in_box(scores, box * kPerBox, [&](int i, int column) { return column < window_[i].begin; });
    }
#pragma unroll
    for (int box = Traits::kTileBoxes - 1; box >= first_box; --box) {
      if ((box + 1) * kBoxKeys <= unmasked_.end) break;
      hide_in_box(scores, box * kPerBox, [&](int i, int column) { return column >= window_[i].end; });
    }
  }

 private:
  __device__ __forceinline__ static core::Range moved(auto columns, int origin) {
    return {columns.begin - origin, columns.end - origin};
  }

  core::Range unmasked_;               // from the tile's first column
  core::Range window_[Scores::kRows];  // these two from the thread's first
  core::Range first_atom_[Scores::kRows];
};

}  // namespace latentia::gpu::sliding

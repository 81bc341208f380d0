// Which keys the sliding kernel multiplies as it walks along a request.
//
// A step is the query tokens that fill 64 rows. Its keys are whole tiles that end just past the last key it sees, so a
// window and a step that fit one tile never straddle two. Sink tokens replace the first atom of a step's first tile.
#pragma once

#include "core/jobs.h"

namespace latentia::gpu::sliding {

inline constexpr int kAtomKeys = 8;  // a tile can begin at any multiple of this
inline constexpr int kTileKeys = 144;
inline constexpr int kMostTiles = 3;  // of a step

// The ring that holds the keys is filled and freed in stages.
inline constexpr int kStageKeys = 48;
inline constexpr int kStages = 11;

// For a step that sees `keys` in its window.
LATENTIA_HD constexpr int tiles_for(int keys, bool has_sinks) {
  return core::ceil_div(core::larger(keys, 1) + (has_sinks ? kAtomKeys : 0), kTileKeys);
}

LATENTIA_HD constexpr unsigned stages_for(int keys) { return core::ceil_div<unsigned>(keys, kStageKeys); }

// Positions may lie before a request's keys, and after them.
struct StepKeys {
  int end;
  int tiles;
  int oldest;  // no tile of this step or a later one begins before it

  LATENTIA_HD constexpr int begin() const { return end - tiles * kTileKeys; }
};

struct Walk {
  const core::Mask& mask;
  core::Sequence sequence;
  int step_tokens;
  int most_tiles;
  bool has_sinks;

  LATENTIA_HD constexpr core::Range queries(int step) const {
    return {step * step_tokens, core::smaller((step + 1) * step_tokens, sequence.queries)};
  }

  // Sink tokens count in their own atom, even while the window holds them.
  LATENTIA_HD constexpr core::KeySet seen_by(int query) const {
    core::KeySet seen = mask.visible(sequence, query);
    if (has_sinks) seen.window.begin = core::larger(seen.window.begin, seen.sinks.end);
    return seen;
  }

  LATENTIA_HD constexpr StepKeys keys(int step) const {
    const core::Range seen = mask.visible_to_any(sequence, queries(step)).window;
    const int end = (core::larger(seen.end, sequence.keys.begin) + kAtomKeys - 1) & -kAtomKeys;
    return {.end = end,
            .tiles = tiles_for(end - seen.begin, has_sinks),
            .oldest = core::larger(end - most_tiles * kTileKeys, sequence.keys.begin - kTileKeys - kAtomKeys)};
  }

  // Those that pass through the ring for a run of steps. They begin with a box, and fill a tile at least.
  LATENTIA_HD constexpr core::Range positions(core::Range steps) const {
    return {keys(steps.begin).oldest & -core::kBoxKeys, keys(steps.end - 1).end};
  }
};

}  // namespace latentia::gpu::sliding

// How a team fills its entries in the table of leftovers.
#pragma once

#include "cuda/merge/cut_finder.cuh"
#include "cuda/merge/partials.h"

namespace latentia::gpu {

// Called by one thread of the team, which then records the leftovers.
__device__ __forceinline__ void clear_leftovers(const Partials& partials) {
  for (int side = 0; side < 2; ++side) partials.leftovers()[2 * team_index() + side] = {};
}

// Tells the merge kernel what the team leaves in the slots from first_slot on.
__device__ __forceinline__ void record_leftover(const Partials& partials, const core::Segment& segment,
                                                int first_slot) {
  const core::Unit& unit = segment.unit;
  partials.leftovers()[2 * team_index() + (first_slot > 0)] = {.unit = unit.index,
                                                               .first_slot = static_cast<std::int16_t>(first_slot),
                                                               .unit_leaves = static_cast<std::int16_t>(unit.leaves),
                                                               .leaves = segment.leaves,
                                                               .request = unit.request_index,
                                                               .first_token = unit.request.first_token,
                                                               .rows = unit.rows};
}

}  // namespace latentia::gpu

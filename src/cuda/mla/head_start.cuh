// Starts the flow of keys from memory before a block has found its work, which takes a few microseconds.
//
// An engine calls every layer with the same lengths and workspace. So each team notes there where its work began, and
// the next call asks L2 for those keys at once. A wrong note, or none, costs only that prefetch.
#pragma once

#include "cuda/mla/block.cuh"
#include "cuda/tile/key_tile.cuh"

namespace latentia::gpu {

// Called by one warp of the team.
__device__ __forceinline__ void note_start(const MlaParams& params, const core::Segment& first) {
  const core::Unit& unit = first.unit;
  const core::Range tiles = warp_uniform(first.tiles);
  const core::Range keys{unit.key_tiles.keys(tiles.begin).begin,
                         min(unit.key_tiles.keys(tiles.end - 1).end, unit.keys.window.end)};
  const TeamStart start = tiles.empty() ? TeamStart{} : TeamStart{params.schedule.units, unit.request_index, keys};
  if (cute::elect_one_sync()) params.partials.starts()[team_index()] = start;
  __syncwarp();
}

// Called by one warp of each block. The team's blocks divide the first groups of keys among them.
__device__ __forceinline__ void prefetch_noted_start(const MlaParams& params) {
  constexpr int kGroups = 8;  // more would delay the block's own reads of lengths and pages
  const core::MlaProblem& problem = params.problem;
  if (!params.keys.has_maps || team_index() >= params.schedule.teams) return;
  const TeamStart start = params.partials.starts()[team_index()];
  const int group = lane_index() * gridDim.x + blockIdx.x;
  const unsigned key = static_cast<unsigned>(start.keys.begin) + group * kGroupKeys;
  if (start.units == params.schedule.units && static_cast<unsigned>(start.request) < problem.batch && group < kGroups &&
      key < min(static_cast<unsigned>(start.keys.end), static_cast<unsigned>(problem.page_table.capacity))) {
    prefetch_group(params.keys, problem.page_table.place(start.request, key, params.keys.page_size));
  }
  __syncwarp();
}

}  // namespace latentia::gpu

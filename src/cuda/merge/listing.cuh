// Finds, in the table of leftovers, the parts of a unit that a team shared.
#pragma once

#include "core/fold.h"
#include "cuda/merge/partials.h"
#include "cuda/tile/threads.cuh"

namespace latentia::gpu {

inline constexpr int kMaxMergeWarps = kWarpSize;

struct Listing {
  static constexpr unsigned kNoSlot = 0;  // the table is at that offset

  Leftover own;
  int sharer_count;
  int rank;                               // of this team among the sharers
  int positions;                          // in the tree of core/fold.h
  alignas(16) unsigned slots[kMaxParts];  // their offsets in the workspace, by position
  unsigned sharers[kMaxMergeWarps];       // a bit for each leftover of the unit
  unsigned leaf_bits[kMaxMergeWarps];     // the first leaves of those leftovers, or-ed together

  // Called by the whole block, where thread i brings leftover i, if there is one; the listing is complete after the
  // next barrier. Whatever the table holds, this ends, and writes nothing outside the listing.
  __device__ __forceinline__ void fill(const SplitMerge& merge, const Leftover& leftover, int own_index) {
    const int warp = threadIdx.x / kWarpSize;
    if (threadIdx.x == own_index) own = leftover;
    if (threadIdx.x < kMaxParts) slots[threadIdx.x] = kNoSlot;
    __syncthreads();
    if (is_empty()) return;

    const bool shares = leftover.unit == own.unit;
    const unsigned warp_sharers = __ballot_sync(kAllLanes, shares);
    const unsigned warp_leaf_bits = __reduce_or_sync(kAllLanes, shares ? leftover.leaves.begin : 0);
    if (lane_index() == 0) {
      sharers[warp] = warp_sharers;
      leaf_bits[warp] = warp_leaf_bits;
    }
    __syncthreads();

    const bool has_warp = lane_index() < blockDim.x / kWarpSize;
    const int count = has_warp ? __popc(sharers[lane_index()]) : 0;
    const int total = __reduce_add_sync(kAllLanes, count);
    const int before =
        __reduce_add_sync(kAllLanes, lane_index() < warp ? count : 0) + __popc(warp_sharers & lanes_below());
    // The levels of the tree below every cut are already folded.
    const int folded = __ffs(__reduce_or_sync(kAllLanes, has_warp ? leaf_bits[lane_index()] : 0) | kMaxParts) - 1;
    const int leaves = core::clamped<int>(leftover.unit_leaves, 1, kMaxParts);
    if (threadIdx.x == own_index) {
      sharer_count = total;
      rank = before;
      positions = merge.batch_invariant ? ((leaves - 1) >> folded) + 1 : min(total, kMaxParts);
    }

    unsigned slot = threadIdx.x / 2 * merge.partials.slots_per_team + leftover.first_slot;
    const auto next_slot = [&] { return merge.partials.slot_offset(slot++); };
    if (shares && merge.batch_invariant) {
      for (core::Range rest{max(leftover.leaves.begin, 0), min(leftover.leaves.end, leaves)}; !rest.empty();) {
        slots[rest.begin >> folded] = next_slot();
        rest.begin = core::first_subtree(rest, leaves).end;
      }
    } else if (shares) {
      slots[before % kMaxParts] = next_slot();
    }
    __syncwarp();
  }

  __device__ __forceinline__ bool is_empty() const { return warp_uniform(own.unit) == Leftover::kNone; }
};

}  // namespace latentia::gpu

// Merges the parts of the units that several teams shared.
//
// Every team has its own blocks here, and the blocks of all the teams that shared a unit divide its rows and columns
// among them. So each block reads about one slot's worth, however unevenly the units were split. All warps do the
// same job; __syncthreads only separates listing a unit's parts from reading them. Parts are merged as the binary
// tree of core/fold.h: first within a thread, then across lanes.
#include <cstdlib>

#include "core/fold.h"
#include "cuda/launch.cuh"
#include "cuda/merge/partials.h"
#include "cuda/tile/elements.cuh"
#include "cuda/tile/threads.cuh"

namespace latentia::gpu {
namespace {

#ifdef TRACE  // KNOB
#define TRACE_TIME(i) do { if (threadIdx.x == 0 && blockIdx.y == 0) { long long t; asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(t)); merge.trace[4096 + blockIdx.x * 8 + (i)] = t; } } while (0)  // KNOB
#else  // KNOB
#define TRACE_TIME(i)  // KNOB
#endif  // KNOB
constexpr int kThreads = 2 * kMaxTeams;  // one for each leftover
constexpr int kWarps = kThreads / kWarpSize;
constexpr int kBlock = Partials::kBlock;
constexpr int kRunsInFlight = 4;  // for each thread
static_assert(kRunsInFlight * kWarpSize >= kMaxTeams);
constexpr unsigned kNoSlot = 0;  // the table is at that offset

using Run = Packet<float, kBlock>;  // one row of one block of sums

struct Listing {
  unsigned sharers[kWarps];      // a bit for each leftover of the unit
  unsigned leaf_bits[kWarps];    // the first leaves of those leftovers, or-ed together
  alignas(16) unsigned slots[kMaxTeams];  // their offsets in the workspace, by position in the tree
};

// The unit's parts, and this team's place among those that shared it.
struct Tree {
  int positions;
  int rank;
  int sharers;
};

__device__ Tree list_parts(const SplitMerge& merge, const Leftover& own, int own_index, const Leftover::Part& part,
                           Listing& listing) {
  const bool shares = part.unit == own.part.unit;
  const unsigned sharers = __ballot_sync(kAllLanes, shares);
  const unsigned leaf_bits = __reduce_or_sync(kAllLanes, shares ? part.leaves.begin : 0);
  if (lane_index() == 0) {
    listing.sharers[threadIdx.x / kWarpSize] = sharers;
    listing.leaf_bits[threadIdx.x / kWarpSize] = leaf_bits;
  }
  if (threadIdx.x < kMaxTeams) listing.slots[threadIdx.x] = kNoSlot;
  __syncthreads();

  const auto sharers_before = [&](int index) {
    int count = 0;
#pragma unroll
    for (int warp = 0; warp < kWarps; ++warp) {
      count += __popc(listing.sharers[warp] & __funnelshift_lc(~0U, 0, max(index - warp * kWarpSize, 0)));
    }
    return count;
  };
  Tree tree{.rank = sharers_before(own_index), .sharers = sharers_before(kThreads)};
  int slot = threadIdx.x / 2 * merge.partials.slots_per_team + part.first_slot;
  if (merge.batch_invariant) {
    // The levels of the tree below every cut are already folded.
    const int folded = __ffs(__reduce_or_sync(kAllLanes, listing.leaf_bits[lane_index() % kWarps])) - 1;
    tree.positions = ((own.whole.leaves - 1) >> folded) + 1;
    for (core::Range rest = part.leaves; shares && !rest.empty();) {
      listing.slots[rest.begin >> folded] = merge.partials.slot_offset(slot++);
      rest.begin = core::first_subtree(rest, own.whole.leaves).end;
    }
  } else {
    tree.positions = tree.sharers;
    if (shares) listing.slots[sharers_before(threadIdx.x)] = merge.partials.slot_offset(slot);
  }
  __syncthreads();
  return tree;
}

// kRuns runs of one row, over some of the unit's keys.
template <int kRuns>
struct Piece {
  core::Softmax state;
  Run runs[kRuns];

  __device__ __forceinline__ float& at(int i) { return runs[i / kBlock].values[i % kBlock]; }

  __device__ __forceinline__ void absorb(Piece right) {
    const core::Merged merged = core::merge(state, right.state);
    state = merged.state;
#pragma unroll
    for (int i = 0; i < kRuns * kBlock; ++i) at(i) = merged.blend(at(i), right.at(i));
  }

  __device__ __forceinline__ Piece from_lane_above(int distance) {
    const auto fetch = [&](float value) { return __shfl_down_sync(kAllLanes, value, distance); };
    Piece other{{fetch(state.peak), fetch(state.mass)}};
#pragma unroll
    for (int i = 0; i < kRuns * kBlock; ++i) other.at(i) = fetch(at(i));
    return other;
  }
};

// A thread merges kSpan positions. With more positions than that, the warp falls into ways that share their runs.
template <int kSpan>
__device__ void merge_share(const SplitMerge& merge, const Leftover::Whole& whole, Tree tree, const Listing& listing) {
  constexpr int kRuns = kRunsInFlight / kSpan;
  const Partials& partials = merge.partials;
  const int lanes = kRuns > 1 ? kWarpSize : warp_uniform(kWarpSize >> (32 - __clz((tree.positions - 1) / kSpan)));
  const int way = lane_index() >> (__ffs(lanes) - 1);
  const auto slots = reinterpret_cast<const Packet<unsigned, kSpan>*>(listing.slots)[way];
  const int runs = warp_uniform(core::ceil_div(whole.rows.size(), kBlock) * partials.width);
  const int warp = warp_uniform((tree.rank * gridDim.y + blockIdx.y) * kWarps + threadIdx.x / kWarpSize);
  const int warps = warp_uniform(tree.sharers * gridDim.y * kWarps);

#pragma unroll 1
  for (int first = warp * lanes * kRuns; first < runs; first += warps * lanes * kRuns) {
    const unsigned run = first + (lane_index() & (lanes - 1));
    const int row = (run >> (__ffs(partials.width) - 1)) * kBlock + run % kBlock;
    const int column = run & (partials.width - kBlock);
    const bool live = row < whole.rows.size();

    Piece<kRuns> pieces[kSpan];
#pragma unroll
    for (int i = 0; i < kSpan; ++i) {
      const bool exists = live && slots.values[i] != kNoSlot;
      const auto* sums = reinterpret_cast<const Run*>(partials.sums(slots.values[i])) + run;
      pieces[i].state = exists ? partials.states(slots.values[i], 0)[row] : core::Softmax{};
#pragma unroll
      for (int r = 0; r < kRuns; ++r) pieces[i].runs[r] = exists ? sums[r * kWarpSize] : Run{};
    }
    __syncwarp();  // so that no load waits for another's result

#pragma unroll
    for (int distance = 1; distance < kSpan; distance *= 2) {
#pragma unroll
      for (int i = 0; i < kSpan; i += 2 * distance) pieces[i].absorb(pieces[i + distance]);
    }
    if (pieces[0].at(0) != 123.F) TRACE_TIME(6);  // KNOB
    Piece<kRuns>& total = pieces[0];
#pragma unroll 1
    for (int distance = lanes; distance < kWarpSize; distance *= 2) total.absorb(total.from_lane_above(distance));
    if (!live || way != 0) continue;

    const ResultRow result = ResultRow::of(merge.results, merge.heads, whole.request, whole.first_token, whole.rows.begin + row);
    const float factor = result.finish(total.state, column == 0);
#pragma unroll
    for (int r = 0; r < kRuns; ++r) store_floats(result.out(), column + r * kWarpSize, merge.results.dtype, total.runs[r], factor);
  }
}

__global__ void __launch_bounds__(kThreads, 4) merge_splits_kernel(const __grid_constant__ SplitMerge merge) {
  __shared__ Listing listings[2];
  cudaTriggerProgrammaticLaunchCompletion();
  TRACE_TIME(3);
  cudaGridDependencySynchronize();
  TRACE_TIME(4);

  const Leftover* leftovers = merge.partials.leftovers();
  const Leftover::Part part = threadIdx.x < 2 * merge.teams ? leftovers[threadIdx.x].part : Leftover::Part{};
#pragma unroll 1
  for (int side = 0; side < 2; ++side) {
    const int own_index = 2 * blockIdx.x + side;
    const Leftover own = leftovers[own_index];
    if (own.part.unit == Leftover::kNone) return;
    const Tree tree = list_parts(merge, own, own_index, part, listings[side]);
    TRACE_TIME(5);
    if (tree.positions <= 2) {
      merge_share<2>(merge, own.whole, tree, listings[side]);
    } else {
      merge_share<4>(merge, own.whole, tree, listings[side]);
    }
    TRACE_TIME(7);
  }
}

}  // namespace

void merge_splits(const SplitMerge& merge, void* stream) {
  int blocks_per_team = core::ceil_div(merge.partials.rows * merge.partials.width, kThreads * kRunsInFlight * kBlock);
  if (const char* e = getenv("K_MERGE_DIV")) { if (atoi(e) == 0) return; blocks_per_team = core::ceil_div(blocks_per_team, atoi(e)); }  // KNOB
  launch(merge_splits_kernel, {.blocks = dim3(merge.teams, blocks_per_team), .threads = kThreads, .starts_early = true}, stream, merge);
}

}  // namespace latentia::gpu

// Merges the parts of the units that several teams shared.
//
// Every team has its own blocks here, and the blocks of all the teams that shared a unit divide its rows and columns
// among them. So each block reads about one slot's worth, however unevenly the units were split. All warps do the same
// job, between __syncthreads. Parts are merged as the binary tree of core/fold.h: within a thread, then across lanes,
// then across warps.
//
// The kernel starts beside the main one. The table of leftovers is written long before the sums, and is usually left
// the same by the previous layer's call, so it is listed at once. After the dependency wait it is read again, together
// with the first sums, and nothing is stored until the two readings agree.
#include <cutlass/arch/memory_sm80.h>

#include "cuda/launch.cuh"
#include "cuda/merge/listing.cuh"
#include "cuda/tile/elements.cuh"
#include "cuda/tile/l2.cuh"

namespace latentia::gpu {
namespace {

constexpr int kBlock = Partials::kBlock;
constexpr int kRunsInFlight = 4;  // for each thread
constexpr int kBlocksPerProcessor = 4;
static_assert(kRunsInFlight * kMergeThreads / kBlock >= kMaxTeams);

using Run = Packet<float, kBlock>;  // one row of one block of sums

// kRuns runs of one row, over some of the unit's keys.
template <int kRuns>
struct Piece {
  core::Softmax state;
  float sums[kRuns * kBlock] = {};

  __device__ __forceinline__ void set_run(int r, const Run& run) {
#pragma unroll
    for (int i = 0; i < kBlock; ++i) sums[r * kBlock + i] = run.values[i];
  }

  __device__ __forceinline__ Run run(int r) const {
    Run run;
#pragma unroll
    for (int i = 0; i < kBlock; ++i) run.values[i] = sums[r * kBlock + i];
    return run;
  }

  __device__ __forceinline__ void absorb(const Piece& right) {
    const core::Merged merged = core::merge(state, right.state);
    state = merged.state;
#pragma unroll
    for (int i = 0; i < kRuns * kBlock; ++i) sums[i] = merged.blend(sums[i], right.sums[i]);
  }

  // Merges the pieces of the lanes that lie `lanes` apart, into the first of them.
  __device__ __forceinline__ void absorb_lanes(int lanes) {
#pragma unroll 1
    for (int distance = lanes; distance < kWarpSize; distance *= 2) {
      const auto fetch = [&](float value) { return __shfl_down_sync(kAllLanes, value, distance); };
      Piece right{{fetch(state.peak), fetch(state.mass)}};
#pragma unroll
      for (int i = 0; i < kRuns * kBlock; ++i) right.sums[i] = fetch(sums[i]);
      absorb(right);
    }
  }
};

// The object is the block's shared memory.
class SplitMerger {
 public:
  __device__ __forceinline__ void run(const SplitMerge& merge) {
    cudaTriggerProgrammaticLaunchCompletion();
    const bool has_leftover = threadIdx.x < 2 * merge.teams;
    const Leftover* in_table = merge.partials.leftovers() + threadIdx.x;
#pragma unroll 1
    for (bool is_confirmed = false;; is_confirmed = true) {
      const Leftover leftover = listed_[threadIdx.x] = reread_[threadIdx.x] = has_leftover ? *in_table : Leftover{};
#pragma unroll 1
      for (int side = 0; side < 2; ++side) listings_[side].fill(merge, leftover, 2 * blockIdx.x + side);
      __syncthreads();
      cudaGridDependencySynchronize();
      if (has_leftover && !is_confirmed) reread(in_table);

      bool is_right = true;
#pragma unroll 1
      for (const Listing& listing : listings_) {
        if (!is_right || listing.is_empty()) break;
        is_right = warp_uniform(listing.positions) <= 2 ? merge_share<2>(merge, listing, is_confirmed)
                                                        : merge_share<4>(merge, listing, is_confirmed);
      }
      if (is_right && confirm(is_confirmed)) return;
    }
  }

 private:
  // Into shared memory, since every register is needed for the sums.
  __device__ __forceinline__ void reread(const Leftover* in_table) {
#pragma unroll
    for (int i = 0; i < sizeof(Leftover) / sizeof(uint4); ++i) {
      cutlass::arch::cp_async<sizeof(uint4), cutlass::arch::CacheOperation::Global>(
          reinterpret_cast<uint4*>(&reread_[threadIdx.x]) + i, reinterpret_cast<const uint4*>(in_table) + i);
    }
    cutlass::arch::cp_async_fence();
  }

  __device__ __forceinline__ bool confirm(bool& is_confirmed) {
    if (is_confirmed) return true;
    cutlass::arch::cp_async_wait<0>();
    asm volatile("" ::: "memory");
    const unsigned thread = late_thread_index();
    int differences = 0;
#pragma unroll
    for (int i = 0; i < sizeof(Leftover) / sizeof(int); ++i) {
      differences |=
          reinterpret_cast<const int*>(&reread_[thread])[i] ^ reinterpret_cast<const int*>(&listed_[thread])[i];
    }
    return is_confirmed = !warp_uniform(__syncthreads_or(differences));
  }

  // A thread merges kSpan positions. With more positions than that, the threads fall into ways that share their runs.
  // A way is at least kBlock lanes wide, so that it reads whole lines. Returns false if the listing was out of date.
  template <int kSpan>
  __device__ __forceinline__ bool merge_share(const SplitMerge& merge, const Listing& listing, bool& is_confirmed) {
    constexpr int kRuns = kRunsInFlight / kSpan;
    const Partials& partials = merge.partials;
    const Leftover& unit = listing.own;
    const int rows =
        warp_uniform(min(static_cast<unsigned>(unit.rows.end) - unit.rows.begin, static_cast<unsigned>(partials.rows)));
    const int runs = core::ceil_div<unsigned>(rows, kBlock) * partials.width;
    const int ways_log2 = kRuns > 1 ? 0 : warp_uniform(32 - __clz((listing.positions - 1) / kSpan));
    const int lanes = max(kWarpSize >> ways_log2, kBlock);
    const int warps_per_run = (lanes << ways_log2) / kWarpSize;
    const int block_runs = kMergeThreads * kRuns >> ways_log2;
    const int block = warp_uniform(listing.rank * gridDim.y + blockIdx.y);
    const int blocks = warp_uniform(listing.sharer_count * gridDim.y);

#pragma unroll 1
    for (int first = block * block_runs; first < runs; first += blocks * block_runs) {
      const unsigned thread = late_thread_index();
      const int way = thread >> (__ffs(lanes) - 1) & ((1 << ways_log2) - 1);
      const unsigned run = first + (thread >> ways_log2 & -lanes) * kRuns + (thread & (lanes - 1));
      const int row = (run >> (__ffs(partials.width) - 1)) * kBlock + run % kBlock;
      const unsigned* slots = listing.slots + way * kSpan;
      const auto run_in = [&](unsigned slot, int r) {
        return reinterpret_cast<const Run*>(partials.sums(slot)) + run + r * kWarpSize;
      };

      Piece<kRuns> pieces[kSpan];
#pragma unroll
      for (int i = 0; i < kSpan; ++i) {
        const bool exists = row < rows && slots[i] != Listing::kNoSlot;
        pieces[i].state = exists ? partials.states(slots[i], 0)[row] : core::Softmax{};
#pragma unroll
        for (int r = 0; r < kRuns; ++r) pieces[i].set_run(r, exists ? *run_in(slots[i], r) : Run{});
      }
      if (!confirm(is_confirmed)) return false;

#pragma unroll
      for (int distance = 1; distance < kSpan; distance *= 2) {
#pragma unroll
        for (int i = 0; i < kSpan; i += 2 * distance) pieces[i].absorb(pieces[i + distance]);
      }
      Piece<kRuns>& total = pieces[0];
      __syncwarp();  // every lane has its part of the lines
      if (run % (kLineBytes / sizeof(Run)) == 0 && run < runs) {
#pragma unroll
        for (int i = 0; i < kSpan * kRuns; ++i) {
          if (slots[i / kRuns] != Listing::kNoSlot) discard_line(run_in(slots[i / kRuns], i % kRuns));
        }
      }
      __syncwarp();
      if constexpr (kRuns == 1) {
        total.absorb_lanes(lanes);
        if (warps_per_run > 1) absorb_warps(total, warps_per_run);
      }

      if (row < rows && way == 0) {
        const int column = run & (partials.width - kBlock);
        const ResultRow result =
            ResultRow::of(merge.results, merge.heads, unit.request, unit.first_token, unit.rows.begin + row);
        const float factor = result.finish(total.state, column == 0);
#pragma unroll
        for (int r = 0; r < kRuns; ++r)
          store_floats(result.out(), column + r * kWarpSize, merge.results.dtype, total.run(r), factor);
      }
      if (warps_per_run > 1) __syncthreads();  // before handed_ is used again
    }
    return true;
  }

  // Merges the pieces in the first kBlock lanes of `warps` neighbouring warps, into the first of those warps.
  __device__ __forceinline__ void absorb_warps(Piece<1>& piece, int warps) {
    static_assert(2 * kWarpSize / kBlock == kMergeWarps);
    const unsigned thread = late_thread_index();
    const int warp = warp_uniform(thread / kWarpSize);
    const int lane = thread % kWarpSize;
    if (lane < kBlock) handed_[warp][lane] = piece;
    __syncthreads();
    if ((warp & (warps - 1)) != 0) return;
    piece = {};
    if (const int left = lane / kBlock * 2; left < warps) {
      piece = handed_[warp + left][lane % kBlock];
      piece.absorb(handed_[warp + left + 1][lane % kBlock]);
    }
    piece.absorb_lanes(kBlock);
  }

  Listing listings_[2];
  Leftover listed_[kMergeThreads];
  Leftover reread_[kMergeThreads];
  Piece<1> handed_[kMergeWarps][kBlock];
};

__global__ void __launch_bounds__(kMergeThreads, kBlocksPerProcessor)
    merge_splits_kernel(const __grid_constant__ SplitMerge merge) {
  __shared__ alignas(SplitMerger) std::byte shared[sizeof(SplitMerger)];
  reinterpret_cast<SplitMerger*>(shared)->run(merge);
}

}  // namespace

void merge_splits(const SplitMerge& merge, void* stream) {
  const int for_one_pass =
      core::ceil_div(merge.partials.rows * merge.partials.width, kMergeThreads * kRunsInFlight * kBlock);
  const int blocks_per_team = core::clamped(merge.max_blocks / merge.teams, 1, for_one_pass);
  launch(merge_splits_kernel,
         {.blocks = dim3(merge.teams, blocks_per_team), .threads = kMergeThreads, .starts_early = true}, stream, merge);
}

}  // namespace latentia::gpu

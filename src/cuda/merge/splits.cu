// Merges the parts of the units that several teams shared.
//
// Every team has its own blocks here, and the blocks of all the teams that shared a unit divide its rows and columns
// among them. So each block reads about one slot's worth, however unevenly the units were split. All warps do the same
// job, between __syncthreads. Parts are merged as the binary tree of core/fold.h: within a thread, then across lanes,
// then across warps.
//
// The kernel starts beside the main one. The table of leftovers is written long before the sums, and is usually left
// the same by the previous layer's call, so it is listed at once. The listing is kept only if the table reads the same
// after the dependency wait.
#include "cuda/launch.cuh"
#include "cuda/merge/listing.cuh"
#include "cuda/tile/elements.cuh"
#include "cuda/tile/l2.cuh"

namespace latentia::gpu {
namespace {

constexpr int kBlock = Partials::kBlock;
constexpr int kRunsInFlight = 4;            // for each thread
constexpr int kMinThreads = 2 * kMaxParts;  // one for each leftover
constexpr int kMaxThreads = kMaxMergeWarps * kWarpSize;
static_assert(kRunsInFlight * kMinThreads / kBlock >= kMaxParts && kMaxThreads >= 2 * kMaxTeams);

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
  // A few more kilobytes would stop a small block from fitting beside the main kernel, which costs 3 us.
  static constexpr std::size_t bytes(int threads) {
    return sizeof(SplitMerger) - (kMaxMergeWarps - threads / kWarpSize) * kBlock * sizeof(Piece<1>);
  }

  __device__ __forceinline__ void run(const SplitMerge& merge) {
    cudaTriggerProgrammaticLaunchCompletion();
    const auto read_leftover = [&] {
      return threadIdx.x < 2 * merge.teams ? merge.partials.leftovers()[threadIdx.x] : Leftover{};
    };
    Leftover leftover = read_leftover();
#pragma unroll 1
    for (bool is_listed = false; !is_listed;) {
#pragma unroll 1
      for (int side = 0; side < 2; ++side) listings_[side].fill(merge, leftover, 2 * blockIdx.x + side);
      cudaGridDependencySynchronize();
      const Leftover listed = leftover;
      leftover = read_leftover();
      is_listed = !warp_uniform(__syncthreads_or(leftover != listed));
    }
#pragma unroll 1
    for (const Listing& listing : listings_) {
      if (listing.is_empty()) return;
      if (warp_uniform(listing.positions) <= 2) {
        merge_share<2>(merge, listing);
      } else {
        merge_share<4>(merge, listing);
      }
    }
  }

 private:
  // A thread merges kSpan positions. With more positions than that, the threads fall into ways that share their runs.
  // A way is at least kBlock lanes wide, so that it reads whole lines.
  template <int kSpan>
  __device__ __forceinline__ void merge_share(const SplitMerge& merge, const Listing& listing) {
    constexpr int kRuns = kRunsInFlight / kSpan;
    const Partials& partials = merge.partials;
    const Leftover& unit = listing.own;
    const int rows = warp_uniform(unit.rows.size());
    const int runs = core::ceil_div<unsigned>(rows, kBlock) * partials.width;
    const int ways_log2 = kRuns > 1 ? 0 : warp_uniform(32 - __clz((listing.positions - 1) / kSpan));
    const int lanes = max(kWarpSize >> ways_log2, kBlock);
    const int warps_per_run = (lanes << ways_log2) / kWarpSize;
    const int block_runs = blockDim.x * kRuns >> ways_log2;
    const int block = warp_uniform(listing.rank * gridDim.y + blockIdx.y);
    const int blocks = warp_uniform(listing.sharer_count * gridDim.y);

#pragma unroll 1
    for (int first = block * block_runs; first < runs; first += blocks * block_runs) {
      const unsigned thread = late_thread_index();
      // From the lowest up, the bits of the thread's index are its lane in its way, the way, and the group of runs.
      const int way = (thread >> (__ffs(lanes) - 1)) & ((1 << ways_log2) - 1);
      const unsigned run = first + ((thread >> ways_log2) & -lanes) * kRuns + (thread & (lanes - 1));
      const int row = (run >> (__ffs(partials.width) - 1)) * kBlock + run % kBlock;
      const unsigned* slots = listing.slots + way * kSpan;
      const auto run_in = [&](unsigned slot, int r) {
        return reinterpret_cast<const Run*>(partials.sums(slot)) + run + r * kWarpSize;
      };

      Piece<kRuns> pieces[kSpan];
#pragma unroll
      for (int i = 0; i < kSpan; ++i) {
        const bool exists = row < rows && slots[i] != Listing::kNoSlot;
        pieces[i].state = exists ? partials.states(slots[i])[row] : core::Softmax{};
#pragma unroll
        for (int r = 0; r < kRuns; ++r) pieces[i].set_run(r, exists ? *run_in(slots[i], r) : Run{});
      }
      __syncwarp();  // so that no load waits for another's result

#pragma unroll
      for (int distance = 1; distance < kSpan; distance *= 2) {
#pragma unroll
        for (int i = 0; i < kSpan; i += 2 * distance) pieces[i].absorb(pieces[i + distance]);
      }
      Piece<kRuns>& total = pieces[0];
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
        for (int r = 0; r < kRuns && column + r * kWarpSize < merge.out_width; ++r) {
          store_floats(result.out(), column + r * kWarpSize, merge.results.dtype, total.run(r), factor);
        }
      }
      __syncwarp();  // every lane has its part of the lines
      if (run % (kLineBytes / sizeof(Run)) == 0 && run < runs) {
#pragma unroll
        for (int i = 0; i < kSpan * kRuns; ++i) {
          if (slots[i / kRuns] != Listing::kNoSlot) discard_line(run_in(slots[i / kRuns], i % kRuns));
        }
      }
      __syncwarp();
      if (warps_per_run > 1) __syncthreads();  // before handed_ is used again
    }
  }

  // Merges the pieces in the first kBlock lanes of `warps` neighbouring warps, into the first of those warps.
  __device__ __forceinline__ void absorb_warps(Piece<1>& piece, int warps) {
    static_assert(2 * kWarpSize / kBlock == kMinThreads / kWarpSize);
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
  Piece<1> handed_[kMaxMergeWarps][kBlock];  // last, because only the warps that exist are given theirs
};

__global__ void __launch_bounds__(kMaxThreads, 1) merge_splits_kernel(const __grid_constant__ SplitMerge merge) {
  extern __shared__ __align__(16) std::byte shared[];
  reinterpret_cast<SplitMerger*>(shared)->run(merge);
}

}  // namespace

void merge_splits(const SplitMerge& merge, void* stream) {
  const int threads = merge.fits_beside_main ? kMinThreads : kMaxThreads;
  const Grid grid{.blocks = dim3(merge.teams, merge.team_blocks),
                  .threads = threads,
                  .shared_bytes = SplitMerger::bytes(threads),
                  .starts_early = true};
  launch(merge_splits_kernel, grid, stream, merge);
}

}  // namespace latentia::gpu

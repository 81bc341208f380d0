// Merges the parts of the units that several teams shared.
//
// Every team has its own blocks here, and the blocks of all the teams that shared a unit divide its rows and columns
// among them. So each block reads about one slot's worth, however unevenly the units were split. All warps do the same
// job, between __syncthreads. Parts are merged as the binary tree of core/fold.h: within a thread, then across lanes,
// then across warps.
//
// The kernel starts beside the main one. The table of leftovers is written long before the sums, and is usually left
// the same by the previous layer's call, so it is listed at once. The listing is kept only if the table reads the same
// after the dependency wait. With registers to spare, the first sums are read beside that second look, not after it.
#include "cuda/tile/turing.cuh"
// The headers below use its reductions.
#include "cuda/device.h"
#include "cuda/dual/forks.h"
#include "cuda/launch.cuh"
#include "cuda/merge/listing.cuh"
#include "cuda/merge/piece.cuh"
#include "cuda/tile/early_start.cuh"
#include "cuda/tile/l2.cuh"

namespace latentia::gpu {
namespace {

constexpr int kBlock = Partials::kBlock;
constexpr int kRunsInFlight = 4;            // for each thread
constexpr int kMinThreads = 2 * kMaxParts;  // one for each leftover
constexpr int kMaxThreads = kMaxMergeWarps * kWarpSize;
static_assert(kRunsInFlight * kMinThreads / kBlock >= kMaxParts && kMaxThreads >= 2 * kMaxTeams);

// The object is the block's shared memory.
template <bool kReadsEarly>
class SplitMerger {
 public:
  // A few more kilobytes would stop a small block from fitting beside the main kernel, which costs 3 us.
  static constexpr std::size_t bytes(int threads) {
    return sizeof(SplitMerger) - (kMaxMergeWarps - threads / kWarpSize) * kBlock * sizeof(Piece<1>);
  }

  __device__ __forceinline__ void run(const SplitMerge& merge) {
    let_next_kernel_start();
    Table table{merge};
#pragma unroll 1
    do {
#pragma unroll 1
      for (int side = 0; side < 2; ++side) listings_[side].fill(merge, table.listed, 2 * blockIdx.x + side);
    } while (kReadsEarly ? !merge_shares(merge, table) : !table.confirm(table.read_again()));
    if constexpr (!kReadsEarly) merge_shares(merge, table);
  }

 private:
  // A thread's entry in the table of leftovers.
  struct Table {
    const SplitMerge& merge;
    Leftover listed = read();
    bool is_confirmed = false;

    __device__ __forceinline__ Leftover read() const {
      return threadIdx.x < 2 * merge.teams ? merge.partials.leftovers()[threadIdx.x] : Leftover{};
    }

    __device__ __forceinline__ Leftover read_again() const {
      wait_for_previous_kernel();
      return read();
    }

    // Called by the whole block. If the listings are outdated, it takes the entry to list next.
    __device__ __forceinline__ bool confirm(const Leftover& now) {
      is_confirmed = !warp_uniform(__syncthreads_or(now != listed));
      listed = now;
      return is_confirmed;
    }
  };

  // False if it finds the listings outdated, in which case it has written nothing.
  __device__ __forceinline__ bool merge_shares(const SplitMerge& merge, Table& table) {
    if constexpr (kReadsEarly) __syncthreads();
    const int sides = listings_[0].is_empty() ? 0 : listings_[1].is_empty() ? 1 : 2;
#pragma unroll 1
    for (int side = 0; side < sides; ++side) {
      const Listing& listing = listings_[side];
      const bool is_pair = warp_uniform(listing.positions) <= 2;
      if (!(is_pair ? merge_share<2>(merge, listing, table) : merge_share<4>(merge, listing, table))) return false;
    }
    return !kReadsEarly || table.is_confirmed || table.confirm(table.read_again());
  }

  // A thread merges kSpan positions. With more positions than that, the threads fall into ways that share their runs.
  // A way is at least kBlock lanes wide, so that it reads whole lines.
  template <int kSpan>
  __device__ __forceinline__ bool merge_share(const SplitMerge& merge, const Listing& listing, Table& table) {
    constexpr int kRuns = kRunsInFlight / kSpan;
    const Partials& partials = merge.partials;
    const Leftover& unit = listing.own;
    const int rows = warp_uniform(kReadsEarly ? core::clamped(unit.rows.size(), 0, partials.rows) : unit.rows.size());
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

      // A listing that is not yet confirmed may name any slot and any rows.
      const unsigned last_slot = kReadsEarly ? partials.slot_offset(merge.teams * partials.slots_per_team - 1) : ~0U;
      const int request_row = kReadsEarly ? (unit.rows.begin + row) & INT32_MAX : unit.rows.begin + row;
      const auto result_row = [&] {
        return ResultRow::of(merge.results, merge.heads, unit.request, unit.first_token, request_row);
      };
      unsigned places[kSpan];
#pragma unroll
      for (int i = 0; i < kSpan; ++i) places[i] = row < rows ? min(slots[i], last_slot) : Listing::kNoSlot;

      Leftover now;
      if (kReadsEarly && !table.is_confirmed) now = table.read_again();
      Piece<kRuns> pieces[kSpan];
#pragma unroll
      for (int i = 0; i < kSpan; ++i) {
        const bool exists = places[i] != Listing::kNoSlot;
        pieces[i].state = exists ? partials.states(places[i])[row] : core::Softmax{};
#pragma unroll
        for (int r = 0; r < kRuns; ++r) pieces[i].set_run(r, exists ? *run_in(places[i], r) : Run{});
      }
      __syncwarp();  // so that no load waits for another's result
      const float sink_logit = kReadsEarly ? result_row().sink() : 0;
      if (kReadsEarly && !table.is_confirmed && !table.confirm(now)) return false;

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
        const ResultRow result = result_row();
        float factor;
        if constexpr (kReadsEarly) {
          const core::Finished finished = core::finish(total.state, sink_logit, merge.results.sinks.in_lse);
          if (column == 0) *result.scalar(merge.results.lse) = merge.results.stored_lse(finished.lse);
          factor = finished.factor;
        } else {
          factor = result.finish(total.state, column == 0);
        }
#pragma unroll
        for (int r = 0; r < kRuns && column + r * kWarpSize < merge.out_width; ++r) {
          store_floats(result.out(), column + r * kWarpSize, merge.results.dtype, total.run(r), factor);
        }
      }
      __syncwarp();  // every lane has its part of the lines
#if __CUDA_ARCH__ >= 800
      if (run % (kLineBytes / sizeof(Run)) == 0 && run < runs) {
#pragma unroll
        for (int i = 0; i < kSpan * kRuns; ++i) {
          if (slots[i / kRuns] != Listing::kNoSlot) discard_line(run_in(slots[i / kRuns], i % kRuns));
        }
      }
#endif
      __syncwarp();
      if (warps_per_run > 1) __syncthreads();  // before handed_ is used again
    }
    return true;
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
  reinterpret_cast<SplitMerger<false>*>(shared)->run(merge);
}

// Two blocks of the mma.sync attention kernel fit beside it.
__global__ void __maxnreg__(88) merge_splits_early_kernel(const __grid_constant__ SplitMerge merge) {
  extern __shared__ __align__(16) std::byte shared[];
  reinterpret_cast<SplitMerger<true>*>(shared)->run(merge);
}

}  // namespace

void merge_splits(const SplitMerge& merge, void* stream) {
  if (MergeHolder::takes(merge)) return;
  int index = 0;
  check(cudaGetDevice(&index), "reading the current device");
  const int threads = merge.fits_beside_main ? kMinThreads : kMaxThreads;
  const Grid grid{.blocks = dim3(merge.teams, merge.team_blocks),
                  .threads = threads,
                  .shared_bytes = SplitMerger<false>::bytes(threads),
                  .starts_early = can_start_early(device(index)) && !is_forked};
  launch(merge.reads_early ? merge_splits_early_kernel : merge_splits_kernel, grid, stream, merge);
}

}  // namespace latentia::gpu

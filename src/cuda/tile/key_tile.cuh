// A tile of cached tokens in shared memory, and the two ways in which a warp loads eight of them.
#pragma once

#include <cuda.h>
#include <cutlass/arch/barrier.h>
#include <cutlass/arch/memory_sm80.h>

#include <cuda/ptx>
#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "core/paging.h"
#include "cuda/tile/key_source.h"
#include "cuda/tile/l2.cuh"
#include "cuda/tile/wgmma.cuh"

namespace latentia::gpu {

static_assert(kGroupKeys == kAtomRows && kBoxColumns == kSlabColumns);

// Each group of 8 keys is contiguous, so one copy moves it whatever the page size. The latent part is both K and V.
// kLatent counts 16-bit columns, which hold several values each if those are codes.
template <int kKeyCount, int kLatent, int kQueryRows, int kValueBits = 16>
struct KeyTile {
  static constexpr int kKeys = kKeyCount;
  static constexpr int kGroups = kKeys / kGroupKeys;
  static constexpr int kSlabs = kLatent / kSlabColumns;
  static constexpr int kGroupBytes = kSlabs * sizeof(Atom);
  static constexpr int kBoxBytes = kGroupBytes + sizeof(Atom);  // with the rotary values
  static constexpr bool kUsesCpAsync = true;
  static constexpr bool kIsOperand = true;             // wgmma reads the keys where they lie
  static constexpr bool kIsDecoded = kValueBits < 16;  // threads read them

  Atom latent[kGroups][kSlabs];
  union {
    Slab<kKeys> rope;                     // zero past the cache's rotary width
    Matrices<kQueryRows, kKeys> weights;  // once the scores are done
  };

  __device__ __forceinline__ uint4& weight_chunk(int row, int index) { return weights.chunk(row, index); }

  __device__ __forceinline__ uint4& latent_chunk(unsigned key, int slab, int index) {
    return latent[key / kGroupKeys][slab].chunk(key % kGroupKeys, index);
  }

  __device__ __forceinline__ SharedOperand latent_operand(int first_slab = 0) const {
    return SharedOperand(latent[0][first_slab], kGroupBytes);
  }

  // Where a step of a sum over keys starts in that operand.
  __device__ __forceinline__ static constexpr int key_step_bytes(int step) {
    return step * (kStepDepth / kGroupKeys) * kGroupBytes;
  }
};

// Copies 16 bytes, or writes zeros and reads nothing.
__device__ __forceinline__ void copy_chunk_async(uint4& to, const void* from, bool live) {
  // CUTLASS's wrapper passes a size, which costs several instructions for each copy where a predicate costs none.
  asm volatile(
      "{\n"
      ".reg .pred skip;\n"
      "setp.eq.s32 skip, %2, 0;\n"
      "cp.async.cg.shared.global [%0], [%1], 16, skip;\n"
      "}" ::"r"(cute::cast_smem_ptr_to_uint(&to)),
      "l"(from), "r"(int{live}));
}

// Waits for all of this thread's cp.async copies.
__device__ __forceinline__ void await_copies() {
  cutlass::arch::cp_async_fence();
  cutlass::arch::cp_async_wait<0>();
}

using core::KeyPlace;

__device__ __forceinline__ KeyPlace place_in_lane(KeyPlace places, int lane) {
  return {__shfl_sync(kAllLanes, places.page, lane), __shfl_sync(kAllLanes, places.row, lane)};
}

__device__ __forceinline__ std::uint64_t l2_policy(bool is_read_once) {
  using Hint = cute::TMA::CacheHintSm90;
  return static_cast<std::uint64_t>(is_read_once ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL);
}

// TMA ignores what lies outside the cache.
__device__ __forceinline__ void prefetch_group(const KeySource& source, KeyPlace first) {
  const std::uint64_t policy = l2_policy(source.read_once);
  prefetch_box(source.latent, {0, first.row, 0, first.page}, policy);
  prefetch_box(source.rope, {source.rope_column, first.row, 0, first.page}, policy);
}

// One thread loads a group that is eight consecutive rows of a page. In a cluster, one block fetches it for all.
template <int kCluster, class Tile>
__device__ __forceinline__ void load_box(const KeySource& source, KeyPlace first, Tile& tile, int group,
                                         cutlass::arch::ClusterTransactionBarrier& loaded) {
  auto* barrier = reinterpret_cast<std::uint64_t*>(&loaded);
  const std::uint64_t policy = l2_policy(source.read_once);
  const auto copy = [&](const CUtensorMap& map, int column, void* to) {
    if constexpr (kCluster == 1) {
      cute::SM90_TMA_LOAD_4D::copy(&map, barrier, policy, to, column, first.row, 0, first.page);
    } else {
      cute::SM90_TMA_LOAD_MULTICAST_4D::copy(&map, barrier, (1 << kCluster) - 1, policy, to, column, first.row, 0,
                                             first.page);
    }
  };
  copy(source.latent, 0, tile.latent[group]);
  copy(source.rope, source.rope_column, tile.rope.chunks[group * kGroupKeys]);
}

// What a warp adds to `loaded` for each tile: every lane after its stores, and again when its cp.async copies land.
template <class Tile>
inline constexpr int kWarpArrivals = kWarpSize*(Tile::kUsesCpAsync ? 2 : 1);

template <class Tile>
__device__ __forceinline__ void arrive_after_copies(cutlass::arch::ClusterTransactionBarrier& loaded) {
  if constexpr (Tile::kUsesCpAsync) {
    cutlass::arch::cpasync_barrier_arrive_noinc(reinterpret_cast<std::uint64_t*>(&loaded));
  }
  loaded.arrive();
}

// One thread arrives for a warp that has used nothing but TMA.
template <class Tile>
__device__ __forceinline__ void arrive_for_warp(cutlass::arch::ClusterTransactionBarrier& loaded) {
  cuda::ptx::mbarrier_arrive(reinterpret_cast<std::uint64_t*>(&loaded), kWarpArrivals<Tile>);
}

// What a page outside the cache loads as, in either 16-bit type and in e4m3. It spreads to every row that is multiplied
// with it.
struct NanRow {
  alignas(16) std::uint32_t words[256];

  constexpr NanRow() : words() {
    for (std::uint32_t& word : words) word = ~0U;
  }
};
static __device__ const NanRow kNanRow;

// A warp loads any kCount keys with cp.async; lane i gives the place of key i % kCount. It calls `await_room` before it
// writes to the tile, and does not arrive on `loaded`. The reader needs a proxy fence.
//
// Unused slots may hold NaN, which a weight of zero would not hide, so they are never read and load as zeros.
template <int kCount, int kKeys, int kLatent, int kQueryRows, int kValueBits>
__device__ __forceinline__ void load_rows(const core::PagedCache& cache, KeyPlace place,
                                          KeyTile<kKeys, kLatent, kQueryRows, kValueBits>& tile, int first_key,
                                          cutlass::arch::ClusterTransactionBarrier& /*loaded*/, auto await_room) {
  static_assert(kLatent * 2 <= sizeof(NanRow));
  const unsigned lane = late_thread_index() % kWarpSize;
  const int chunk = lane % kSlabChunks;
  const auto address_in = [&](const core::PagedRows& rows) {
    return cache.has_page(place.page) ? static_cast<const void*>(rows.at(place.page, place.row)) : &kNanRow;
  };
  const void* own_latent = address_in(cache.latent);
  const void* own_rope = address_in(cache.rope);
  const unsigned live = __ballot_sync(kAllLanes, place.is_live()) >> lane / kSlabChunks;
  const bool has_rope = chunk * (kChunkValues * 16 / kValueBits) < cache.rope.width;
  await_room();
#pragma unroll 4
  for (int first = 0; first < kCount; first += kWarpSize / kSlabChunks) {
    const int key = first + lane / kSlabChunks;
    const bool is_live = live >> first & 1;
    const auto* latent = static_cast<const uint4*>(pointer_in_lane(own_latent, key)) + chunk;
    Atom* atoms = tile.latent[first_key / kGroupKeys + first / kGroupKeys];
#pragma unroll
    for (int slab = 0; slab < kLatent / kSlabColumns; ++slab) {
      copy_chunk_async(atoms[slab].chunk(first % kGroupKeys + lane / kSlabChunks, chunk), latent + slab * kSlabChunks,
                       is_live);
    }
    const auto* rope = static_cast<const uint4*>(pointer_in_lane(own_rope, key)) + chunk;
    copy_chunk_async(tile.rope.chunk(first_key + key, chunk), rope, is_live && has_rope);
  }
}

}  // namespace latentia::gpu

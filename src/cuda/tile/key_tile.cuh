// A tile of cached tokens in shared memory, and the two ways in which a warp loads eight of them.
#pragma once

#include <cuda.h>
#include <cutlass/arch/barrier.h>
#include <cutlass/arch/memory_sm80.h>

#include <cute/arch/cluster_sm90.hpp>
#include <cute/arch/copy_sm90_tma.hpp>

#include "core/paging.h"
#include "cuda/tile/key_source.h"
#include "cuda/tile/l2.cuh"
#include "cuda/tile/wgmma.cuh"

namespace latentia::gpu {

static_assert(kGroupKeys == kAtomRows && kBoxColumns == kSlabColumns);

// Each group of 8 keys is contiguous, so one copy moves it whatever the page size. The latent part is both K and V.
template <int kKeyCount, int kLatent, int kQueryRows>
struct KeyTile {
  static constexpr int kKeys = kKeyCount;
  static constexpr int kGroups = kKeys / kGroupKeys;
  static constexpr int kSlabs = kLatent / kSlabColumns;
  static constexpr int kGroupBytes = kSlabs * sizeof(Atom);

  Atom latent[kGroups][kSlabs];
  union {
    Slab<kKeys> rope;                     // zero past the cache's rotary width
    Matrices<kQueryRows, kKeys> weights;  // once the scores are done
  };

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
  cutlass::arch::cp_async_zfill<sizeof(uint4), cutlass::arch::CacheOperation::Global>(&to, from, live);
}

// Where a key lies in the cache.
struct KeyPlace {
  int page = 0;
  int row = -1;  // within the page; negative for a position that no query sees

  __device__ __forceinline__ static KeyPlace of(const KeySource& source, const core::PageTable& table, int request,
                                                int key) {
    return {table.page(request, source.page_size.quotient(key)), source.page_size.remainder(key)};
  }

  __device__ __forceinline__ bool is_live() const { return row >= 0; }
  __device__ __forceinline__ KeyPlace of_lane(int lane) const {
    return {__shfl_sync(kAllLanes, page, lane), __shfl_sync(kAllLanes, row, lane)};
  }
};

__device__ __forceinline__ std::uint64_t l2_policy(const KeySource& source) {
  using Hint = cute::TMA::CacheHintSm90;
  return static_cast<std::uint64_t>(source.read_once ? Hint::EVICT_FIRST : Hint::EVICT_NORMAL);
}

// TMA ignores what lies outside the cache.
__device__ __forceinline__ void prefetch_group(const KeySource& source, KeyPlace first) {
  const std::uint64_t policy = l2_policy(source);
  prefetch_box(source.latent, {0, first.row, 0, first.page}, policy);
  prefetch_box(source.rope, {source.rope_column, first.row, 0, first.page}, policy);
}

// One thread loads a group that is eight consecutive rows of a page. Every block of a cluster expects the bytes, and
// the one that `sends` fetches them for all.
template <int kCluster, class Tile>
__device__ __forceinline__ void load_box(const KeySource& source, KeyPlace first, bool sends, Tile& tile, int group,
                                         cutlass::arch::ClusterTransactionBarrier& loaded) {
  loaded.arrive_and_expect_tx(Tile::kGroupBytes + sizeof(Atom));
  if (!sends) return;
  auto* barrier = reinterpret_cast<std::uint64_t*>(&loaded);
  const std::uint64_t policy = l2_policy(source);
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

// A warp loads any group with cp.async; lane i gives the place of key i. The reader needs a proxy fence.
//
// Unused slots may hold NaN, which a weight of zero would not hide, so they are never read and load as zeros.
// A page outside the cache loads as NaN, which spreads to every row that is multiplied with it.
template <class Tile>
__device__ __forceinline__ void load_rows(const core::PagedCache& cache, KeyPlace places, Tile& tile, int group,
                                          cutlass::arch::ClusterTransactionBarrier& loaded) {
  const unsigned lane = late_thread_index() % kWarpSize;
  const int chunk = lane % kSlabChunks;
#pragma unroll 1
  for (int first = 0; first < kGroupKeys; first += kWarpSize / kSlabChunks) {
    const int key = first + lane / kSlabChunks;
    const KeyPlace place = places.of_lane(key);
    const bool exists = place.is_live() && cache.has_page(place.page);
    const auto* rope = reinterpret_cast<const uint4*>(cache.rope.at(place.page, place.row)) + chunk;
    const auto* latent = reinterpret_cast<const uint4*>(cache.latent.at(place.page, place.row)) + chunk;
    copy_chunk_async(tile.rope.chunk(group * kGroupKeys + key, chunk), rope,
                     exists && chunk * kChunkValues < cache.rope.width);
    if (exists || !place.is_live()) {
#pragma unroll
      for (int slab = 0; slab < Tile::kSlabs; ++slab) {
        copy_chunk_async(tile.latent[group][slab].chunk(key, chunk), latent + slab * kSlabChunks, exists);
      }
    } else {
#pragma unroll 1
      for (Atom& atom : tile.latent[group]) atom.chunk(key, chunk) = make_uint4(~0U, ~0U, ~0U, ~0U);
      cutlass::arch::fence_view_async_shared();
    }
    __syncwarp();
  }
  cutlass::arch::cpasync_barrier_arrive(reinterpret_cast<std::uint64_t*>(&loaded));
  __syncwarp();
  if (cute::elect_one_sync()) loaded.arrive();
}

}  // namespace latentia::gpu

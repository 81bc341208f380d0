// Walks a team's key tiles ahead of the arithmetic. Value warp g loads group g of every tile.
//
// These warps also run the value product, so a load must take few instructions. The lanes look up the pages of 32 tiles
// at once, and the usual tile then costs two shuffles and two TMA copies.
#pragma once

#include "cuda/mla/share.cuh"
#include "cuda/tile/key_tile.cuh"

namespace latentia::gpu {

template <class Config>
class KeyFeed {
  static constexpr MlaConfig kConfig = Config::kValue;
  static constexpr int kGroups = kConfig.tile_keys / kGroupKeys;

 public:
  __device__ __forceinline__ KeyFeed(const MlaParams& params, const SegmentList& segments)
      : params_(params), segments_(segments), group_(warp_index()) {}

  __device__ __forceinline__ void rewind() { enter(0); }

  __device__ __forceinline__ bool has_more() const { return tiles_.begin < tiles_.end; }

  // Asks L2 for the next few tiles.
  __device__ __forceinline__ void prefetch(int count) const {
    if (!sends()) return;
#pragma unroll 1
    for (int lane = lane_; lane < min(lane_ + count, kWarpSize); ++lane) {
      const KeyPlace box = boxes_.of_lane(lane);
      if (box.is_live() && cute::elect_one_sync()) prefetch_box(params_.keys, box);
    }
  }

  // Arrives on `loaded` once for each group, and adds the bytes that it is to wait for.
  template <class Tile>
  __device__ __forceinline__ void load_next(Tile& tile, cutlass::arch::ClusterTransactionBarrier& loaded) {
    if (const KeyPlace box = boxes_.of_lane(lane_); box.is_live()) [[likely]] {
      if (cute::elect_one_sync()) load_box<kConfig.cluster>(params_.keys, box, sends(), tile, group_, loaded);
    } else if (group_ < kGroups) [[unlikely]] {
      if (!has_rows_) look_up_rows();
      load_rows(params_.problem.cache, rows_, tile, group_, loaded);
    }
    __syncwarp();

    if (++tiles_.begin == tiles_.end) [[unlikely]] {
      enter(segment_ + 1);
      if (has_more()) BlockRows<kConfig.rows>{params_, unit()}.template prefetch_queries<kValueThreads>(late_thread_index());
      __syncwarp();
    } else if (++lane_ == kWarpSize) [[unlikely]] {
      look_up_boxes();
    }
    // Pages too small for boxes are looked up a tile before they are needed.
    if (!params_.keys.has_maps) [[unlikely]] {
      has_rows_ = has_more() && group_ < kGroups;
      if (has_rows_) look_up_rows();
    }
  }

 private:
  __device__ __forceinline__ const core::Unit& unit() const { return segments_[segment_].unit; }

  // Whether this block fetches the warp's boxes for its whole cluster.
  __device__ __forceinline__ bool sends() const { return (group_ - blockIdx.x) % kConfig.cluster == 0; }

  __device__ __forceinline__ void enter(int segment) {
    segment_ = segment;
    tiles_ = {warp_uniform(segments_[segment].tiles.begin), warp_uniform(segments_[segment].tiles.end)};
    look_up_boxes();
  }

  __device__ __forceinline__ int first_key(int tile) const { return unit().key_tiles.keys(tile).begin + group_ * kGroupKeys; }

  __device__ __forceinline__ KeyPlace place_of(int key) const {
    const core::Divisor page_size = params_.keys.page_size;
    return {params_.problem.page_table.page(unit().request_index, page_size.quotient(key)), page_size.remainder(key)};
  }

  // A group is a box if all its keys are live and lie in one page of the cache.
  __device__ __forceinline__ void look_up_boxes() {
    const core::PagedCache& cache = params_.problem.cache;
    const int tile = tiles_.begin + late_thread_index() % kWarpSize;
    const int key = first_key(tile);
    lane_ = 0;
    boxes_ = {};
    if (params_.keys.has_maps && group_ < kGroups && tile < tiles_.end && unit().keys.covers({key, key + kGroupKeys})) {
      const KeyPlace place = place_of(key);
      if (place.row + kGroupKeys <= cache.page_size && cache.has_page(place.page)) boxes_ = place;
    }
    __syncwarp();
  }

  __device__ __forceinline__ void look_up_rows() {
    const int key = first_key(tiles_.begin) + late_thread_index() % kGroupKeys;
    rows_ = unit().keys.contains(key) ? place_of(key) : KeyPlace{};
    __syncwarp();
  }

  const MlaParams& params_;
  const SegmentList& segments_;
  const int group_;
  int segment_ = 0;
  core::Range tiles_;  // what is left of the segment
  KeyPlace boxes_;     // lane lane_ has the next tile's, and the lanes above it those that follow
  int lane_ = 0;
  KeyPlace rows_;  // lane i has the place of key i of the next tile's group
  bool has_rows_ = false;
};

}  // namespace latentia::gpu

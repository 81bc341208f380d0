// Walks a team's key tiles ahead of the arithmetic. Value warp g loads group g of every tile.
//
// These warps also run the value product, so a load must take few instructions and registers. The lanes look up the
// pages of 32 tiles at once, and the usual tile then costs two shuffles and two TMA copies.
#pragma once

#include "cuda/mla/share.cuh"
#include "cuda/tile/key_tile.cuh"

namespace latentia::gpu {

template <class Config>
class KeyFeed {
  static constexpr MlaConfig kConfig = Config::kValue;
  static constexpr int kGroups = kConfig.tile_keys / kGroupKeys;

 public:
  struct Recheck {
    int then = 0;
    int now = 0;
  };

  __device__ __forceinline__ KeyFeed(const MlaParams& params, const SegmentList& segments)
      : params_(params), segments_(segments), group_(warp_index()) {}

  __device__ __forceinline__ void rewind() {
    enter(0);
    look_up();
  }

  __device__ __forceinline__ bool has_more() const { return tiles_.begin < tiles_.end; }

  // Reads this lane's page again, without waiting for it. Valid until the first load_next().
  __device__ __forceinline__ Recheck recheck() const {
    return {places_.page, places_.is_live() ? place_of(key_of_lane(has_boxes())).page : 0};
  }

  // Arrives on `loaded` once for each group, and adds the bytes that it is to wait for.
  template <class Tile>
  __device__ __forceinline__ void load_next(Tile& tile, cutlass::arch::ClusterTransactionBarrier& loaded) {
    if (const KeyPlace box = places_.of_lane(lane_); has_boxes() && box.is_live()) [[likely]] {
      const bool sends = (group_ - blockIdx.x) % kConfig.cluster == 0;
      if (cute::elect_one_sync()) load_box<kConfig.cluster>(params_.keys, box, sends, tile, group_, loaded);
    } else if (group_ < kGroups) [[unlikely]] {
      load_rows(params_.problem.cache, has_boxes() ? places_of_rows() : places_, tile, group_, loaded);
    }
    __syncwarp();

    const bool ends_segment = ++tiles_.begin == tiles_.end;
    if (++lane_ < kWarpSize && has_boxes() && !ends_segment) [[likely]] {
      return;
    }
    if (ends_segment) {
      enter(segment_ + 1);
      if (has_more())
        BlockRows<kConfig.rows>{params_, unit()}.template prefetch_queries<kValueWarps>(late_thread_index());
    }
    look_up();
  }

 private:
  __device__ __forceinline__ const core::Unit& unit() const { return segments_[segment_].unit; }
  __device__ __forceinline__ bool has_boxes() const { return params_.keys.has_maps; }

  __device__ __forceinline__ void enter(int segment) {
    segment_ = segment;
    tiles_ = warp_uniform(segments_[segment].tiles);
  }

  // The lanes take the first key of the group in successive tiles, or successive keys of the group in the next tile.
  __device__ __forceinline__ int key_of_lane(bool across_tiles) const {
    const int lane = late_thread_index() % kWarpSize;
    const core::Range tile = unit().key_tiles.keys(tiles_.begin + (across_tiles ? lane : 0));
    return tile.begin + group_ * kGroupKeys + (across_tiles ? 0 : lane % kGroupKeys);
  }

  __device__ __forceinline__ KeyPlace place_of(int key) const {
    return KeyPlace::of(params_.keys, params_.problem.page_table, unit().request_index, key);
  }

  __device__ __forceinline__ KeyPlace places_of_rows() const {
    const int key = key_of_lane(false);
    return unit().keys.contains(key) ? place_of(key) : KeyPlace{};
  }

  // A group is a box if all its keys are live and lie in one page of the cache.
  __device__ __forceinline__ KeyPlace places_of_boxes() const {
    const core::PagedCache& cache = params_.problem.cache;
    const int key = key_of_lane(true);
    if (!unit().keys.covers({key, key + kGroupKeys})) return {};
    const KeyPlace place = place_of(key);
    if (!cache.has_page(place.page)) return {.page = -1};  // which fails recheck(): it may be about to be written
    return place.row + kGroupKeys <= cache.page_size ? place : KeyPlace{};
  }

  __device__ __forceinline__ void look_up() {
    lane_ = 0;
    places_ = {};
    if (has_more() && group_ < kGroups) places_ = has_boxes() ? places_of_boxes() : places_of_rows();
    __syncwarp();
  }

  const MlaParams& params_;
  const SegmentList& segments_;
  const int group_;
  int segment_ = 0;
  core::Range tiles_;  // what is left of the segment
  // Lane lane_ has the next tile's box, and the lanes above it those that follow. Where pages are too small for boxes,
  // these are the places of the next tile's rows.
  KeyPlace places_;
  int lane_ = 0;
};

}  // namespace latentia::gpu

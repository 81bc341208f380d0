// Walks a team's tiles of paged keys ahead of the arithmetic. Each loading warp takes the same few groups of
// every tile.
//
// Where these are the value warps, a load must take few instructions and registers. The lanes look up the pages of 32
// groups at once, and the usual group then costs two shuffles and two TMA copies.
#pragma once

#include "cuda/mla/head_start.cuh"
#include "cuda/mla/share.cuh"
#include "cuda/tile/fp8_tile.cuh"
#include "cuda/tile/key_tile.cuh"

namespace latentia::gpu {

template <class Config>
class PageFeed {
  static constexpr MlaConfig kConfig = Config::kValue;
  static constexpr int kWarpKeys = kConfig.warp_keys();
  static constexpr int kWarpGroups = kWarpKeys / kGroupKeys;
  static constexpr int kWarps = kConfig.tile_keys / kWarpKeys;

 public:
  using Params = MlaParams;
  using Rows = BlockRows<Params, kConfig.rows>;

  // The first pages are looked up before the dependency wait, and checked after it.
  static constexpr bool kRechecks = true;

  struct Recheck {
    int then = 0;
    int now = 0;
  };

  struct Marks {};  // which keys are visible follows from their positions

  // For the score warps: what a segment's rows must not see.
  class Screen {
   public:
    __device__ __forceinline__ explicit Screen(const core::Unit& unit) : unmasked_(warp_uniform(unit.unmasked_tiles)) {}

    __device__ __forceinline__ bool hides_keys(int tile, const Marks& /*marks*/) const {
      return !unmasked_.contains(tile);
    }

    // Whether the tile may have keys that came by cp.async.
    __device__ __forceinline__ static bool has_copied_rows(const Params& params, bool hides_keys) {
      return hides_keys || !params.keys.all_boxes;
    }

    template <class Scores>
    __device__ __forceinline__ static void hide(Rows rows, int tile, const Marks& /*marks*/, Scores& scores) {
      const unsigned thread = late_thread_index();
      const int first_key = rows.unit.key_tiles.keys(tile).begin + Scores::first_column(thread);
#pragma unroll
      for (int i = 0; i < Scores::kRows; ++i) {
        const core::KeySet visible =
            rows.params.problem.mask.visible(rows.unit.request.sequence, rows.query(Scores::row(thread, i)));
#pragma unroll
        for (int k = 0; k < Scores::kPerRow; ++k) {
          if (!visible.contains(first_key + Scores::column_offset(k))) scores.at(i, k) = -core::kInf;
        }
      }
    }

   private:
    core::Range unmasked_;
  };

  __device__ __forceinline__ static float headroom(const Params& /*params*/) { return kHeadroom; }

  // Called by every warp as the block starts.
  __device__ __forceinline__ static void warm_up(const Params& params) {
    if (warp_index() == kConfig.warps() - 2) prefetch_noted_start(params);
    if (warp_index() == kConfig.warps() - 3 && params.keys.has_maps && cute::elect_one_sync()) {
      cute::prefetch_tma_descriptor(&params.keys.latent);
      cute::prefetch_tma_descriptor(&params.keys.rope);
    }
  }

  __device__ __forceinline__ PageFeed(const MlaParams& params, const SegmentList<Config>& segments)
      : params_(params), segments_(segments), warp_(loader_index<Config>()) {}

  __device__ __forceinline__ void rewind() {
    enter(0);
    look_up();
  }

  __device__ __forceinline__ bool has_more() const { return tiles_.begin < tiles_.end; }

  // warm_up() has asked L2 for the first keys.
  __device__ __forceinline__ static void prefetch_first_keys() {}

  // Called by one warp of the team.
  __device__ __forceinline__ void leave_note() const { note_start(params_, segments_[0]); }

  // Reads this lane's page again, without waiting for it. Valid until the first load_next().
  __device__ __forceinline__ Recheck recheck() const {
    return {places_.page, places_.is_live() ? place_of(key_of_lane(has_boxes())).page : 0};
  }

  template <class Tile>
  __device__ __forceinline__ void load_next(Tile& tile, Marks& /*marks*/,
                                            cutlass::arch::ClusterTransactionBarrier& loaded, auto await_room) {
    if constexpr (Tile::kIsOperand) {
      await_room();
      if (!load_boxes(tile, loaded) && warp_ < kWarps) [[unlikely]] {
        copy_rows(tile, loaded);
      }
    } else {
      load_rows<kWarpKeys>(params_.problem.cache, places_, tile, warp_ * kWarpKeys, loaded, await_room);
      arrive_after_copies<Tile>(loaded);
    }
    __syncwarp();

    const bool ends_segment = ++tiles_.begin == tiles_.end;
    if ((lane_ += kWarpGroups) < kWarpSize && has_boxes() && !ends_segment) [[likely]] {
      return;
    }
    if (ends_segment) {
      enter(segment_ + 1);
      constexpr int kLoadingWarps = kConfig.loading_warps();
      const unsigned thread = late_thread_index() % (kLoadingWarps * kWarpSize);
      if (has_more()) Rows{params_, unit()}.template prefetch_queries<kLoadingWarps>(thread);
    }
    look_up();
  }

 private:
  __device__ __forceinline__ const core::Unit& unit() const { return segments_[segment_].unit; }
  __device__ __forceinline__ bool has_boxes() const { return params_.keys.has_maps; }

  // False, with nothing loaded, unless all the warp's groups are boxes.
  template <class Tile>
  __device__ __forceinline__ bool load_boxes(Tile& tile, cutlass::arch::ClusterTransactionBarrier& loaded) const {
    constexpr bool kHasPairs = requires { tile.pairs; };
    KeyPlace boxes[kWarpGroups];
#pragma unroll
    for (int i = 0; i < kWarpGroups; ++i) boxes[i] = place_in_lane(places_, lane_ + i);
    if (!has_boxes() || !boxes[0].is_live() || !boxes[kWarpGroups - 1].is_live()) return false;
#pragma unroll
    for (int i = 1; i < kWarpGroups - 1; ++i) {
      if (!boxes[i].is_live()) return false;
    }
    if (cute::elect_one_sync()) {
      loaded.expect_transaction(kWarpGroups * Tile::kBoxBytes);
      if constexpr (!kHasPairs) arrive_for_warp<Tile>(loaded);
      if ((warp_ - blockIdx.x) % kConfig.cluster == 0) {
#pragma unroll
        for (int i = 0; i < kWarpGroups; ++i) {
          load_box<kConfig.cluster>(params_.keys, boxes[i], tile, warp_ * kWarpGroups + i, loaded);
        }
      }
    }
    if constexpr (kHasPairs) {
      __syncwarp();
      const KeyPlace box = place_in_lane(places_, lane_ + lane_index() % kWarpKeys / kGroupKeys);
      const KeyPlace place{box.page, box.row + lane_index() % kGroupKeys};
      tile.template load_pairs<kWarpKeys>(params_.problem.cache, place, warp_ * kWarpKeys);
      arrive_after_copies<Tile>(loaded);
    }
    return true;
  }

  template <class Tile>
  __device__ __forceinline__ void copy_rows(Tile& tile, cutlass::arch::ClusterTransactionBarrier& loaded) const {
    const core::PagedCache& cache = params_.problem.cache;
    const KeyPlace places = has_boxes() ? places_of_rows() : places_;
    load_rows<kWarpKeys>(cache, places, tile, warp_ * kWarpKeys, loaded, [] {});
    if constexpr (requires { tile.pairs; }) tile.template load_pairs<kWarpKeys>(cache, places, warp_ * kWarpKeys);
    if (__any_sync(kAllLanes, places.is_live() && !cache.has_page(places.page))) {
      // The score warps cannot tell that such a tile needs the proxy fence.
      await_copies();
      cutlass::arch::fence_view_async_shared();
    }
    arrive_after_copies<Tile>(loaded);
  }

  __device__ __forceinline__ void enter(int segment) {
    segment_ = segment;
    tiles_ = warp_uniform(segments_[segment].tiles);
  }

  // The lanes take the first keys of the warp's groups in successive tiles, or all its keys in the next tile.
  __device__ __forceinline__ int key_of_lane(bool across_tiles) const {
    const int lane = late_thread_index() % kWarpSize;
    const core::Range tile = unit().key_tiles.keys(tiles_.begin + (across_tiles ? lane / kWarpGroups : 0));
    return tile.begin + warp_ * kWarpKeys + (across_tiles ? lane % kWarpGroups * kGroupKeys : lane % kWarpKeys);
  }

  __device__ __forceinline__ KeyPlace place_of(int key) const {
    return params_.problem.page_table.place(unit().request_index, key, params_.keys.page_size);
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
    if (has_more() && warp_ < kWarps) places_ = has_boxes() ? places_of_boxes() : places_of_rows();
    __syncwarp();
  }

  const MlaParams& params_;
  const SegmentList<Config>& segments_;
  const unsigned warp_;  // among those that load
  int segment_ = 0;
  core::Range tiles_;  // what is left of the segment
  // Lane lane_ has the next tile's first box, and the lanes above it those that follow. Where pages are too small for
  // boxes, these are the places of the next tile's rows.
  KeyPlace places_;
  int lane_ = 0;
};

}  // namespace latentia::gpu

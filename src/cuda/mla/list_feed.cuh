// Walks a team's tiles of listed keys ahead of the arithmetic. Each loading warp takes the same 8 or 16 keys of
// every tile.
//
// The lanes read the indices of several tiles at once, a tile before the first of them is loaded, and only then turn
// them into places. So a load waits for no index.
#pragma once

#include "cuda/mla/share.cuh"
#include "cuda/tile/fp8_tile.cuh"
#include "cuda/tile/key_tile.cuh"

namespace latentia::gpu {

template <class Config>
class ListFeed {
  static constexpr MlaConfig kConfig = Config::kValue;
  static constexpr int kWarpKeys = kConfig.warp_keys();
  static constexpr int kWarps = kConfig.tile_keys / kWarpKeys;
  static_assert(core::SparseMlaProblem::kListAlignment % kWarpKeys == 0 && kConfig.cluster == 1);

 public:
  using Params = SparseMlaParams;
  using Rows = BlockRows<Params, kConfig.rows>;

  // Indices are new in every call, so what is read of them before the dependency wait only warms L2.
  static constexpr bool kRechecks = false;

  // A bit for each of a tile's keys that is skipped.
  struct Marks {
    alignas(8) std::uint8_t skipped[8];

    __device__ __forceinline__ std::uint64_t bits() const {
      return reinterpret_cast<const std::uint64_t&>(skipped) & ~std::uint64_t{0} >> (64 - kConfig.tile_keys);
    }
  };

  // For the score warps: what a segment's rows must not see.
  struct Screen {
    __device__ __forceinline__ explicit Screen(const core::Unit& /*unit*/) {}

    __device__ __forceinline__ static bool hides_keys(int /*tile*/, const Marks& marks) {
      return __any_sync(kAllLanes, marks.bits() != 0);
    }

    __device__ __forceinline__ static bool has_copied_rows(const Params& /*params*/, bool /*hides_keys*/) {
      return true;
    }

    template <class Scores>
    __device__ __forceinline__ static void hide(Rows /*rows*/, int /*tile*/, const Marks& marks, Scores& scores) {
      const std::uint64_t skipped = marks.bits() >> Scores::first_column(late_thread_index());
#pragma unroll
      for (int k = 0; k < Scores::kPerRow; ++k) {
#pragma unroll
        for (int i = 0; i < Scores::kRows; ++i) {
          if (skipped >> Scores::column_offset(k) & 1) scores.at(i, k) = -core::kInf;
        }
      }
    }
  };

  // Without headroom a row's peak is its largest logit.
  __device__ __forceinline__ static float headroom(const Params& params) {
    return params.problem.results.max_logits.data ? 0 : kHeadroom;
  }

  // Every call has new lists, so one call can tell the next nothing of them.
  __device__ __forceinline__ static void warm_up(const Params& /*params*/) {}
  __device__ __forceinline__ static void leave_note() {}

  __device__ __forceinline__ ListFeed(const Params& params, const SegmentList<Config>& segments)
      : problem_(params.problem), params_(params), segments_(segments), warp_(loader_index<Config>()) {}

  __device__ __forceinline__ void rewind() {
    enter(0);
    look_up();
  }

  __device__ __forceinline__ bool has_more() const { return tiles_.begin < tiles_.end; }

  __device__ __forceinline__ void prefetch_first_keys() const {
    if (places_.page < 0 || lane_index() >= kWarpKeys) return;
    const core::KeyList& list = problem_.lists[extra_lanes_ >> lane_index() & 1];
    const KeyPlace place = list.place(places_.page, owner_);
    if (place.is_live() && list.cache.has_page(place.page)) prefetch_row(list.cache, place);
  }

  template <class Tile>
  __device__ __forceinline__ void load_next(Tile& tile, Marks& marks, cutlass::arch::ClusterTransactionBarrier& loaded,
                                            auto await_room) {
    if (warp_ < kWarps) {
      if (first_lane_ == 0) find_places();
      const unsigned skipped = __ballot_sync(kAllLanes, !places_.is_live()) >> first_lane_;
      const KeyPlace places = place_in_lane(places_, first_lane_ + lane_index() % kWarpKeys);
      const core::PagedCache& cache = problem_.lists[extra_lanes_ >> first_lane_ & 1].cache;
      load_rows<kWarpKeys>(cache, places, tile, warp_ * kWarpKeys, loaded, [&] {
        await_room();
        if (cute::elect_one_sync()) reinterpret_cast<Bits*>(marks.skipped)[warp_] = skipped;
      });
      arrive_after_copies<Tile>(loaded);
    } else {
      await_room();
    }
    __syncwarp();

    const bool ends_segment = ++tiles_.begin == tiles_.end;
    first_lane_ += kWarpKeys;
    if (first_lane_ < kWarpSize && !ends_segment) return;
    if (ends_segment) {
      enter(segment_ + 1);
      const unsigned thread = late_thread_index() % (kLoadingWarps * kWarpSize);
      if (has_more()) Rows{params_, unit()}.template prefetch_queries<kLoadingWarps>(thread);
    }
    look_up();
  }

 private:
  static constexpr int kLoadingWarps = kConfig.loading_warps();
  using Bits = std::conditional_t<kWarpKeys == 8, std::uint8_t, std::uint16_t>;

  __device__ __forceinline__ const core::Unit& unit() const { return segments_[segment_].unit; }
  __device__ __forceinline__ core::Query query() const { return {unit().request_index, unit().request.first_token}; }

  __device__ __forceinline__ void enter(int segment) {
    segment_ = segment;
    tiles_ = warp_uniform(segments_[segment].tiles);
    if (!has_more() || warp_ >= kWarps) return;
    main_count_ = warp_uniform(problem_.lists[0].count(query()));
    owner_ = warp_uniform(problem_.owner(query()));
  }

  __device__ __forceinline__ int key_of_lane() const {
    const int lane = late_thread_index() % kWarpSize;
    return (tiles_.begin + lane / kWarpKeys) * kConfig.tile_keys + warp_ * kWarpKeys + lane % kWarpKeys;
  }

  __device__ __forceinline__ int read_index() const {
    const int key = key_of_lane();
    if (key < main_count_) return problem_.lists[0].index(query(), key);
    // The unit's length may be out of date before the dependency wait, and the list's size never is.
    const int extra_start = problem_.extra_start(main_count_);
    const core::Range extra{0, min(unit().keys.window.end - extra_start, problem_.lists[1].top_k)};
    return extra.contains(key - extra_start) ? problem_.lists[1].index(query(), key - extra_start) : -1;
  }

  __device__ __forceinline__ void look_up() {
    first_lane_ = 0;
    places_ = {.page = -1};
    if (has_more() && warp_ < kWarps) {
      extra_lanes_ = __ballot_sync(kAllLanes, key_of_lane() >= problem_.extra_start(main_count_));
      places_.page = read_index();
    }
    __syncwarp();
  }

  __device__ __forceinline__ void find_places() {
    places_ = problem_.lists[extra_lanes_ >> late_thread_index() % kWarpSize & 1].place(places_.page, owner_);
    __syncwarp();
  }

  const core::SparseMlaProblem& problem_;
  const Params& params_;
  const SegmentList<Config>& segments_;
  const unsigned warp_;  // among those that load
  int segment_ = 0;
  core::Range tiles_;  // what is left of the segment
  int main_count_ = 0;
  int owner_ = 0;
  // The lanes from first_lane_ on have the next tile's keys. While that is 0, `page` still holds the index.
  KeyPlace places_;
  int first_lane_ = 0;
  unsigned extra_lanes_ = 0;  // those whose keys are in the extra list
};

}  // namespace latentia::gpu

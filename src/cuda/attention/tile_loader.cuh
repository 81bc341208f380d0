// How one warp loads a tile of keys or of values.
//
// A box whose 16 keys are all live and in one page goes by TMA, and so does a whole tile that is one run of rows. Any
// other box is copied row by row, with zeros for the positions that no query sees: they may hold NaN, which a weight of
// zero would not hide. e4m3 codes are always copied, and then widened in place.
#pragma once

#include "cuda/attention/traits.cuh"
#include "cuda/tile/fp8_decode.cuh"
#include "cuda/tile/key_tile.cuh"
#include "cuda/tile/pending_index.cuh"

namespace latentia::gpu {

template <class Traits, bool kIsValues>
class TileLoader {
  using Tile = std::conditional_t<kIsValues, typename Traits::Values, typename Traits::Keys>;
  static constexpr int kSlabs = std::extent_v<Tile>;
  static constexpr int kBoxKeys = core::kBoxKeys;
  static constexpr int kBoxBytes = sizeof(Tile) / Traits::kTileBoxes;
  static constexpr unsigned kEveryBox = (1U << Traits::kTileBoxes) - 1;
  static constexpr int kRowsAtOnce = kWarpSize / kSlabChunks;

 public:
  // Lane i looks up box i.
  __device__ __forceinline__ TileLoader(const AttentionParams& params, const core::Job& job, int first_column)
      : params_(params), job_(job), first_box_(first_column / kBoxKeys) {
    const core::AttentionProblem& problem = params.problem;
    if (!(params.has_maps || is_fp8()) || lane_index() >= Traits::kTileBoxes) return;
    const core::Range keys = keys_of(lane_index());
    is_mapped_ = keys.empty();  // from outside the map, which gives zeros
    if (is_mapped_ || !live_keys().covers(keys)) return;
    place_ = problem.place(job.request_index, keys.begin);
    is_mapped_ = problem.cache.has_page(place_.page) && place_.row + kBoxKeys <= problem.cache.page_size;
  }

  __device__ __forceinline__ void prefetch() const {
    if (is_fp8() || !is_mapped_ || place_.page < 0) return;
#pragma unroll
    for (int slab = 0; slab < kSlabs; ++slab) {
      prefetch_box(maps().boxes, {slab * kSlabColumns, place_.row, job_.kv_head, place_.page}, policy());
    }
  }

  // Arrives on `loaded` once. It returns when the TMA copies are issued and the others are done.
  __device__ __forceinline__ void load(Tile& tile, cutlass::arch::ClusterTransactionBarrier& loaded) const {
    if (is_fp8()) {
      load_codes(tile);
    } else {
      load_values(tile, loaded);
    }
    if (lane_index() == 0) loaded.arrive();
  }

 private:
  __device__ __forceinline__ void load_values(Tile& tile, cutlass::arch::ClusterTransactionBarrier& loaded) const {
    const unsigned mapped = __ballot_sync(kAllLanes, is_mapped_);
    const KeyPlace first = place_in_lane(place_, 0);
    const bool follows = place_.page == first.page && place_.row == first.row + lane_index() * kBoxKeys;
    const bool is_one_run = __ballot_sync(kAllLanes, is_mapped_ && follows) == kEveryBox;
    if (lane_index() == 0) loaded.expect_transaction(__popc(mapped) * kBoxBytes);
    __syncwarp();
    if (is_one_run ? lane_index() == 0 : is_mapped_) {
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        cute::SM90_TMA_LOAD_4D::copy(
            is_one_run ? &maps().tiles : &maps().boxes, reinterpret_cast<std::uint64_t*>(&loaded), policy(),
            tile[slab].chunks[lane_index() * kBoxKeys], slab * kSlabColumns, place_.row, job_.kv_head, place_.page);
      }
    }
    __syncwarp();
    if (mapped == kEveryBox) return;
    copy_boxes(tile, kEveryBox & ~mapped);
    await_copies();
    publish();
  }

  __device__ __forceinline__ void load_codes(Tile& tile) const {
    const core::HeadPages& pages = kIsValues ? params_.problem.cache.values : params_.problem.cache.keys;
    const unsigned whole = __ballot_sync(kAllLanes, is_mapped_ && place_.page >= 0);
    const unsigned lane = late_thread_index() % kWarpSize;
    const void* firsts = pages.at(place_, job_.kv_head);
    const std::int64_t own_offset = lane / kSlabChunks * pages.rows.token_stride + lane % kSlabChunks * kChunkValues;
#pragma unroll 2
    for (int box = 0; box < Traits::kTileBoxes; ++box) {
      const auto* from = static_cast<const std::byte*>(pointer_in_lane(firsts, box)) + own_offset;
      if ((whole >> box & 1) == 0) continue;
#pragma unroll
      for (int row = 0; row < kBoxKeys; row += kRowsAtOnce, from += kRowsAtOnce * pages.rows.token_stride) {
#pragma unroll
        for (int slab = 0; slab < kSlabs; ++slab) {
          cutlass::arch::cp_async_zfill<sizeof(uint2)>(
              &tile[slab].chunk(box * kBoxKeys + row + lane / kSlabChunks, lane % kSlabChunks),
              from + slab * kSlabColumns, slab * kSlabColumns + lane % kSlabChunks * kChunkValues < pages.width);
        }
      }
    }
    copy_boxes(tile, kEveryBox & ~whole);
    await_copies();
    widen(tile, lane);
    publish();
  }

  __device__ __forceinline__ static void publish() {
    cutlass::arch::fence_view_async_shared();
    __syncwarp();
  }

  __device__ __forceinline__ const PageMaps& maps() const { return params_.maps[kIsValues]; }
  __device__ __forceinline__ std::uint64_t policy() const { return l2_policy(params_.reads_once); }
  __device__ __forceinline__ bool is_fp8() const { return Traits::kHasEveryOption && params_.problem.cache.is_fp8; }

  // Empty past the job's end.
  __device__ __forceinline__ core::Range keys_of(int box) const {
    box += first_box_;
    return box * kBoxKeys < job_.columns.end ? Traits::boxes_of(job_).keys(box) : core::Range{};
  }

  // Those that some query of the request sees.
  __device__ __forceinline__ core::KeySet live_keys() const {
    const core::Sequence sequence = job_.request.sequence;
    return ProblemView<Traits>{params_}.visible_to_any(sequence, {0, sequence.queries});
  }

  struct Lookup {
    int key;  // negative if it is not live
    PendingIndex page;
  };

  // Lane i takes key i of the first of `boxes` and the box after it.
  __device__ __forceinline__ Lookup look_up(unsigned boxes) const {
    const core::AttentionProblem& problem = params_.problem;
    const unsigned lane = late_thread_index() % kWarpSize;
    const core::Range keys = keys_of(__ffs(boxes) - 1 + lane / kBoxKeys);
    const int own = keys.begin + lane % kBoxKeys;
    const bool is_live = boxes != 0 && !keys.empty() && live_keys().contains(own);
    const core::PageTable& table = problem.page_table;
    const std::int64_t entry = job_.request_index * table.entries_per_request + problem.page_size.quotient(own);
    return {is_live ? own : -1, PendingIndex(table.pages, entry, is_live && table.pages)};
  }

  // Null for a key that is not live.
  __device__ __forceinline__ const void* address_of(const Lookup& lookup) const {
    const core::AttentionProblem& problem = params_.problem;
    if (lookup.key < 0) return nullptr;
    const core::Indices& pages = problem.page_table.pages;
    const KeyPlace place = pages ? KeyPlace{lookup.page.get(pages), problem.page_size.remainder(lookup.key)}
                                 : problem.place(job_.request_index, lookup.key);
    if (!problem.cache.has_page(place.page)) return &kNanRow;
    return (kIsValues ? problem.cache.values : problem.cache.keys).at(place, job_.kv_head);
  }

  // Two boxes are copied while the pages of the next two are on their way.
  __device__ __forceinline__ void copy_boxes(Tile& tile, unsigned boxes) const {
    if (boxes == 0) return;
    Lookup next = look_up(boxes);
#pragma unroll 1
    do {
      const void* addresses = address_of(next);
      const int first = __ffs(boxes) - 1;
      const int count = 1 + (boxes >> (first + 1) & 1);
      boxes &= ~(3U << first);
      next = look_up(boxes);
#pragma unroll 1
      for (int i = 0; i < count; ++i) copy_box(tile, first + i, addresses, i * kBoxKeys);
    } while (boxes != 0);
  }

  // The lanes from `first_lane` on have the addresses of its rows.
  __device__ __forceinline__ void copy_box(Tile& tile, int box, const void* addresses, int first_lane) const {
    const core::KvCache& cache = params_.problem.cache;
    const unsigned lane = late_thread_index() % kWarpSize;
    const int first_chunk = lane % kSlabChunks;
    const int chunks_left = (kIsValues ? cache.values : cache.keys).width / kChunkValues - first_chunk;
#pragma unroll
    for (int first_row = 0; first_row < kBoxKeys; first_row += kRowsAtOnce) {
      const unsigned row = first_row + lane / kSlabChunks;
      const void* from = pointer_in_lane(addresses, first_lane + row);
#pragma unroll
      for (int slab = 0; slab < kSlabs; ++slab) {
        uint4& to = reinterpret_cast<Slab<kBoxKeys>*>(&tile[slab])[box].chunk(row, first_chunk);
        const int chunk = slab * kSlabChunks + first_chunk;
        const bool is_live = from != nullptr && slab * kSlabChunks < chunks_left;
        if (is_fp8()) {
          cutlass::arch::cp_async_zfill<sizeof(uint2)>(&to, static_cast<const uint2*>(from) + chunk, is_live);
        } else {
          copy_chunk_async(to, static_cast<const uint4*>(from) + chunk, is_live);
        }
      }
    }
  }

  // Each lane takes the chunks that it copied.
  __device__ __forceinline__ static void widen(Tile& tile, unsigned lane) {
    constexpr int kChunksAtOnce = kBoxKeys / kRowsAtOnce;
    constexpr int kBoxes = kSlabs * Traits::kTileBoxes;
    auto* boxes = reinterpret_cast<Slab<kBoxKeys>*>(&tile);
    const auto chunk = [&](int box, int i) -> uint4& {
      return boxes[box].chunk(lane / kSlabChunks + i * kRowsAtOnce, lane % kSlabChunks);
    };
    uint2 codes[kChunksAtOnce];
#pragma unroll
    for (int i = 0; i < kChunksAtOnce; ++i) codes[i] = reinterpret_cast<const uint2&>(chunk(0, i));
#pragma unroll 2
    for (int box = 0; box < kBoxes; ++box) {
#pragma unroll
      for (int i = 0; i < kChunksAtOnce; ++i) {
        const uint2 own = codes[i];
        if (box + 1 < kBoxes) codes[i] = reinterpret_cast<const uint2&>(chunk(box + 1, i));
        chunk(box, i) = {widened<0>(own.x), widened<1>(own.x), widened<0>(own.y), widened<1>(own.y)};
      }
    }
  }

  template <int kHalf>
  __device__ __forceinline__ static std::uint32_t widened(std::uint32_t codes) {
    const __half2 pair = fp16_of_codes<kHalf>(codes);
    if constexpr (std::is_same_v<typename Traits::Element, __half>) return word_of(pair);
    return pack_pair<__nv_bfloat16>(__low2float(pair), __high2float(pair));
  }

  const AttentionParams& params_;
  const core::Job& job_;
  const int first_box_;
  KeyPlace place_{.page = -1, .row = 0};
  bool is_mapped_ = false;
};

}  // namespace latentia::gpu

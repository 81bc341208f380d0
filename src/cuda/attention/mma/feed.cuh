// How one warp streams its keys and values through a ring of its own, a few steps ahead of its products and on into
// the next job.
//
// Each lane looks up one key. A load returns only after the copies that were issued before it, so a page id that was
// loaded in the usual way would empty the ring. Instead a stage's copies bring the page ids of its next use.
//
// Memory that no query sees may hold NaN, which a weight of zero would not hide, so it is never read and loads as
// zeros.
#pragma once

#include "cuda/attention/mma/job_list.cuh"
#include "cuda/tile/l2.cuh"

namespace latentia::gpu::mma_attention {

// What a lane knows of its key before it is copied.
struct alignas(16) Lookup {
  int2 index;  // the halves of its page id, or of its request's offset
  int row;     // negative if there is no key
  int job;
};

struct alignas(16) KeyAddresses {
  const std::byte* key;  // null if it is not to be read
  const std::byte* value;
};

template <class Traits>
struct Stage {
  std::byte rows[Traits::kStageBytes];
  KeyAddresses addresses[kWarpSize];  // of its next step
  Lookup lookups[kWarpSize];          // of the one after that
};

template <class Traits>
class Feed {
  using Keys = typename Traits::Keys;
  using Values = typename Traits::Values;
  static constexpr int kRowLanes = core::smaller(Values::kChunks, 8);
  static constexpr int kRowsAtOnce = kWarpSize / kRowLanes;

 public:
  // A step's key, before its index has been read.
  struct Source {
    Watch index;
    int row;
    int job;

    __device__ __forceinline__ Lookup with(int2 halves) const { return {halves, row, job}; }
  };

  __device__ __forceinline__ Feed(const Params& params, const Seat& seat, const JobList<Traits>& jobs)
      : params_(params),
        problem_(params.problem),
        cache_(params.problem.cache),
        jobs_(jobs),
        way_(seat.way),
        kv_head_(params.packing.kv_head(seat.pack)),
        tile_(jobs[0].segment.tiles.begin) {}

  // Moves on by a step. This is AttentionProblem::place, without its read.
  __device__ __forceinline__ Source next() {
    const Job::Keys keys = jobs_[job_].keys;
    const core::KeyTiles line = Job::known<Traits>(keys.line);
    const int column = ((tile_ << params_.ways_log2) + way_) * Traits::kStepKeys + lane_index() % Traits::kStepKeys;
    const int position = line.keys(column).begin;
    const bool exists = column < line.count();
    const std::int64_t entry =
        keys.request_index * params_.indices_per_request + params_.keys_per_index.quotient(position);
    const bool ends_job = ++tile_ == keys.end_tile;
    job_ += ends_job;
    tile_ = ends_job ? 0 : tile_;
    return {Watch::of(params_.key_indices, entry, exists, keys.request_index),
            exists ? params_.keys_per_index.remainder(position) : -1, keys.number};
  }

  // A row can be outside its page only while the offsets that it came from are changing.
  __device__ __forceinline__ KeyAddresses addresses_of(Lookup lookup) const {
    const unsigned page = problem_.kv_offsets ? 0 : lookup.index.x;
    const unsigned row = lookup.row + static_cast<unsigned>(problem_.kv_offsets ? lookup.index.x : 0);
    const bool exists = lookup.row >= 0 & lookup.index.y == 0 & cache_.has_page(page) & row < cache_.page_size;
    const std::byte* key = cache_.keys.rows.at(page, row, kv_head_);
    return {exists ? key : nullptr, cache_.values.rows.at(page, row, kv_head_)};
  }

  __device__ __forceinline__ void prefetch(KeyAddresses row) const {
    constexpr int kLanesPerKey = kWarpSize / Traits::kStepKeys;
#pragma unroll
    for (int line = 0; line * kLineBytes < Keys::kChunks * sizeof(uint4); line += kLanesPerKey) {
      const int byte = (line + lane_index() / Traits::kStepKeys) * kLineBytes;
      const int column = Traits::kIsFp8 ? byte : byte / 2;
      if (row.key && column < cache_.keys.width) prefetch_line(row.key + byte);
      if (row.key && column < cache_.values.width) prefetch_line(row.value + byte);
    }
  }

  // Readies a stage's next step, and tells whether there is one.
  __device__ __forceinline__ bool resolve(Lookup lookup, Stage<Traits>& stage) {
    const KeyAddresses addresses = addresses_of(lookup);
    bad_jobs_ |= static_cast<unsigned>(lookup.row >= 0 & !addresses.key) << (lookup.job & (kWarpSize - 1));
    stage.addresses[lane_index()] = addresses;
    return __any_sync(kAllLanes, lookup.job != Job::kNone);
  }

  // The index arrives with the stage's next copies.
  __device__ __forceinline__ static void look_up(const Source& source, Stage<Traits>& stage) {
    Lookup& lookup = stage.lookups[lane_index()];
    const Watch& index = source.index;
    lookup = source.with(index.halves);
    copy_word_if(lookup.index.x, index.entry, index.entry != nullptr);
    copy_word_if(lookup.index.y, index.entry + 1, index.entry && index.is_64_bit);
  }

  // Starts the copies of a step that has been resolved, and ends their group. The warp has left the stage.
  __device__ __forceinline__ void request(Stage<Traits>& stage, bool exists) const {
    if (exists) copy_rows(stage);
    cutlass::arch::cp_async_fence();
  }

  // Waits for this thread's part of the oldest step of a full ring.
  __device__ __forceinline__ void await_step() const {
    if (Traits::stages(params_) == 1) return cutlass::arch::cp_async_wait<0>();
    cutlass::arch::cp_async_wait<kMostStages - 1>();
  }

  // Whether a page that the warp multiplied by in job n lies outside the cache.
  __device__ __forceinline__ bool met_bad_page(int n) const {
    const bool own = bad_jobs_ >> n & 1;
    return params_.shares_keys ? __syncthreads_or(own) : __any_sync(kAllLanes, own);
  }

 private:
  __device__ __forceinline__ void copy_rows(Stage<Traits>& stage) const {
    const int first_row = lane_index() / kRowLanes;
    const int first_chunk = lane_index() % kRowLanes;
    const std::uint64_t policy = eviction_policy(params_.reads_once);
    KeyAddresses rows[Traits::kStepKeys / kRowsAtOnce];
#pragma unroll
    for (int row = 0; row < Traits::kStepKeys; row += kRowsAtOnce) {
      rows[row / kRowsAtOnce] = stage.addresses[row + first_row];
    }
#pragma unroll
    for (int row = 0; row < Traits::kStepKeys; row += kRowsAtOnce) {
      const KeyAddresses& from = rows[row / kRowsAtOnce];
      const auto copy_row = [&]<class Rows>(Rows, const std::byte* source, int width) {
        // ptxas 13.0 emits an illegal instruction for a copy with a cache hint if its target has a uniform part.
        const unsigned first =
            (__cvta_generic_to_shared(stage.rows) + Rows::offset_of(first_row, first_chunk)) | opaque_zero(params_);
        const uint4* chunks = reinterpret_cast<const uint4*>(source) + first_chunk;
#pragma unroll
        for (int chunk = 0; chunk < Rows::kChunks; chunk += kRowLanes) {
          copy_chunk(Rows::moved(0U, first, row, chunk), chunks + chunk,
                     from.key != nullptr && (first_chunk + chunk) * Traits::kChunkValues < width, policy);
        }
      };
      copy_row(Keys{}, from.key, cache_.keys.width);
      copy_row(Values{}, from.value, cache_.values.width);
    }
  }

  const Params& params_;
  const core::AttentionProblem& problem_;
  const core::KvCache& cache_;
  const JobList<Traits>& jobs_;
  const int way_;
  const int kv_head_;
  int job_ = 0;  // this and the tile are the next to be looked up
  int tile_;
  unsigned bad_jobs_ = 0;
};

}  // namespace latentia::gpu::mma_attention

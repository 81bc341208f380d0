// Decodes a token of a cache of codes into its linear rows.
#pragma once

#include "cuda/cache/lane_runs.cuh"

namespace latentia::gpu {

template <int kLanes, bool kIsWide>
class TokenDecoder {
  using Runs = LaneRuns<kLanes, kIsWide>;

 public:
  __device__ __forceinline__ TokenDecoder(const core::PagedCache& cache, const SlotToken<kLanes>& token)
      : cache_(cache), place_(token.place), runs_{cache, token}, cached_(runs_.cached()), linear_(runs_.linear()) {}

  __device__ __forceinline__ void decode() const {
    if (cache_.format == core::Format::kInt8) return decode_integers<false>();
    if (cache_.format == core::Format::kInt4) return decode_integers<true>();
    decode_e4m3();
  }

 private:
  __device__ __forceinline__ void decode_e4m3() const {
    const int shift = runs_.group_shift();
    uint2 codes[Runs::kCount] = {};
    float scales[Runs::kCount] = {};
    uint2 last_halves{};
    runs_.for_each([&](int run, int index) {
      if (runs_.is_unscaled(run)) {
        codes[run] = Runs::RopeHalves::load(cached_[run], 2 * index);
        last_halves = Runs::RopeHalves::load(cached_[run], 2 * index + 1);
      } else {
        codes[run] = Runs::Bytes::load(cached_[run], index);
      }
    });
    runs_.for_each(
        [&](int run, int index) { scales[run] = core::read_scale(cache_, place_, index * core::kCodeRun >> shift); });
    runs_.for_each([&](int run, int index) {
      Runs::Halves::store(linear_[run], index,
                          runs_.is_unscaled(run) ? uint4{codes[run].x, codes[run].y, last_halves.x, last_halves.y}
                                                 : narrowed(from_e4m3(codes[run], scales[run]), cache_.dtype));
    });
  }

  template <bool kIsInt4>
  __device__ __forceinline__ void decode_integers() const {
    uint2 codes[Runs::kCount] = {};
    runs_.for_each([&](int run, int index) {
      codes[run] = kIsInt4 ? uint2{Runs::Nibbles::load(cached_[run], index)} : Runs::Bytes::load(cached_[run], index);
    });
    const core::Affine affine = core::read_affine(cache_, place_);
    runs_.for_each([&](int run, int index) {
      Runs::Halves::store(linear_[run], index, narrowed(from_integers<kIsInt4>(codes[run], affine), cache_.dtype));
    });
  }

  const core::PagedCache& cache_;
  const core::KeyPlace place_;
  const Runs runs_;
  const typename Runs::Parts cached_;
  const typename Runs::Parts linear_;
};

}  // namespace latentia::gpu

// Encodes a token into a cache of codes.
//
// Its scales depend on all its values, so a lane holds its share until they are known. 16-bit values wait in pairs, as
// they were loaded. Half the registers let more warps run, and those keep memory busy while others compute.
#pragma once

#include <cstdint>

#include "cuda/cache/lane_runs.cuh"
#include "cuda/cache/rope.cuh"

namespace latentia::gpu {

template <class Element, int kLanes, bool kIsWide>
class TokenEncoder {
  using Runs = LaneRuns<kLanes, kIsWide>;
  using Elements = Loaded<Element, core::kCodeRun>;
  static constexpr int kRope = Runs::kRope;

 public:
  __device__ __forceinline__ TokenEncoder(const core::SlotCopy& copy, SlotToken<kLanes>& token)
      : copy_(copy), cache_(copy.cache), token_(token), runs_{copy.cache, token} {}

  // Called by the whole warp, before the token is located. Padding is encoded too, and only its stores are left out.
  __device__ __forceinline__ void encode() {
    const auto linear = runs_.linear();
    runs_.for_each(
        [&](int run, int index) { held_[run] = Access<Elements, Element, kIsWide>::load(linear[run], index); });
    const Elements partners = load_partners();
    token_.locate(copy_);
    const Run rope = turned_rope(partners);
    if constexpr (sizeof(Element) == 2) {  // as the rows of integer codes are
      if (cache_.format == core::Format::kInt8) return encode_integers<false>(rope);
      if (cache_.format == core::Format::kInt4) return encode_integers<true>(rope);
    }
    if (core::has_fixed_scale(cache_)) return encode_under_fixed_scale(rope);
    encode_in_groups(rope);
  }

 private:
  using RunTurn = Turn<core::kCodeRun>;

  __device__ __forceinline__ int rope_column() const { return token_.lane() * core::kCodeRun; }
  __device__ __forceinline__ bool is_turned(int i) const { return rope_column() + i < copy_.rotation.width(); }

  __device__ __forceinline__ Elements load_partners() const {
    if (!kIsWide || !is_turned(0) || !RunTurn::has_partners(copy_.rotation)) return {};
    return Elements::at(token_.rope, RunTurn::partner_column(copy_.rotation, rope_column()));
  }

  __device__ __forceinline__ Run turned_rope(const Elements& partners) const {
    if (kIsWide && is_turned(0))
      return RunTurn(copy_.rotation, token_.position(copy_), rope_column())(held_[kRope], partners);
    Run run = held_[kRope].floats();
#pragma unroll
    for (int i = 0; i < core::kCodeRun; ++i) {
      if (kIsWide || !is_turned(i)) continue;
      run.values[i] =
          load_turned<Element, 1>(copy_.rotation, token_.position(copy_), token_.rope, rope_column() + i).values[0];
    }
    return run;
  }

  template <bool kIsInt4>
  __device__ __forceinline__ void encode_integers(const Run& rope) {
    held_[kRope] = Elements::rounded(rope);
    Extremes<Element> extremes;
    runs_.for_each([&](int run, int /*index*/) { extremes.add(held_[run]); });
    const auto [lowest, highest] = extremes.template of_lanes<kLanes>();
    if (!token_.is_in(cache_)) return;
    const core::AffineEncoder encoder(cache_, lowest, highest);
    if (token_.lane() == 0) encoder.write_pair(cache_, token_.place);
    const auto cached = runs_.cached();
    runs_.for_each([&](int run, int index) {
      const uint2 codes = to_integers<kIsInt4>(held_[run].floats(), encoder);
      kIsInt4 ? Runs::Nibbles::store(cached[run], index, codes.x) : Runs::Bytes::store(cached[run], index, codes);
    });
  }

  __device__ __forceinline__ void encode_under_fixed_scale(const Run& rope) const {
    if (!token_.is_in(cache_)) return;
    const float scale = core::read_scale(cache_, token_.place, 0);
    const float inverse = __frcp_rn(scale);
    const auto cached = runs_.cached();
    runs_.for_each([&](int run, int index) {
      if (runs_.is_unscaled(run)) return store_unscaled(cached[run], index, rope);
      const auto divide = [&](float value) { return quotient_of(value, scale, inverse); };
      Runs::Bytes::store(cached[run], index, to_e4m3(run == kRope ? rope : held_[run].floats(), divide));
    });
  }

  // Only packed formats have groups.
  __device__ __forceinline__ void encode_in_groups(const Run& rope) {
    float largest[kRope];
    find_largest(largest);
    if (!token_.is_in(cache_)) return;
    store_scales(largest);
    const auto cached = runs_.cached();
    runs_.for_each([&](int run, int index) {
      if (run == kRope) return store_unscaled(cached[run], index, rope);
      // The inverse of a power of two.
      const float inverse = __uint_as_float(2 * __float_as_uint(1) - __float_as_uint(core::group_scale(largest[run])));
      const auto divide = [&](float value) { return value * inverse; };
      Runs::Bytes::store(cached[run], index, to_e4m3(held_[run].floats(), divide));
    });
  }

  // The largest finite magnitude in each latent run's group. Infinite values become NaN on the way.
  __device__ __forceinline__ void find_largest(float (&largest)[kRope]) {
    const int shift = runs_.group_shift();
#pragma unroll
    for (int run = 0; run < kRope; ++run) largest[run] = largest_finite(held_[run]);
#pragma unroll
    for (int bit = 1; bit < kLanes; bit *= 2) {
      if (bit * core::kCodeRun >> shift != 0) break;
#pragma unroll
      for (float& own : largest) own = fmaxf(own, __shfl_xor_sync(kAllLanes, own, bit));
    }
#pragma unroll
    for (int bit = 1; bit < kRope; bit *= 2) {
      if (bit * Runs::kStepColumns >> shift != 0) break;
#pragma unroll
      for (int run = 0; run < kRope; ++run) {
        if (run & bit) largest[run] = largest[run ^ bit] = fmaxf(largest[run], largest[run ^ bit]);
      }
    }
  }

  // Of the 4 lanes that have 32 adjacent values, and so one scale in each run, each stores every fourth run's. So a
  // token's scales go in one or two instructions.
  __device__ __forceinline__ void store_scales(const float (&largest)[kRope]) const {
    constexpr int kKin = 4;
    const int shift = runs_.group_shift();
    const int kin = token_.lane() % kKin;
#pragma unroll
    for (int first = 0; first < kRope; first += kKin) {
      float own = 0;
#pragma unroll
      for (int run = first; run < core::smaller(first + kKin, kRope); ++run) {
        const float scale = core::group_scale(largest[run]);
        if (run == first + kin) own = scale;
      }
      const int column = (first + kin) * Runs::kStepColumns + (token_.lane() - kin) * core::kCodeRun;
      const int group = column >> shift;
      if (column < cache_.latent.width && column == group << shift) core::write_scale(cache_, token_.place, group, own);
    }
  }

  // A bf16 value that is not turned keeps its bits.
  __device__ __forceinline__ void store_unscaled(std::byte* row, int index, const Run& rope) const {
    const auto kept = [&](int i) {
      return __byte_perm(__float_as_uint(rope.values[i]), __float_as_uint(rope.values[i + 1]), 0x7632);
    };
    const bool is_kept = std::is_same_v<Element, __nv_bfloat16> && !is_turned(0);
    const uint4 words = is_kept ? uint4{kept(0), kept(2), kept(4), kept(6)} : narrowed(rope, core::Dtype::kBfloat16);
    if (kIsWide && cache_.rope.is_aligned(sizeof(uint4))) return Runs::Halves::store(row, index, words);
    Runs::RopeHalves::store(row, 2 * index, {words.x, words.y});
    Runs::RopeHalves::store(row, 2 * index + 1, {words.z, words.w});
  }

  const core::SlotCopy& copy_;
  const core::PagedCache& cache_;
  SlotToken<kLanes>& token_;
  const Runs runs_;
  Elements held_[Runs::kCount] = {};
};

}  // namespace latentia::gpu

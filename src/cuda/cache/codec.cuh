// Encodes a token into a cache of codes, and decodes one. A token's lanes take turns at its latent runs, so that their
// accesses are contiguous, and the first eight also have a rotary run each.
#pragma once

#include <cstdint>

#include "cuda/cache/rope.cuh"
#include "cuda/cache/runs.cuh"
#include "cuda/cache/token.cuh"

namespace latentia::gpu {

template <int kLanes, bool kIsWide>
class Codec {
 public:
  __device__ __forceinline__ Codec(const core::SlotCopy& copy, SlotToken<kLanes>& token)
      : copy_(copy), cache_(copy.cache), token_(token) {}

  // Called by the whole warp, before the token is located. Padding is encoded too, and only its stores are left out.
  __device__ __forceinline__ void encode() const {
    Run runs[kRuns];
    with_element(copy_.dtype, [&]<class Element>(Element) { load_and_rotate<Element>(runs); });
    if constexpr (!kIsWide) rotate_each(runs[kRopeRun]);
    if (cache_.format == core::Format::kInt8) return encode_integers<false>(runs);
    if (cache_.format == core::Format::kInt4) return encode_integers<true>(runs);
    encode_e4m3(runs);
  }

  __device__ __forceinline__ void decode() const {
    if (cache_.format == core::Format::kInt8) return decode_integers<false>();
    if (cache_.format == core::Format::kInt4) return decode_integers<true>();
    decode_e4m3();
  }

 private:
  using Token = SlotToken<kLanes>;
  using Bytes = Access<uint2, std::uint8_t, kIsWide>;
  using Nibbles = Access<std::uint32_t, std::uint8_t, kIsWide>;
  using Halves = Access<uint4, std::uint16_t, kIsWide>;
  using RopeHalves = Access<uint2, std::uint16_t, kIsWide>;  // a packed format aligns them to 8 bytes only

  static constexpr int kStepColumns = kLanes * core::kCodeRun;
  static constexpr int kRopeRun = core::kMostCodedLatent / kStepColumns;  // after the lane's latent runs
  static constexpr int kRuns = kRopeRun + 1;
  static_assert(kStepColumns >= core::kMostCodedRope);

  __device__ __forceinline__ static int index_of(int run) { return run % kRopeRun * kLanes + Token::lane(); }
  __device__ __forceinline__ const core::PagedRows& part(int run) const {
    return run == kRopeRun ? cache_.rope : cache_.latent;
  }
  __device__ __forceinline__ std::byte* linear(int run) const { return run == kRopeRun ? token_.rope : token_.latent; }
  __device__ __forceinline__ std::byte* cached(int run) const { return token_.in(part(run)); }
  __device__ __forceinline__ bool is_unscaled(int run) const {
    return run == kRopeRun && core::is_packed_fp8(cache_.format);
  }

  // Calls visit(run, index) for those of the lane's runs that exist. The index counts the runs of its part.
  __device__ __forceinline__ void for_each_run(auto visit) const {
#pragma unroll
    for (int run = 0; run < kRuns; ++run) {
      if (index_of(run) * core::kCodeRun < part(run).width) visit(run, index_of(run));
    }
  }

  __device__ __forceinline__ bool is_turned(int i) const {
    return Token::lane() * core::kCodeRun + i < copy_.rotation.width();
  }

  template <class Element>
  __device__ __forceinline__ void load_and_rotate(Run (&runs)[kRuns]) const {
    using Elements = Loaded<Element, core::kCodeRun>;
    using RunTurn = Turn<core::kCodeRun>;
    const core::Rope& rope = copy_.rotation;
    const int column = Token::lane() * core::kCodeRun;
    Elements loaded[kRuns] = {};  // all are asked for before the first is used
    Elements partners = {};
    for_each_run([&](int run, int index) { loaded[run] = Access<Elements, Element, kIsWide>::load(linear(run), index); });
    if (kIsWide && is_turned(0) && RunTurn::has_partners(rope)) {
      partners = Elements::at(token_.rope, RunTurn::partner_column(rope, column));
    }
    token_.locate(copy_);
    if (kIsWide && is_turned(0)) {
      runs[kRopeRun] = RunTurn(rope, token_.position, column)(loaded[kRopeRun], partners);
    } else {
      runs[kRopeRun] = loaded[kRopeRun].floats();
    }
#pragma unroll
    for (int run = 0; run < kRopeRun; ++run) runs[run] = loaded[run].floats();
  }

  __device__ __forceinline__ void rotate_each(Run& run) const {
#pragma unroll
    for (int i = 0; i < core::kCodeRun; ++i) {
      const int column = Token::lane() * core::kCodeRun + i;
      if (!is_turned(i)) continue;
      run.values[i] = load_turned<1>(copy_.rotation, token_.position, token_.rope, copy_.dtype, column).values[0];
    }
  }

  // Several scales each serve a power of two of values, from 32 up. A single one serves any width.
  __device__ __forceinline__ int group_shift() const {
    return cache_.scales.width == 1 ? __ffs(core::kMostCodedLatent) - 1
                                    : __ffs(cache_.latent.width / cache_.scales.width) - 1;
  }

  __device__ __forceinline__ void encode_e4m3(Run (&runs)[kRuns]) const {
    const auto store_runs = [&](auto divide) {
      for_each_run([&](int run, int index) {
        if (is_unscaled(run)) return store_unscaled(runs[run], index);
        Bytes::store(cached(run), index, to_e4m3(runs[run], [&](float value) { return divide(value, run); }));
      });
    };
    if (core::has_fixed_scale(cache_)) {
      if (!token_.is_in(cache_)) return;
      const float scale = core::read_scale(cache_, token_.place, 0);
      const float inverse = __frcp_rn(scale);
      return store_runs([&](float value, int /*run*/) { return quotient_of(value, scale, inverse); });
    }
    float largest[kRopeRun];
    find_largest(runs, largest);
    if (!token_.is_in(cache_)) return;
    float inverses[kRuns] = {};
    store_scales(largest, inverses);
    store_runs([&](float value, int run) { return value * inverses[run]; });
  }

  // The largest finite magnitude in each run's group. Infinite values become NaN on the way.
  __device__ __forceinline__ void find_largest(Run (&runs)[kRuns], float (&largest)[kRopeRun]) const {
    const int shift = group_shift();
#pragma unroll
    for (int run = 0; run < kRopeRun; ++run) {
      largest[run] = 0;
#pragma unroll
      for (float& value : runs[run].values) {
        value = finite_or_nan(value);
        largest[run] = fmaxf(largest[run], fabsf(value));
      }
    }
#pragma unroll
    for (int bit = 1; bit < kLanes; bit *= 2) {
      if (bit * core::kCodeRun >> shift != 0) break;
#pragma unroll
      for (int run = 0; run < kRopeRun; ++run) {
        largest[run] = fmaxf(largest[run], __shfl_xor_sync(kAllLanes, largest[run], bit));
      }
    }
#pragma unroll
    for (int bit = 1; bit < kRopeRun; bit *= 2) {
      if (bit * kStepColumns >> shift != 0) break;
#pragma unroll
      for (int run = 0; run < kRopeRun; ++run) {
        if (run & bit) largest[run] = largest[run ^ bit] = fmaxf(largest[run], largest[run ^ bit]);
      }
    }
  }

  // Gives their inverses, which are exact. Of the 4 lanes that have 32 adjacent values, and so one scale in each run,
  // each stores every fourth run's. So a token's scales go in one or two instructions.
  __device__ __forceinline__ void store_scales(const float (&largest)[kRopeRun], float (&inverses)[kRuns]) const {
    constexpr int kKin = 4;
    const int shift = group_shift();
    const int kin = Token::lane() % kKin;
#pragma unroll
    for (int first = 0; first < kRopeRun; first += kKin) {
      float own = 0;
#pragma unroll
      for (int run = first; run < core::smaller(first + kKin, kRopeRun); ++run) {
        const float scale = core::group_scale(largest[run]);
        inverses[run] = __uint_as_float(2 * __float_as_uint(1) - __float_as_uint(scale));
        if (run == first + kin) own = scale;
      }
      const int column = (first + kin) * kStepColumns + (Token::lane() - kin) * core::kCodeRun;
      const int group = column >> shift;
      if (column < cache_.latent.width && column == group << shift) core::write_scale(cache_, token_.place, group, own);
    }
  }

  // A bf16 value that is not turned keeps its bits.
  __device__ __forceinline__ void store_unscaled(const Run& run, int index) const {
    const auto kept = [&](int i) {
      return __byte_perm(__float_as_uint(run.values[i]), __float_as_uint(run.values[i + 1]), 0x7632);
    };
    const bool is_kept = copy_.dtype == core::Dtype::kBfloat16 && !is_turned(0);
    const uint4 words = is_kept ? uint4{kept(0), kept(2), kept(4), kept(6)} : narrowed(run, core::Dtype::kBfloat16);
    if (kIsWide && cache_.rope.is_aligned(sizeof(uint4))) return Halves::store(cached(kRopeRun), index, words);
    RopeHalves::store(cached(kRopeRun), 2 * index, {words.x, words.y});
    RopeHalves::store(cached(kRopeRun), 2 * index + 1, {words.z, words.w});
  }

  __device__ __forceinline__ void decode_e4m3() const {
    const int shift = group_shift();
    uint2 codes[kRuns] = {};
    float scales[kRuns] = {};
    uint2 last_halves{};
    for_each_run([&](int run, int index) {
      if (is_unscaled(run)) {
        codes[run] = RopeHalves::load(cached(run), 2 * index);
        last_halves = RopeHalves::load(cached(run), 2 * index + 1);
      } else {
        codes[run] = Bytes::load(cached(run), index);
      }
    });
    for_each_run([&](int run, int index) {
      scales[run] = core::read_scale(cache_, token_.place, index * core::kCodeRun >> shift);
    });
    for_each_run([&](int run, int index) {
      Halves::store(linear(run), index,
                    is_unscaled(run) ? uint4{codes[run].x, codes[run].y, last_halves.x, last_halves.y}
                                     : narrowed(from_e4m3(codes[run], scales[run]), cache_.dtype));
    });
  }

  template <bool kIsInt4>
  __device__ __forceinline__ void encode_integers(Run (&runs)[kRuns]) const {
#pragma unroll
    for (float& value : runs[kRopeRun].values) {  // turned values are rounded to the cache's dtype first
      value = cache_.dtype == core::Dtype::kFloat16 ? __half2float(__float2half_rn(value))
                                                    : __bfloat162float(__float2bfloat16_rn(value));
    }
    float lowest = core::kInf;
    float highest = -core::kInf;
    float spoilt = 0;  // becomes NaN with any value that is not finite
    for_each_run([&](int run, int /*index*/) {
#pragma unroll
      for (const float value : runs[run].values) {
        lowest = fminf(lowest, value);
        highest = fmaxf(highest, value);
        spoilt = fmaf(value, 0, spoilt);
      }
    });
    lowest = reduce_lanes<1, kLanes / 2>(lowest, [](float a, float b) { return fminf(a, b); });
    highest = reduce_lanes<1, kLanes / 2>(highest, kLarger);
    spoilt = reduce_lanes<1, kLanes / 2>(spoilt, kSum);
    if (!token_.is_in(cache_)) return;
    const core::AffineEncoder encoder(cache_, lowest + spoilt, highest);
    if (Token::lane() == 0) encoder.write_pair(cache_, token_.place);
    for_each_run([&](int run, int index) {
      const uint2 codes = to_integers<kIsInt4>(runs[run], encoder);
      kIsInt4 ? Nibbles::store(cached(run), index, codes.x) : Bytes::store(cached(run), index, codes);
    });
  }

  template <bool kIsInt4>
  __device__ __forceinline__ void decode_integers() const {
    uint2 codes[kRuns] = {};
    for_each_run([&](int run, int index) {
      codes[run] = kIsInt4 ? uint2{Nibbles::load(cached(run), index)} : Bytes::load(cached(run), index);
    });
    const core::Affine affine = core::read_affine(cache_, token_.place);
    for_each_run([&](int run, int index) {
      Halves::store(linear(run), index, narrowed(from_integers<kIsInt4>(codes[run], affine), cache_.dtype));
    });
  }

  const core::SlotCopy& copy_;
  const core::PagedCache& cache_;
  Token& token_;
};

}  // namespace latentia::gpu

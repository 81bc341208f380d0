// A run of 8 values in each of the forms that a cache or a linear row has.
#pragma once

#include <cuda_fp8.h>

#include <cstddef>
#include <cstdint>

#include "core/fp8.h"
#include "core/integer_codes.h"
#include "cuda/tile/bits.cuh"
#include "cuda/tile/fp8_decode.cuh"

namespace latentia::gpu {

using Run = Packet<float, core::kCodeRun>;

// Adjacent values as memory has them. Taking 16-bit values out of their words would wait for the load.
template <class Element, int kCount>
struct Loaded {
  static constexpr int kPerWord = sizeof(Element) == 2 && kCount > 1 ? 2 : 1;

  Packet<std::conditional_t<kPerWord == 2, std::uint32_t, Element>, kCount / kPerWord> words;

  __device__ __forceinline__ static Loaded at(const std::byte* row, int column) {
    return *reinterpret_cast<const Loaded*>(reinterpret_cast<const Element*>(row) + column);
  }

  __device__ __forceinline__ static Loaded rounded(const Packet<float, kCount>& floats) {
    Loaded all;
#pragma unroll
    for (int i = 0; i < kCount; i += kPerWord) {
      if constexpr (kPerWord == 1) {
        all.words.values[i] = static_cast<Element>(floats.values[i]);
      } else {
        all.words.values[i / 2] = pack_pair<Element>(floats.values[i], floats.values[i + 1]);
      }
    }
    return all;
  }

  __device__ __forceinline__ float operator[](int i) const {
    const auto word = words.values[i / kPerWord];
    if constexpr (kPerWord == 1) {
      return static_cast<float>(word);
    } else if constexpr (std::is_same_v<Element, __half>) {
      return __half2float(__ushort_as_half(word >> i % 2 * 16));
    } else {
      return __uint_as_float(i % 2 == 0 ? word << 16 : word & 0xffff0000U);
    }
  }

  __device__ __forceinline__ Packet<float, kCount> floats() const {
    Packet<float, kCount> all;
#pragma unroll
    for (int i = 0; i < kCount; ++i) all.values[i] = (*this)[i];
    return all;
  }
};

// With kIsWide a `Whole` moves at once, and otherwise a `Piece` at a time. Both count in wholes.
template <class Whole, class Piece, bool kIsWide>
struct Access {
  static constexpr int kPieces = sizeof(Whole) / sizeof(Piece);

  __device__ __forceinline__ static Whole load(const std::byte* row, int index) {
    if constexpr (kIsWide) {
      return reinterpret_cast<const Whole*>(row)[index];
    } else {
      Piece pieces[kPieces];
#pragma unroll
      for (int i = 0; i < kPieces; ++i) pieces[i] = reinterpret_cast<const Piece*>(row)[index * kPieces + i];
      Whole whole;
      memcpy(&whole, pieces, sizeof whole);
      return whole;
    }
  }

  __device__ __forceinline__ static void store(std::byte* row, int index, Whole whole) {
    if constexpr (kIsWide) {
      reinterpret_cast<Whole*>(row)[index] = whole;
    } else {
      Piece pieces[kPieces];
      memcpy(pieces, &whole, sizeof whole);
#pragma unroll
      for (int i = 0; i < kPieces; ++i) reinterpret_cast<Piece*>(row)[index * kPieces + i] = pieces[i];
    }
  }
};

// As the CPU rounds: any NaN becomes one quiet NaN in bf16.
__device__ __forceinline__ uint4 narrowed(const Run& run, core::Dtype dtype) {
  std::uint32_t words[4];
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    if (dtype == core::Dtype::kFloat16) {
      words[i] = pack_pair<__half>(run.values[2 * i], run.values[2 * i + 1]);
    } else {
      const std::uint32_t pair = pack_pair<__nv_bfloat16>(run.values[2 * i], run.values[2 * i + 1]);
      words[i] = pair & ~(__vcmpeq2(pair, 0x7fff7fff) & 0x003f003f);
    }
  }
  return {words[0], words[1], words[2], words[3]};
}

// The largest finite magnitude. It turns the run's infinities into NaN, and leaves any other value as it is.
template <class Element>
__device__ __forceinline__ float largest_finite(Loaded<Element, core::kCodeRun>& run) {
  if constexpr (sizeof(Element) == 2) {
    Pair<Element> largest{};
#pragma unroll
    for (std::uint32_t& word : run.words.values) {
      const auto pair = pair_of<Pair<Element>>(word);
      const auto finite = pair * Pair<Element>{} + pair;
      word = word_of(finite);
      largest = __hmax2(largest, __habs2(finite));
    }
    return fmaxf(__low2float(largest), __high2float(largest));
  } else {
    float largest = 0;
#pragma unroll
    for (float& value : run.words.values) {
      value = fmaf(value, 0, value);
      largest = fmaxf(largest, fabsf(value));
    }
    return largest;
  }
}

// The least and the greatest of 16-bit values. Any NaN makes both NaN.
template <class Element>
class Extremes {
  using Two = Pair<Element>;

 public:
  __device__ __forceinline__ void add(const Loaded<Element, core::kCodeRun>& run) {
#pragma unroll
    for (const std::uint32_t word : run.words.values) {
      lowest_ = __hmin2_nan(lowest_, pair_of<Two>(word));
      highest_ = __hmax2_nan(highest_, pair_of<Two>(word));
    }
  }

  // Of kLanes adjacent lanes. Called by the whole warp.
  template <int kLanes>
  __device__ __forceinline__ float2 of_lanes() const {
    // By bits: when an fp16 pair is taken apart after a negation or __habs2, ptxas 13.0 applies that to one half only.
    const std::uint32_t negated = word_of(lowest_) ^ 0x80008000U;
    Two both = __hmax2_nan(pair_of<Two>(__byte_perm(negated, word_of(highest_), 0x5410)),
                           pair_of<Two>(__byte_perm(negated, word_of(highest_), 0x7632)));
#pragma unroll
    for (int bit = 1; bit < kLanes; bit *= 2) both = __hmax2_nan(both, __shfl_xor_sync(kAllLanes, both, bit));
    return {-__low2float(both), __high2float(both)};
  }

 private:
  Two lowest_ = pair_of<Two>(pack_pair<Element>(core::kInf, core::kInf));
  Two highest_ = -lowest_;
};

// What core::quantize encodes. One correction makes a product with the inverse the quotient.
__device__ __forceinline__ float quotient_of(float value, float scale, float inverse) {
  const float rough = value * inverse;
  // Far past the last code it only matters that a finite value saturates, and an infinite one becomes NaN.
  return fabsf(rough) < 2 * core::kMaxE4m3 ? fmaf(fmaf(rough, scale, -value), -inverse, rough) : fmaf(value, 0, rough);
}

// The codes of divide(value), which saturate.
__device__ __forceinline__ uint2 to_e4m3(const Run& run, auto divide) {
  const auto quotient = [&](int i) { return divide(run.values[i]); };
  const auto pair = [&](int i) -> std::uint32_t {
#if __CUDA_ARCH__ >= 890
    return __nv_cvt_float2_to_fp8x2({quotient(i), quotient(i + 1)}, __NV_SATFINITE, __NV_E4M3);
#else
    return core::encode_e4m3(quotient(i)) | core::encode_e4m3(quotient(i + 1)) << 8;
#endif
  };
  return {pair(0) | pair(2) << 16, pair(4) | pair(6) << 16};
}

__device__ __forceinline__ Run from_e4m3(uint2 codes, float scale) {
  Run run;
#pragma unroll
  for (int i = 0; i < core::kCodeRun; i += 2) {
    const auto pair = static_cast<std::uint16_t>((i < 4 ? codes.x : codes.y) >> i % 4 * 8);
#if __CUDA_ARCH__ >= 890
    const float2 values = __half22float2(__nv_cvt_fp8x2_to_halfraw2(pair, __NV_E4M3));
#else
    const float2 values{core::decode_e4m3(pair & 0xff), core::decode_e4m3(pair >> 8)};
#endif
    run.values[i] = values.x * scale;
    run.values[i + 1] = values.y * scale;
  }
  return run;
}

// An int4 run is the first word alone.
template <bool kIsInt4>
__device__ __forceinline__ uint2 to_integers(const Run& run, const core::AffineEncoder& encoder) {
  uint2 codes{};
#pragma unroll
  for (int i = 0; i < core::kCodeRun; ++i) {
    (kIsInt4 || i < 4 ? codes.x : codes.y) |= encoder.code(run.values[i])
                                              << (kIsInt4 ? core::int4_shift(i) : i % 4 * 8);
  }
  return codes;
}

template <bool kIsInt4>
__device__ __forceinline__ Run from_integers(uint2 codes, core::Affine affine) {
  Run run;
#pragma unroll
  for (int i = 0; i < core::kCodeRun; ++i) {
    const std::uint32_t code =
        kIsInt4 ? codes.x >> core::int4_shift(i) & 0xf : (i < 4 ? codes.x : codes.y) >> i % 4 * 8 & 0xff;
    // A conversion instruction would be four times slower.
    run.values[i] = affine.decode(__uint_as_float(code | __float_as_uint(0x1p23F)) - 0x1p23F);
  }
  return run;
}

}  // namespace latentia::gpu

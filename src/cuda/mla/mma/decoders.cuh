// Turns a warp's slice of the keys in a stage into 16-bit operands. Nothing after this knows the cache's format.
#pragma once

#include "core/fp8.h"
#include "core/integer_codes.h"
#include "cuda/mla/mma/ring.cuh"
#include "cuda/tile/fp8_decode.cuh"
#include "cuda/tile/integer_decode.cuh"

namespace latentia::gpu::latent_mma {

inline constexpr int kBlockKeys = 8;
inline constexpr int kLaneWidth = kSliceWidth / 4;
inline constexpr int kLanePairs = kLaneWidth / 2;

// What lane 4g + t has of key g of a block, or of query row g: the channels from 16t on of its warp's slice, and rotary
// channels 2t and 2t + 1. A sum over channels may take them in any order, so these are operands as they are.
struct Slice {
  std::uint32_t pairs[kLanePairs];
  std::uint32_t rope;

  __device__ __forceinline__ static Slice of(uint4 low, uint4 high, std::uint32_t rope) {
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}, rope};
  }
};

template <class T>
__device__ __forceinline__ T read(const std::byte* from) {
  return *reinterpret_cast<const T*>(from);
}

// Calls `convert` with a word and which of its halves to take, for each pair of 8-bit codes.
__device__ __forceinline__ Slice slice_of_bytes(uint4 codes, std::uint32_t rope, auto convert) {
  const std::uint32_t words[] = {codes.x, codes.y, codes.z, codes.w};
  Slice slice{.rope = word_of(convert(rope, 0))};
#pragma unroll
  for (int j = 0; j < kLanePairs; ++j) slice.pairs[j] = word_of(convert(words[j / 2], j % 2));
  return slice;
}

// Exactly, and with no instruction that Ada added. A NaN code makes all the lane's values NaN, which is as good: any
// score that it is part of is NaN, and so is that row's output.
template <class Element>
__device__ __forceinline__ Slice slice_of_e4m3(uint4 codes, std::uint32_t rope) {
  constexpr bool kIsFp16 = std::is_same_v<Element, __half>;
  const auto carries = [](std::uint32_t word) { return (word & 0x7f7f7f7fU) + 0x01010101U; };
  const std::uint32_t all = carries(codes.x) | carries(codes.y) | carries(codes.z) | carries(codes.w) | carries(rope);
  const std::uint32_t rebias = word_of(twice<Element>(kIsFp16 ? 0x1p8F : kCodeShortfall));
  const auto gain = pair_of<Pair<Element>>((all & 0x80808080U) == 0 ? rebias : ~0U);
  return slice_of_bytes(codes, rope, [&](std::uint32_t word, int half) {
    // Each byte, and then its sign eight times. __byte_perm cannot ask for that.
    asm("prmt.b32 %0, %0, 0, %1;" : "+r"(word) : "r"(0x9180U + 0x2222U * half));
    return __hmul2(pair_of<Pair<Element>>(kIsFp16 ? word << 7 & 0xbf80bf80U : word << 4 & 0x87f087f0U), gain);
  });
}

// A lane's view of a stage in one format. kFp8x640 stands for the codes of all the packed ones, and kFp8x584 for that
// format's rotary values, which are the last warp's channels.
template <class Element, int kKeys, core::Format kFormat>
class Decoder {
  using enum core::Format;
  using Two = Pair<Element>;
  static constexpr bool kIsFp16 = std::is_same_v<Element, __half>;
  static constexpr int kLatentBytes = stage_layout(kFormat).latent_bytes;
  static constexpr int kRopeBytes = stage_layout(kFormat).rope_bytes;
  static constexpr int kTailBytes = stage_layout(kFormat).tail_bytes;
  static constexpr int kLaneBytes = kLatentBytes / kWarpSize;

 public:
  __device__ __forceinline__ Decoder(const StoredKey& stored, const std::byte* stage)
      : thread_(late_thread_index()),
        is_584_(stored.format == kFp8x584),
        scale_shift_(is_584_                     ? 4
                     : stored.format == kFp8x656 ? 3
                                                 : 1),
        row_(stage + key() * kLatentBytes),
        tail_(stage + kKeys * kLatentBytes + key() * kTailBytes),
        // The warps past a narrow cache's width repeat the first one's channels, against queries of zero.
        offset_((place() < 4 * stored.slices ? place() : place() % 4) * kLaneBytes ^
                stage_layout(kFormat).turn(key())) {}

  __device__ __forceinline__ unsigned thread() const { return thread_; }

  __device__ __forceinline__ Slice operator()(int block) const {
    const std::byte* row = row_ + block * kBlockKeys * kLatentBytes;
    const std::byte* tail = tail_ + block * kBlockKeys * kTailBytes;
    if constexpr (kFormat == kPlain) {
      return Slice::of(read<uint4>(row + offset_), read<uint4>(row + (offset_ ^ kChunk)), rope_pair(tail));
    } else if constexpr (kFormat == kFp8) {
      return slice_of_e4m3<Element>(read<uint4>(row + offset_), read<std::uint16_t>(tail + 2 * place()));
    } else if constexpr (kFormat == kInt8) {
      return int8_slice(row, tail);
    } else if constexpr (kFormat == kInt4) {
      return int4_slice(row, tail);
    } else if constexpr (kFormat == kFp8x584) {
      const std::byte* first = tail + thread_ % 4 * 2 * kChunk;
      return Slice::of(read<uint4>(first), read<uint4>(first + kChunk), 0);
    } else {
      return packed_slice(row, tail);
    }
  }

 private:
  // Turns unsigned codes into code * scale + zero, rounded once.
  //
  // In bf16 a code's bits are the subnormal code * 2^-133. One factor makes up 2^127 of that, and the scale the rest.
  class Affine {
   public:
    __device__ __forceinline__ explicit Affine(const std::byte* tail) {
      const Two both = read<Two>(tail + kRopeBytes);
      scale_ = {both.x, both.x};
      zero_ = {both.y, both.y};
      if constexpr (!kIsFp16) scale_ = __hmul2(scale_, twice<Element>(0x1p6F));
    }

    __device__ __forceinline__ Two of_bytes(std::uint32_t word, int side) const {
      if constexpr (kIsFp16) {
        return __hfma2(fp16_of_bytes(word, side), scale_, zero_);
      } else {
        return of_subnormals(spread_bytes(word, side), 1);
      }
    }

    __device__ __forceinline__ Two of_nibbles(std::uint32_t word, int side) const {
      if constexpr (kIsFp16) {
        return __hfma2(fp16_of_nibbles(word, side), scale_, zero_);
      } else {
        return of_subnormals(word & nibble_mask(side), side == 0 ? 1 : 16);
      }
    }

   private:
    // The codes' lowest bits are worth `unit`.
    __device__ __forceinline__ Two of_subnormals(std::uint32_t bits, float unit) const {
      return __hfma2(__hmul2(pair_of<Two>(bits), twice<Element>(0x1p127F / unit)), scale_, zero_);
    }

    Two scale_;
    Two zero_;
  };

  __device__ __forceinline__ unsigned key() const { return thread_ % kWarpSize / 4; }

  // Of the lane's channels among the key's 32 runs of them.
  __device__ __forceinline__ unsigned place() const { return thread_ / kWarpSize * 4 + thread_ % 4; }

  __device__ __forceinline__ std::uint32_t rope_pair(const std::byte* tail) const {
    return read<std::uint32_t>(tail + 4 * place());
  }

  __device__ __forceinline__ Slice int8_slice(const std::byte* row, const std::byte* tail) const {
    const Affine affine(tail);
    return slice_of_bytes(read<uint4>(row + offset_), read<std::uint16_t>(tail + 2 * place()),
                          [&](std::uint32_t word, int half) { return affine.of_bytes(word, half); });
  }

  __device__ __forceinline__ Slice int4_slice(const std::byte* row, const std::byte* tail) const {
    static_assert(core::int4_shift(1) == 16 && core::int4_shift(2) == 4);
    const Affine affine(tail);
    const auto codes = read<uint2>(row + offset_);
    const std::uint32_t rope = read<std::uint32_t>(tail + place() / 4 * 4) >> place() % 4 * 4;
    Slice slice{.rope = word_of(affine.of_nibbles(rope, 0))};
#pragma unroll
    for (int j = 0; j < kLanePairs; ++j) {
      slice.pairs[j] = word_of(affine.of_nibbles((j < 4 ? codes.x : codes.y) >> j / 2 % 2 * 8, j % 2));
    }
    return slice;
  }

  __device__ __forceinline__ Slice packed_slice(const std::byte* row, const std::byte* tail) const {
    const auto word = read<std::uint32_t>(tail + kRopeBytes + (place() >> scale_shift_) * 4);
    // This is core::decode_e8m0 without branches. Its NaN becomes infinity, whose `low` is NaN.
    const std::uint32_t power = max((word >> place() / 4 % 4 * 8 & 0xff) << 23, 1U << 22);
    const float scale = core::float_of(is_584_ ? power : word);
    // A scale that is not a bf16 number is applied as the sum of two.
    const Two high = twice<Element>(scale);
    const Two low = twice<Element>(scale - __low2float(high));
    Slice slice = slice_of_e4m3<Element>(read<uint4>(row + offset_), 0);
#pragma unroll
    for (std::uint32_t& pair : slice.pairs) {
      pair = word_of(__hfma2(pair_of<Two>(pair), high, __hmul2(pair_of<Two>(pair), low)));
    }
    slice.rope = rope_pair(tail) & (is_584_ ? 0 : ~0U);
    return slice;
  }

  const unsigned thread_;  // read anew, or every format's offsets would be kept in registers
  const bool is_584_;
  const int scale_shift_;  // from a place to its word of a packed format's scales
  const std::byte* const row_;
  const std::byte* const tail_;
  const unsigned offset_;
};

// Calls `action` with the cache's decoder. Only bf16 meets the packed formats, and only codes come in long tiles.
template <class Element, int kKeys>
__device__ __forceinline__ void with_decoder(const StoredKey& stored, const std::byte* stage, auto action) {
  using enum core::Format;
  const auto decode = [&]<core::Format kFormat>() { action(Decoder<Element, kKeys, kFormat>(stored, stage)); };
  if constexpr (kKeys == kShortTileKeys) {
    if (stored.format == kPlain) return decode.template operator()<kPlain>();
  }
  if constexpr (std::is_same_v<Element, __nv_bfloat16>) {
    if (stored.format == kFp8x584 && warp_uniform(late_thread_index() >= kThreads - kWarpSize))
      return decode.template operator()<kFp8x584>();
    if (core::is_packed_fp8(stored.format)) return decode.template operator()<kFp8x640>();
  }
  if (stored.format == kInt4) return decode.template operator()<kInt4>();
  if (stored.format == kInt8) return decode.template operator()<kInt8>();
  decode.template operator()<kFp8>();
}

}  // namespace latentia::gpu::latent_mma

// How the codes of a uniform format become wgmma's register operand.
//
// For the scores, a thread has a word of each of two keys, and `keys` turns those into fp16 numbers that are
// kKeyShortfall too small. For the values it has a run of 8 channels of each of four keys, and `values` gives two of
// those channels, kValueShortfall too small.
#pragma once

#include "core/integer_codes.h"
#include "cuda/tile/fp8_decode.cuh"
#include "cuda/tile/integer_decode.cuh"
#include "cuda/tile/key_tile.cuh"

namespace latentia::gpu {

inline constexpr int kOwnKeys = 4;

struct E4m3Codes {
  using Element = __half;  // of the value product
  using Run = uint2;
  static constexpr int kBits = 8;
  static constexpr bool kIsAffine = false;
  static constexpr float kKeyShortfall = 1;
  static constexpr int kOddPairExcess = 1;
  static constexpr float kValueShortfall = 1;

  __device__ __forceinline__ static uint4 keys(std::uint32_t first, std::uint32_t second, int /*step*/) {
    return {word_of(fp16_of_codes<0>(first)), word_of(fp16_of_codes<0>(second)), word_of(fp16_of_codes<1>(first)),
            word_of(fp16_of_codes<1>(second))};
  }

  __device__ __forceinline__ static uint4 values(const Run (&runs)[kOwnKeys], const std::uint32_t* /*pairs*/,
                                                 int block) {
    const auto word = [&](int key) { return block < 2 ? runs[key].x : runs[key].y; };
    const auto interleaved = [&](int key) {
      return __byte_perm(word(key), word(key + 1), block % 2 == 0 ? 0x5140 : 0x7362);
    };
    const uint4 pairs = keys(interleaved(0), interleaved(2), 0);
    return {pairs.x, pairs.z, pairs.y, pairs.w};
  }
};

// A key's scale and zero are applied to its scores, where they nearly cancel. fp16 needs the bits that this loses, so
// there its codes are centred. For bf16 they stay unsigned, as subnormal numbers, which takes half the instructions.
template <class ElementType, int kCodeBits>
struct IntegerCodes {
  using Element = ElementType;
  using Run = std::conditional_t<kCodeBits == 8, uint2, std::uint32_t>;
  static constexpr int kBits = kCodeBits;
  static constexpr bool kIsAffine = true;
  static constexpr bool kIsFp16 = std::is_same_v<Element, __half>;
  static constexpr float kKeyShortfall = kIsFp16 ? 1 : 0x1p24F;
  static constexpr int kOddPairExcess = kIsFp16 || kBits == 8 ? 1 : 16;
  // No bf16 number is large enough to raise a subnormal code all the way.
  static constexpr float kValueShortfall = kIsFp16 || kBits == 8 ? 1 : 64;

  // A word of int4 codes serves two steps.
  __device__ __forceinline__ static uint4 keys(std::uint32_t first, std::uint32_t second, int step) {
    const auto pair = [&](std::uint32_t word, int side) {
      if constexpr (kBits == 4) {
        const std::uint32_t nibbles = word >> core::int4_shift(4 * step);
        return kIsFp16 ? word_of(fp16_of_nibbles(nibbles, side, kCentre)) : nibbles & nibble_mask(side);
      } else {
        return kIsFp16 ? word_of(fp16_of_bytes(word, side, kCentre)) : spread_bytes(word, side);
      }
    };
    return {pair(first, 0), pair(second, 0), pair(first, 1), pair(second, 1)};
  }

  // For the numbers that `keys` gives.
  __device__ __forceinline__ static core::Affine key_affine(std::uint32_t pair) {
    return affine(pair, kIsFp16 ? kCentre : 0);
  }

  // What `values` wants in place of two adjacent int4 keys' pairs, which adjacent lanes give: their scales, and then
  // their zeros.
  __device__ __forceinline__ static std::uint32_t regrouped(std::uint32_t pair) {
    const bool takes_zeros = lane_index() % 2 == 1;
    const std::uint32_t both = __byte_perm(pair, __shfl_xor_sync(kAllLanes, pair, 1), takes_zeros ? 0x3276 : 0x5410);
    if constexpr (kIsFp16) return both;
    return word_of(pair_of<__nv_bfloat162>(both) * __float2bfloat162_rn(takes_zeros ? 1 / kValueShortfall : 1));
  }

  __device__ __forceinline__ static uint4 values(const Run (&runs)[kOwnKeys], const std::uint32_t* pairs, int block) {
    const auto of_keys = [&](int key, int channel) {
      if constexpr (kBits == 8) {
        const auto value = [&](int own) {
          return int8_value(block < 2 ? runs[own].x : runs[own].y, block % 2 * 2 + channel, pairs[own]);
        };
        return pack_pair<Element>(value(key), value(key + 1));
      } else {
        const int byte = core::int4_shift(2 * block + channel) / 8;
        const std::uint32_t nibbles = __byte_perm(runs[key], runs[key + 1], 0x4400 + 0x1111 * byte);
        const Two scales = pair_of<Two>(pairs[key]);
        const Two zeros = pair_of<Two>(pairs[key + 1]);
        if constexpr (kIsFp16) {
          return word_of(__hfma2(fp16_of_nibbles(nibbles, block % 2), scales, zeros));
        } else {
          const Two gain = __float2bfloat162_rn(0x1p133 / kValueShortfall / (block % 2 == 0 ? 1 : 16));
          const Two codes = pair_of<Two>(nibbles & nibble_mask(block % 2)) * gain;
          return word_of(__hfma2(codes, scales, zeros));
        }
      }
    };
    return {of_keys(0, 0), of_keys(0, 1), of_keys(2, 0), of_keys(2, 1)};
  }

 private:
  using Two = Pair<Element>;
  static constexpr int kCentre = 1 << (kBits - 1);

  // For codes that are counted from `origin`.
  __device__ __forceinline__ static core::Affine affine(std::uint32_t pair, int origin) {
    const float2 both = floats_of<Element>(pair);
    return {both.x, origin == 0 ? both.y : fmaf(static_cast<float>(origin), both.x, both.y)};
  }

  // bf16 has no room to raise 8 bits, so a dot product adds them to the bits of a float.
  __device__ __forceinline__ static float int8_value(std::uint32_t word, int byte, std::uint32_t pair) {
    constexpr int kBase = 256;
    const unsigned one = 0x8000U << byte % 2 * 16;
    const unsigned base = __float_as_uint(kBase);
    const auto [scale, zero] = affine(pair, -kBase);
    return fmaf(__uint_as_float(byte < 2 ? __dp2a_lo(one, word, base) : __dp2a_hi(one, word, base)), scale, zero);
  }
};

// A tile of integer codes, with each key's scale and zero.
template <class CodeTile>
struct AffineTile : CodeTile {
  alignas(8) std::uint32_t pairs[CodeTile::kKeys];

  // Lane i gives the place of key i of kCount. As with load_rows, an unused slot gives zeros and a bad page NaN.
  template <int kCount>
  __device__ __forceinline__ void load_pairs(const core::PagedCache& cache, KeyPlace place, int first_key) {
    const unsigned lane = late_thread_index() % kWarpSize;
    const void* from =
        cache.has_page(place.page) ? static_cast<const void*>(cache.scales.at(place.page, place.row)) : &kNanRow;
    if (lane < kCount)
      cutlass::arch::cp_async_zfill<core::kAffineBytes>(&pairs[first_key + lane], from, place.is_live());
  }
};

}  // namespace latentia::gpu

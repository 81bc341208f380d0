// Turning unsigned 8-bit and 4-bit codes into pairs of 16-bit numbers, exactly.
#pragma once

#include <cuda_fp16.h>

#include <cstdint>

#include "cuda/tile/bits.cuh"
#include "cuda/tile/elements.cuh"

namespace latentia::gpu {

inline constexpr std::uint32_t kFp16Units = 0x64006400;  // twice 1024, whose last bit is worth 1

template <class Element>
__device__ __forceinline__ Pair<Element> twice(float value) {
  return pair_of<Pair<Element>>(pack_pair<Element>(value, value));
}

// The first two bytes of a word or the last two, each under the second byte of `high`.
__device__ __forceinline__ std::uint32_t spread_bytes(std::uint32_t word, int side, std::uint32_t high = 0) {
  return __byte_perm(word, high, side == 0 ? 0x5150 : 0x5352);
}

// Of the low or the high nibble in the first byte of each half.
__device__ __forceinline__ constexpr std::uint32_t nibble_mask(int side) { return 0x000f000fU << 4 * side; }

// From the bits of 1024 + code / step. This and the next two give the codes less `origin`.
__device__ __forceinline__ __half2 fp16_of_raised(std::uint32_t bits, float step, int origin) {
  return __hfma2(pair_of<__half2>(bits), twice<__half>(step), twice<__half>(-1024 * step - origin));
}

__device__ __forceinline__ __half2 fp16_of_bytes(std::uint32_t word, int side, int origin = 0) {
  return fp16_of_raised(spread_bytes(word, side, kFp16Units), 1, origin);
}

__device__ __forceinline__ __half2 fp16_of_nibbles(std::uint32_t word, int side, int origin = 0) {
  return side == 0 ? fp16_of_raised(mask_and_flip<nibble_mask(0), kFp16Units>(word), 1, origin)
                   : fp16_of_raised(mask_and_flip<nibble_mask(1), kFp16Units>(word), 0x1p-4F, origin);
}

}  // namespace latentia::gpu

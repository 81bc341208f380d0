// Turns Q8_0 codes into the 16-bit operand that mma.sync and wgmma take from registers.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

#include "cuda/tile/bits.cuh"

namespace latentia::gpu {

// Bytes 0 and 2 of a word, exactly.
template <class Element>
__device__ __forceinline__ Pair<Element> code_pair(std::uint32_t word) {
  using Result = Pair<Element>;
  if constexpr (std::is_same_v<Element, __half>) {
    // 1024 + (code + 128), less 1152.
    return __hsub2(pair_of<Result>(mask_and_flip<0x00ff00ff, 0x64806480>(word)), pair_of<Result>(0x64806480U));
  } else {
    // bf16 has room for only 7 bits. 128 + those, less 128, or less 256 if the sign bit is set.
    return __hsub2(pair_of<Result>(mask_and_flip<0x007f007f, 0x43004300>(word)),
                   pair_of<Result>(mask_and_flip<0x00800080, 0x43004300>(word)));
  }
}

// The operand for 16 columns, from a lane's words of its upper and its lower row. `finish(pair, row)` may scale a pair.
template <class Element>
__device__ __forceinline__ uint4 expand_codes(std::uint32_t upper, std::uint32_t lower, auto finish) {
  const auto pair = [&](std::uint32_t word, int row) { return word_of(finish(code_pair<Element>(word), row)); };
  return {pair(upper, 0), pair(lower, 1), pair(upper >> 8, 0), pair(lower >> 8, 1)};
}

// A block's scales for a lane's two rows. Each weight is rounded once; in fp16 that needs fits_fp16().
template <class Element>
class BlockScales {
 public:
  __device__ __forceinline__ explicit BlockScales(__half2 scales) : scales_(scales) {}

  __device__ __forceinline__ uint4 expand(std::uint32_t upper, std::uint32_t lower) const {
    if constexpr (std::is_same_v<Element, __half>) {
      return expand_codes<Element>(upper, lower, [&](__half2 codes, int row) {
        return __hmul2(codes, row == 0 ? __low2half2(scales_) : __high2half2(scales_));
      });
    } else {
      // bf16 cannot hold a scale, so the products are made in fp32.
      const float2 scales = __half22float2(scales_);
      const auto pair = [](std::uint32_t word, int byte, float scale) {
        const auto both = __floats2bfloat162_rn(product(word, byte, scale), product(word, byte + 2, scale));
        return word_of(both);
      };
      return {pair(upper, 0, scales.x), pair(lower, 0, scales.y), pair(upper, 1, scales.x), pair(lower, 1, scales.y)};
    }
  }

 private:
  // Exact. A dot product adds one byte to the bits of a float whose last bit is worth 1.
  __device__ __forceinline__ static float product(std::uint32_t word, int byte, float scale) {
    constexpr float kBase = 3 << 22;
    const float raised = __int_as_float(__dp4a(static_cast<int>(word), 1 << 8 * byte, __float_as_int(kBase)));
    return fmaf(raised, scale, -kBase * scale);
  }

  __half2 scales_;
};

}  // namespace latentia::gpu

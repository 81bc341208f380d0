// Readies 16-bit queries for keys that are decoded to fp16 in registers.
#pragma once

#include "core/fp8.h"
#include "cuda/tile/fp8_decode.cuh"
#include "cuda/tile/wgmma.cuh"

namespace latentia::gpu {

struct NarrowedQuery {
  float factor;  // undoes the scaling
  float sum;     // of the row's values
};

// Eight adjacent lanes convert a row in place, each the chunks that it copied. A bf16 row is scaled by a power of two
// that puts its largest value at the top of fp16's range.
// A key's thread has adjacent codes, where wgmma expects pairs that lie 8 apart, so each kSpan chunks are dealt anew.
// Every other pair of a key's values is decoded kOddPairExcess too large, which the query makes up for.
template <int kSpan, int kOddPairExcess, int kRows, int kSlabs>
__device__ __forceinline__ NarrowedQuery narrow_query(Slab<kRows> (&slabs)[kSlabs], int row, int chunk,
                                                      core::Dtype dtype) {
  std::uint32_t words[kSlabs][4];
#pragma unroll
  for (int slab = 0; slab < kSlabs; ++slab) reinterpret_cast<uint4&>(words[slab]) = slabs[slab].chunk(row, chunk);

  float factor = 1;
  if (dtype == core::Dtype::kBfloat16) {
    __nv_bfloat162 largest = {};
#pragma unroll
    for (int i = 0; i < 4 * kSlabs; ++i)
      largest = __hmax2(largest, __habs2(pair_of<__nv_bfloat162>(words[i / 4][i % 4])));
    const float peak = reduce_lanes<1, kSlabChunks / 2>(fmaxf(__low2float(largest), __high2float(largest)), kLarger);
    constexpr std::uint32_t kExponentBits = 0x7f800000;
    const std::uint32_t bits = core::bits_of(core::clamped(peak * 0x1p-14F, 0x1p-126F, 0x1p114F)) & kExponentBits;
    factor = core::float_of(bits);
    const float gain = core::float_of(2 * core::bits_of(1.0F) - bits);
#pragma unroll
    for (int i = 0; i < 4 * kSlabs; ++i) {
      const float2 pair = floats_of_bf16(words[i / 4][i % 4]);
      words[i / 4][i % 4] = pack_pair<__half>(pair.x * gain, pair.y * gain);
    }
  }

  float sum = 0;
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 4 * kSlabs; ++i) {
    __half2 pair = pair_of<__half2>(words[i / 4][i % 4]);
    sum += __low2float(pair) + __high2float(pair);
    if (kOddPairExcess > 1 && i % 2 == 1) pair *= __float2half2_rn(1.0F / kOddPairExcess);
    uint4& to = slabs[i / 4].chunk(row, chunk / kSpan * kSpan + i % kSpan);
    reinterpret_cast<__half2*>(&to)[chunk % kSpan * (4 / kSpan) + i % 4 / kSpan] = pair;
  }
  return {factor, factor * reduce_lanes<1, kSlabChunks / 2>(sum, kSum)};
}

}  // namespace latentia::gpu

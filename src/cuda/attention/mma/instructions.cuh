// What differs between Turing, Ampere and Ada. Turing has no cp.async, so its copies are done when they return.
#pragma once

#include <cutlass/arch/memory_sm80.h>

#include <cute/arch/mma_sm75.hpp>
#include <cute/arch/mma_sm80.hpp>

#include "cuda/attention/mma/params.h"
#include "cuda/tile/fp8_decode.cuh"
#include "cuda/tile/turing.cuh"

namespace latentia::gpu::mma_attention {

#ifdef __CUDA_ARCH__
inline constexpr int kCapability = __CUDA_ARCH__ / 10;
#else
inline constexpr int kCapability = 90;
#endif
inline constexpr bool kIsTuring = kCapability < 80;
inline constexpr int kMostStages = most_stages(kCapability);

__device__ __forceinline__ std::uint64_t eviction_policy(bool is_read_once) {
  std::uint64_t first = 0;
  std::uint64_t normal = 0;
  if constexpr (!kIsTuring) {
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(first));
    asm("createpolicy.fractional.L2::evict_normal.b64 %0;" : "=l"(normal));
  }
  return is_read_once ? first : normal;
}

// Copies 16 bytes to an address in shared memory, or writes zeros and reads nothing.
__device__ __forceinline__ void copy_chunk(unsigned to, const uint4* from, bool is_read, std::uint64_t policy) {
  if constexpr (kIsTuring) {
    uint4 chunk{};
    if (is_read) chunk = __ldg(from);  // which lets the compiler start a step's loads before its stores
    *static_cast<uint4*>(__cvta_shared_to_generic(to)) = chunk;
  } else {
    asm volatile(
        "{\n"
        ".reg .pred skip;\n"
        "setp.eq.s32 skip, %2, 0;\n"
        "cp.async.cg.shared.global.L2::cache_hint.L2::128B [%0], [%1], 16, skip, %3;\n"
        "}" ::"r"(to),
        "l"(from), "r"(int{is_read}), "l"(policy));
  }
}

__device__ __forceinline__ void copy_word_if(int& to, const int* from, bool is_read) {
  if constexpr (kIsTuring) {
    if (is_read) to = __ldg(from);
  } else {
    cutlass::arch::cp_async<sizeof(int)>(&to, from, is_read);
  }
}

// Adds 16 rows by 16 times 16 by 8 columns to the columns 8 * block and on.
template <class Operand>
__device__ __forceinline__ void multiply_add(auto& fragment, int block, uint4 rows, std::uint32_t low,
                                             std::uint32_t high) {
  float* sums = fragment.values + 4 * block;
  const auto add = [&]<class Instruction>(Instruction, auto... operands) {
    Instruction::fma(sums[0], sums[1], sums[2], sums[3], operands..., sums[0], sums[1], sums[2], sums[3]);
  };
  if constexpr (kIsTuring) {
    add(cute::SM75_16x8x8_F32F16F16F32_TN{}, rows.x, rows.y, low);
    add(cute::SM75_16x8x8_F32F16F16F32_TN{}, rows.z, rows.w, high);
  } else if constexpr (std::is_same_v<Operand, __half>) {
    add(cute::SM80_16x8x16_F32F16F16F32_TN{}, rows.x, rows.y, rows.z, rows.w, low, high);
  } else {
    add(cute::SM80_16x8x16_F32BF16BF16F32_TN{}, rows.x, rows.y, rows.z, rows.w, low, high);
  }
}

// Half kHalf of a word of e4m3 codes, exactly.
template <int kHalf>
__device__ __forceinline__ std::uint32_t fp16_pair(std::uint32_t codes) {
  if constexpr (kCapability >= 89) return word_of(fp16_of_codes<kHalf>(codes));
  // A code's bits in place keep its bias, and so are 256 times too small. Only NaN carries into the exponent's top bit.
  const std::uint32_t bytes = __byte_perm(codes, 0, kHalf == 0 ? 0x1404 : 0x3424);
  const std::uint32_t sizes = bytes >> 1 & 0x3f803f80U;
  const std::uint32_t small = (bytes & 0x80008000U) | sizes | ((sizes + 0x00800080U) & 0x40004000U);
  return word_of(__hmul2(pair_of<__half2>(small), __float2half2_rn(256)));
}

}  // namespace latentia::gpu::mma_attention

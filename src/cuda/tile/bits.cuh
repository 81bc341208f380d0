// The bits of a 32-bit word, and of the pair of 16-bit numbers that it may hold.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>
#include <type_traits>

namespace latentia::gpu {

template <class Element>
using Pair = std::conditional_t<std::is_same_v<Element, __half>, __half2, __nv_bfloat162>;

template <class Two>
__device__ __forceinline__ Two pair_of(std::uint32_t word) {
  return reinterpret_cast<const Two&>(word);
}

template <class Two>
__device__ __forceinline__ std::uint32_t word_of(Two pair) {
  return reinterpret_cast<const std::uint32_t&>(pair);
}

__device__ __forceinline__ float2 floats_of_bf16(std::uint32_t pair) {
  return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xffff0000U)};
}

template <class Element>
__device__ __forceinline__ float2 floats_of(std::uint32_t pair) {
  return std::is_same_v<Element, __half> ? __half22float2(pair_of<__half2>(pair)) : floats_of_bf16(pair);
}

// (word & kMask) ^ kFlip in one instruction, which the compiler does not find by itself.
template <std::uint32_t kMask, std::uint32_t kFlip>
__device__ __forceinline__ std::uint32_t mask_and_flip(std::uint32_t word) {
  asm("lop3.b32 %0, %0, %1, %2, 0x6a;" : "+r"(word) : "n"(kMask), "n"(kFlip));
  return word;
}

}  // namespace latentia::gpu

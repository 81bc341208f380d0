// Turning e4m3 codes into pairs of 16-bit operands, in as few instructions as Hopper allows.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <cstdint>

#include "cuda/tile/bits.cuh"
#include "cuda/tile/elements.cuh"

namespace latentia::gpu {

// Half kHalf of a word of codes, exactly. This is the only conversion that the hardware has.
template <int kHalf>
__device__ __forceinline__ __half2 fp16_of_codes(std::uint32_t codes) {
  __nv_fp8x2_storage_t halves[2];
  asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(codes));
  return __nv_cvt_fp8x2_to_halfraw2(halves[kHalf], __NV_E4M3);
}

// A code whose bits are moved into place in a bf16 keeps its bias, and so is this much too small.
inline constexpr float kCodeShortfall = 0x1p120F;

// Byte kByte of two words, each divided by kCodeShortfall exactly. A NaN code gives a finite value.
template <int kByte>
__device__ __forceinline__ __nv_bfloat162 short_bf16_of_codes(std::uint32_t first, std::uint32_t second) {
  // Each byte, and then its sign eight times. __byte_perm cannot ask for that.
  constexpr unsigned kSignExtended = 0xc480U + 0x1111U * kByte;
  std::uint32_t pair;
  asm("prmt.b32 %0, %1, %2, %3;" : "=r"(pair) : "r"(first), "r"(second), "n"(kSignExtended));
  return pair_of<__nv_bfloat162>(pair << 4 & 0x87f087f0U);
}

}  // namespace latentia::gpu

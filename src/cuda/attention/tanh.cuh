// The hyperbolic tangent of a soft cap. The hardware's has only 11 bits, and the library's takes two special functions.
#pragma once

#include "core/softmax.h"
#include "cuda/tile/threads.cuh"

namespace latentia::gpu {

// A minimax polynomial for |x| up to 1, with a relative error of about 1e-6.
__device__ __forceinline__ float small_tanh(float x) {
  constexpr float kCoefficients[] = {-0.00312657375F, 0.0169063993F, -0.0517682806F, 0.132884905F, -0.333302796F, 1.0F};
  float sum = kCoefficients[0];
#pragma unroll
  for (int i = 1; i < sizeof(kCoefficients) / sizeof(float); ++i) sum = fmaf(sum, x * x, kCoefficients[i]);
  return sum * x;
}

__device__ __forceinline__ float large_tanh(float x) {
  return fmaf(-2, core::reciprocal(1 + core::power_of_two(2 * core::kLog2E * x)), 1);
}

// Of each value times `scale`. Most warps have no large one; a value's bits do not depend on whether its warp has.
template <int kCount>
__device__ __forceinline__ void take_tanh(float (&values)[kCount], float scale) {
  float largest[4] = {};
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    values[i] *= scale;
    largest[i % 4] = fmaxf(largest[i % 4], fabsf(values[i]));
  }
  if (__any_sync(kAllLanes, fmaxf(fmaxf(largest[0], largest[1]), fmaxf(largest[2], largest[3])) > 1)) {
#pragma unroll
    for (float& x : values) {
      const float small = small_tanh(x);
      const float large = large_tanh(x);
      x = fabsf(x) > 1 ? large : small;
    }
  } else {
#pragma unroll
    for (float& x : values) x = small_tanh(x);
  }
}

}  // namespace latentia::gpu

// Functions that a GPU computes in one instruction, to about 2 ulp. The host computes them exactly.
#pragma once

#include <cmath>

#include "core/portable.h"

namespace latentia::core {

#ifdef __CUDA_ARCH__
#define LATENTIA_APPROXIMATE(instruction, x, exact)                   \
  float result;                                                       \
  asm(instruction ".approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x)); \
  return result
#else
#define LATENTIA_APPROXIMATE(instruction, x, exact) return exact
#endif

LATENTIA_HD float power_of_two(float x) { LATENTIA_APPROXIMATE("ex2", x, std::exp2(x)); }
LATENTIA_HD float binary_log(float x) { LATENTIA_APPROXIMATE("lg2", x, std::log2(x)); }
LATENTIA_HD float reciprocal(float x) { LATENTIA_APPROXIMATE("rcp", x, 1 / x); }
LATENTIA_HD float square_root(float x) { LATENTIA_APPROXIMATE("sqrt", x, std::sqrt(x)); }

#undef LATENTIA_APPROXIMATE

}  // namespace latentia::core

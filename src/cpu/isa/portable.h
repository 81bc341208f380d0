// The primitives in vector extensions alone, for any processor.
#pragma once

#define LATENTIA_LANES 4
#include "cpu/isa/vector.h"

namespace latentia::cpu::LATENTIA_ISA {

#ifdef __x86_64__
inline constexpr int kRegisters = 16;
#else
inline constexpr int kRegisters = 32;
#endif

inline Floats multiply_add(Floats a, Floats b, Floats c) { return a * b + c; }

inline Floats from_bf16(Halves values) { return bits_as<Floats>(__builtin_convertvector(values, Words) << 16); }

inline constexpr std::uint32_t kFp16Rebias = (127 - 15) << 23;  // between the exponents of fp16 and fp32

inline Floats from_fp16(Halves values) {
  const Words bits = __builtin_convertvector(values, Words);
  const Words magnitude = bits & 0x7fff;
  const Words normal = (magnitude << 13) + kFp16Rebias;
  // The last place of 0.5 is worth the same as that of an fp16 subnormal.
  const auto subnormal = bits_as<Words>(bits_as<Floats>(magnitude | bits_as<Words>(splat(0.5F))) - 0.5F);
  const Words finite = magnitude < 0x0400 ? subnormal : normal;
  return bits_as<Floats>((magnitude < 0x7c00 ? finite : normal + kFp16Rebias) | (bits & 0x8000) << 16);
}

inline Halves to_fp16(Floats values) {
  const auto bits = bits_as<Words>(values);
  const Words magnitude = bits & 0x7fffffff;
  const auto size = bits_as<Floats>(magnitude);
  const Words normal = (magnitude - kFp16Rebias + 0x0fff + (magnitude >> 13 & 1)) >> 13;
  const Words subnormal = bits_as<Words>(size + 0.5F) & 0x07ff;
  const Words finite = size < 0x1p-14F ? subnormal : normal;
  const Words infinite_or_nan = magnitude > 0x7f800000 ? Words{} + 0x7e00 : Words{} + 0x7c00;
  return __builtin_convertvector((size < 0x1p16F ? finite : infinite_or_nan) | (bits >> 16 & 0x8000), Halves);
}

inline Shorts sign_extend(Bytes values) { return __builtin_convertvector(values, Shorts); }

inline float sum_lanes(Floats values) { return (values[0] + values[2]) + (values[1] + values[3]); }

inline FourFloats sum_each(Floats a, Floats b, Floats c, Floats d) {
  return FourFloats{sum_lanes(a), sum_lanes(b), sum_lanes(c), sum_lanes(d)};
}

}  // namespace latentia::cpu::LATENTIA_ISA

// The primitives of AVX-512.
#pragma once

#include <immintrin.h>

#define LATENTIA_LANES 16
#include "cpu/isa/vector.h"

LATENTIA_BEGIN_TARGET
namespace latentia::cpu::LATENTIA_ISA {

inline constexpr int kRegisters = 32;

// GCC 12 warns of an uninitialised value inside the unmasked forms of many intrinsics.
inline constexpr __mmask16 kAllLanes = 0xffff;

inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm512_fmadd_ps(a, b, c); }

// One permutation moves value i to the high half of lane i, where widening and shifting would be two operations.
inline Floats from_bf16(Halves values) {
  constexpr __mmask32 kHighHalves = 0xaaaaaaaa;
  const Words sources = Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} << 16;
  return bits_as<Floats>(_mm512_maskz_permutexvar_epi16(kHighHalves, bits_as<__m512i>(sources),
                                                        _mm512_castsi256_si512(bits_as<__m256i>(values))));
}

inline Floats from_fp16(Halves values) { return _mm512_maskz_cvtph_ps(kAllLanes, bits_as<__m256i>(values)); }

inline Halves to_fp16(Floats values) {
  return bits_as<Halves>(_mm512_maskz_cvtps_ph(kAllLanes, values, _MM_FROUND_TO_NEAREST_INT));
}

inline Shorts sign_extend(Bytes values) { return bits_as<Shorts>(_mm512_cvtepi8_epi16(bits_as<__m256i>(values))); }

// In each group of four lanes: a0 + a2, a1 + a3, b0 + b2, b1 + b3.
inline Floats fold(Floats a, Floats b) {
  return _mm512_maskz_shuffle_ps(kAllLanes, a, b, _MM_SHUFFLE(1, 0, 1, 0)) +
         _mm512_maskz_shuffle_ps(kAllLanes, a, b, _MM_SHUFFLE(3, 2, 3, 2));
}

inline FourFloats sum_each(Floats a, Floats b, Floats c, Floats d) {
  const Floats ab = fold(a, b);
  const Floats cd = fold(c, d);
  Floats sums = _mm512_maskz_shuffle_ps(kAllLanes, ab, cd, _MM_SHUFFLE(2, 0, 2, 0)) +
                _mm512_maskz_shuffle_ps(kAllLanes, ab, cd, _MM_SHUFFLE(3, 1, 3, 1));
  sums += _mm512_maskz_shuffle_f32x4(kAllLanes, sums, sums, _MM_SHUFFLE(1, 0, 3, 2));
  sums += _mm512_maskz_shuffle_f32x4(kAllLanes, sums, sums, _MM_SHUFFLE(2, 3, 0, 1));
  return load<FourFloats>(&sums);
}

}  // namespace latentia::cpu::LATENTIA_ISA
LATENTIA_END_TARGET

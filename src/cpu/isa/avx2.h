// The primitives of AVX2 with FMA and F16C.
#pragma once

#include <immintrin.h>

#define LATENTIA_LANES 8
#include "cpu/isa/vector.h"

LATENTIA_BEGIN_TARGET
namespace latentia::cpu::LATENTIA_ISA {

inline constexpr int kRegisters = 16;

inline Floats multiply_add(Floats a, Floats b, Floats c) { return _mm256_fmadd_ps(a, b, c); }

// The load does the broadcast, which leaves one shuffle where widening and shifting would be two operations.
inline Floats from_bf16(Halves values) {
  const __m256i to_high_halves = _mm256_setr_epi8(-1, -1, 0, 1, -1, -1, 2, 3, -1, -1, 4, 5, -1, -1, 6, 7,  //
                                                  -1, -1, 8, 9, -1, -1, 10, 11, -1, -1, 12, 13, -1, -1, 14, 15);
  return bits_as<Floats>(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(bits_as<__m128i>(values)), to_high_halves));
}

inline Floats from_fp16(Halves values) { return _mm256_cvtph_ps(bits_as<__m128i>(values)); }

inline Halves to_fp16(Floats values) { return bits_as<Halves>(_mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT)); }

inline Shorts sign_extend(Bytes values) { return bits_as<Shorts>(_mm256_cvtepi8_epi16(bits_as<__m128i>(values))); }

// What vhaddps gives, which AMD's cores run from microcode.
inline Floats add_pairs(Floats a, Floats b) {
  return _mm256_shuffle_ps(a, b, _MM_SHUFFLE(2, 0, 2, 0)) + _mm256_shuffle_ps(a, b, _MM_SHUFFLE(3, 1, 3, 1));
}

inline FourFloats sum_each(Floats a, Floats b, Floats c, Floats d) {
  const __m256 sums = add_pairs(add_pairs(a, b), add_pairs(c, d));
  return _mm256_castps256_ps128(sums) + _mm256_extractf128_ps(sums, 1);
}

}  // namespace latentia::cpu::LATENTIA_ISA
LATENTIA_END_TARGET

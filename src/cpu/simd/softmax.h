// The softmax step of one tile, and the blend of two rows.
#pragma once

#include <algorithm>
#include <array>
#include <cstddef>

#include "core/softmax.h"
#include "cpu/isa/vector.h"
#include "cpu/tile.h"

LATENTIA_BEGIN_TARGET
namespace latentia::cpu::LATENTIA_ISA {

// The highest term comes first.
template <std::size_t kTerms>
[[gnu::always_inline]] inline Floats polynomial(const std::array<float, kTerms>& terms, Floats x) {
  Floats sum = splat(terms[0]);
  LATENTIA_UNROLL
  for (std::size_t term = 1; term < kTerms; ++term) sum = multiply_add(sum, x, splat(terms[term]));
  return sum;
}

// 2^x for x <= 0: exact at 0, 0 below the normal range, and NaN for NaN.
inline Floats powers_of_two(Floats exponents) {
  // Adding this rounds to an integer, and leaves it in the low bits with the bias of an fp32 exponent.
  constexpr float kRounder = 0x1.8p23F + 127;
  // The Taylor series of 2^x. On [-1/2, 1/2] the rest is below 1e-8.
  constexpr std::array kSeries{1.5252734e-5F, 1.5403530e-4F, 1.3333558e-3F, 9.6181291e-3F,
                               5.5504109e-2F, 2.4022651e-1F, core::kLn2,    1.0F};
  const Floats lowest = in_register(splat(-127));  // GCC finds no maximum instruction for a constant
  const Floats clamped = lowest > exponents ? lowest : exponents;
  const Floats rounded = clamped + kRounder;
  const Floats fraction = clamped - (rounded - kRounder);
  return polynomial(kSeries, fraction) * bits_as<Floats>(bits_as<Words>(rounded) << 23);
}

// A peak passes over NaN.
inline Floats raised(Floats peaks, Floats logits) { return logits > peaks ? logits : peaks; }

template <int kKeys>
inline float raise_peak(float peak, const float* logits) {
  Floats peaks = splat(peak);
  LATENTIA_UNROLL
  for (int key = 0; key < kKeys; key += kLanes) peaks = raised(peaks, load(logits + key));
  const auto quarters = bits_as<std::array<FourFloats, kLanes / 4>>(peaks);
  FourFloats four = quarters[0];
  LATENTIA_UNROLL
  for (const FourFloats next : quarters) four = next > four ? next : four;
  return core::larger(core::larger(four[0], four[1]), core::larger(four[2], four[3]));
}

// Turns a row's kKeys scores into weights and updates its state. Returns the decay of its earlier sums.
template <int kKeys>
inline float weigh_row(const RowBlock& block, std::ptrdiff_t row) {
  float* scores = block.scores + row * kKeys;
  core::Softmax& state = block.states[row];
  const float peak = raise_peak<kKeys>(state.peak, scores);
  Floats masses{};
  for (int key = 0; key < kKeys; key += kLanes) {
    const Floats weights = powers_of_two(load(scores + key) - core::origin_of(peak));
    store(scores + key, weights);
    masses += weights;
  }
  const float mass = sum_each(masses, masses, masses, masses)[0];
  if (peak == state.peak || state.mass == 0) {  // the usual case: nothing decays
    state = {peak, state.mass + mass};
    return 1;
  }
  // The tile is measured from the joint peak, so its own weight is 1.
  const core::Merged merged = core::merge(state, {peak, mass});
  state = merged.state;
  return merged.weight_a;
}

template <int kKeys>
inline void weigh(const RowBlock& block, int keys) {
  for (int row = 0; keys < kKeys && row < block.rows; ++row) {
    std::fill(block.score(row, keys), block.score(row, kKeys), -core::kInf);
  }
  for (int row = 0; row < block.rows; ++row) block.decays[row] = weigh_row<kKeys>(block, row);
}

inline void blend(const core::Merged& merged, float* a, const float* b, int count) {
  const core::Merged weights = merged;  // a copy cannot alias the row
#pragma omp simd
  for (int index = 0; index < count; ++index) a[index] = weights.blend(a[index], b[index]);
}

}  // namespace latentia::cpu::LATENTIA_ISA
LATENTIA_END_TARGET

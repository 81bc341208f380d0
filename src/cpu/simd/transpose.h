// Turns rows of 32-bit words into vectors that have a row in each lane.
#pragma once

#include <cstddef>
#include <utility>

#include "cpu/isa/vector.h"

LATENTIA_BEGIN_TARGET
namespace latentia::cpu::LATENTIA_ISA {

template <int kFirst, int... kLane>
inline Floats interleave_words(Floats a, Floats b, std::integer_sequence<int, kLane...> /*lanes*/) {
  return __builtin_shufflevector(a, b, (kFirst + kLane / 2 + kLane % 2 * kLanes)...);
}

// Of a square. Interleaving its two halves once for each bit of a lane's number swaps the row with the column.
[[gnu::always_inline]] inline void transpose(const Floats* source, std::ptrdiff_t stride, Floats (&lines)[kLanes]) {
  constexpr auto kEachLane = std::make_integer_sequence<int, kLanes>{};
  LATENTIA_UNROLL
  for (int line = 0; line < kLanes; ++line) lines[line] = load(source + line * stride);
  LATENTIA_UNROLL
  for (int bit = 1; bit < kLanes; bit *= 2) {
    Floats mixed[kLanes];
    LATENTIA_UNROLL
    for (int line = 0; line < kLanes / 2; ++line) {
      mixed[2 * line] = interleave_words<0>(lines[line], lines[line + kLanes / 2], kEachLane);
      mixed[2 * line + 1] = interleave_words<kLanes / 2>(lines[line], lines[line + kLanes / 2], kEachLane);
    }
    LATENTIA_UNROLL
    for (int line = 0; line < kLanes; ++line) lines[line] = mixed[line];
  }
}

// From [rows, vectors] to [groups of kLanes rows, words]. The last group is read whole.
inline void put_rows_in_lanes(const Floats* source, std::ptrdiff_t rows, std::ptrdiff_t vectors, Floats* target) {
  for (std::ptrdiff_t row = 0; row < rows; row += kLanes) {
    for (std::ptrdiff_t vector = 0; vector < vectors; ++vector, target += kLanes) {
      Floats words[kLanes];
      transpose(source + row * vectors + vector, vectors, words);
      LATENTIA_UNROLL
      for (int word = 0; word < kLanes; ++word) target[word] = words[word];
    }
  }
}

}  // namespace latentia::cpu::LATENTIA_ISA
LATENTIA_END_TARGET

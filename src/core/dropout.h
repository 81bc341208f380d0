// Which attention weights dropout keeps: a function of the seed and the weight's place, the same on every back end.
#pragma once

#include <cstdint>

#include "core/portable.h"

namespace latentia::core {

struct RandomWords {
  std::uint32_t words[4];
};

// Philox 4x32 with 10 rounds (Salmon, Moraes, Dror and Shaw, SC 2011).
LATENTIA_HD constexpr RandomWords philox(RandomWords counter, std::uint32_t key_low, std::uint32_t key_high) {
  for (int round = 0; round < 10; ++round) {
    const auto [a, b, c, d] = counter.words;
    const std::uint64_t first = std::uint64_t{0xD2511F53} * a;
    const std::uint64_t second = std::uint64_t{0xCD9E8D57} * c;
    counter = {{static_cast<std::uint32_t>(second >> 32) ^ b ^ key_low, static_cast<std::uint32_t>(second),
                static_cast<std::uint32_t>(first >> 32) ^ d ^ key_high, static_cast<std::uint32_t>(first)}};
    key_low += 0x9E3779B9;
    key_high += 0xBB67AE85;
  }
  return counter;
}

struct Dropout {
  std::uint32_t threshold = 0;  // floor(probability * 2^32): a weight is kept if its random word is at least this
  float gain = 1;               // of the kept weights: 1 / (1 - probability)
  std::uint64_t seed = 0;
  std::uint64_t offset = 0;

  LATENTIA_HD explicit operator bool() const { return threshold != 0; }

  // One draw serves the four keys of every 16 that a tensor core gives to one thread: k, k + 1, k + 8 and k + 9.
  // `stream` is request * heads + head, and `query` and `key` are positions within the request.
  LATENTIA_HD RandomWords draw(std::uint32_t stream, std::uint32_t query, std::uint32_t key) const {
    return philox({{key / 16 * 4 + key / 2 % 4, query, stream, static_cast<std::uint32_t>(offset)}},
                  static_cast<std::uint32_t>(seed), static_cast<std::uint32_t>((seed >> 32) + (offset >> 32)));
  }

  LATENTIA_HD bool keeps(const RandomWords& draw, std::uint32_t key) const {
    return draw.words[key / 8 % 2 * 2 + key % 2] >= threshold;
  }
};

}  // namespace latentia::core

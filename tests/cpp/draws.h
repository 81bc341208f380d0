// Seeded random choices that are the same with every standard library.
#pragma once

#include <gtest/gtest.h>

#include <bit>
#include <initializer_list>
#include <random>

namespace latentia::core {

class Draws {
 public:
  explicit Draws(int seed) : engine_(seed) {}

  // Both ends are included.
  int between(int low, int high) { return low + static_cast<int>(engine_() % (high - low + 1U)); }

  // As often tiny as huge.
  int any_size_to(int high) { return between(0, high) >> between(0, static_cast<int>(std::bit_width(high + 0U))); }

  bool one_in(int count) { return between(1, count) == 1; }

  int one_of(std::initializer_list<int> values) {
    return values.begin()[between(1, static_cast<int>(values.size())) - 1];
  }

 private:
  std::mt19937 engine_;
};

// Calls check(draws) with each seed, until one fails.
template <class Check>
void for_each_seed(int seeds, Check check) {
  for (int seed = 0; seed < seeds && !testing::Test::HasFailure(); ++seed) {
    SCOPED_TRACE(testing::Message() << "seed " << seed);
    Draws draws(seed);
    check(draws);
  }
}

}  // namespace latentia::core

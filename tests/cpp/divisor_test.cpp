// Division by multiplication against the processor's own.
#include "core/divisor.h"

#include <gtest/gtest.h>

#include <cstdint>

#include "draws.h"

namespace latentia::core {
namespace {

// The multiplier's error grows with the dividend, and shows first just below a multiple.
void check_divisor(int value, int any_dividend) {
  const Divisor divisor(value);
  const int last_multiple = INT32_MAX - INT32_MAX % value;
  ASSERT_EQ(divisor.value(), value);
  for (const int dividend : {0, 1, value - 1, value, any_dividend, last_multiple - 1, last_multiple, INT32_MAX}) {
    ASSERT_EQ(divisor.quotient(dividend), dividend / value) << dividend << " / " << value;
    ASSERT_EQ(divisor.remainder(dividend), dividend % value) << dividend << " % " << value;
  }
}

TEST(Divisor, IsExactForSmallDivisors) {
  Draws draws(0);
  for (int value = 1; value <= 1 << 16 && !HasFailure(); ++value) check_divisor(value, draws.any_size_to(INT32_MAX));
}

TEST(Divisor, IsExactBesideEveryPowerOfTwo) {
  for (int power = 1 << 30; power > 1; power /= 2) {
    for (const int value : {power - 1, power, power + 1, power - 1 + power}) check_divisor(value, power);
  }
}

TEST(Divisor, IsExactForDivisorsOfAnySize) {
  for_each_seed(5000,
                [](Draws& draws) { check_divisor(1 + draws.any_size_to(INT32_MAX - 1), draws.between(0, INT32_MAX)); });
}

}  // namespace
}  // namespace latentia::core

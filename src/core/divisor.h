// Division by a number fixed before a launch, as one multiplication: GPUs have no integer divider.
#pragma once

#include <bit>
#include <cstdint>

#include "core/portable.h"

namespace latentia::core {

// Exact for a positive divisor and any dividend that is not negative.
class Divisor {
 public:
  constexpr explicit Divisor(int value = 1)
      : value_(value),
        shift_(31 + static_cast<int>(std::bit_width(static_cast<unsigned>(value - 1)))),
        multiplier_(static_cast<std::uint32_t>((std::uint64_t{1} << shift_) / value + 1)) {}

  LATENTIA_HD constexpr int value() const { return value_; }

  LATENTIA_HD constexpr int quotient(int dividend) const {
    return static_cast<int>(std::uint64_t{static_cast<std::uint32_t>(dividend)} * multiplier_ >> shift_);
  }

  LATENTIA_HD constexpr int remainder(int dividend) const { return dividend - quotient(dividend) * value_; }

 private:
  int value_;
  int shift_;
  std::uint32_t multiplier_;
};

}  // namespace latentia::core

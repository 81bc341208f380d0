// What the tests of the public C++ API share.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <functional>
#include <limits>
#include <numeric>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "latentia/latentia.h"

namespace latentia::tests {

inline constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();
inline constexpr float kInf = std::numeric_limits<float>::infinity();

using Bf16Bits = std::uint16_t;

// A contiguous tensor that owns its values. It leaves the strides null, which no Python caller does.
template <class T>
struct Array {
  Array(std::vector<std::int64_t> extents, T fill)
      : shape(std::move(extents)),
        values(std::accumulate(shape.begin(), shape.end(), std::int64_t{1}, std::multiplies{}), fill) {}

  const DLTensor* view() {
    constexpr std::uint8_t kCode = std::is_floating_point_v<T>   ? kDLFloat
                                   : std::is_same_v<T, Bf16Bits> ? kDLBfloat
                                   : std::is_signed_v<T>         ? kDLInt
                                                                 : kDLUInt;
    tensor = {values.data(),
              {kDLCPU, 0},
              static_cast<int>(shape.size()),
              {kCode, sizeof(T) * 8, 1},
              shape.data(),
              nullptr,
              0};
    return &tensor;
  }

  std::vector<std::int64_t> shape;
  std::vector<T> values;
  DLTensor tensor{};
};

inline bool all_nan(const Array<float>& array) {
  return std::ranges::all_of(array.values, [](float value) { return std::isnan(value); });
}

// The call must throw an error of this kind whose message holds `text`.
inline void expect_thrown(const std::function<void()>& call, Error::Kind kind, std::string_view text) {
  try {
    call();
    ADD_FAILURE() << "nothing was thrown about " << text;
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), kind) << error.what();
    EXPECT_NE(std::string_view(error.what()).find(text), std::string_view::npos) << error.what();
  }
}

}  // namespace latentia::tests

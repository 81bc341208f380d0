// The FP8 codes and scales against their definitions in float64.
#include "core/fp8.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <limits>

namespace latentia::core {
namespace {

constexpr int kLargestCode = 0x7e;
constexpr int kSign = 0x80;
constexpr float kLargestFloat = std::numeric_limits<float>::max();

double size_of_code(int code) {
  const int exponent = code >> 3;
  const int mantissa = code & 7;
  return exponent == 0 ? std::ldexp(mantissa, -9) : std::ldexp(8 + mantissa, exponent - 10);
}

float above(float value) { return std::nextafter(value, kInf); }
float below(float value) { return std::nextafter(value, -kInf); }

TEST(E4m3, DecodesEveryCode) {
  for (int code = 0; code <= kLargestCode; ++code) {
    const auto size = static_cast<float>(size_of_code(code));
    EXPECT_EQ(bits_of(decode_e4m3(code)), bits_of(size)) << code;
    EXPECT_EQ(bits_of(decode_e4m3(code | kSign)), bits_of(-size)) << code;
  }
  EXPECT_EQ(decode_e4m3(kLargestCode), kMaxE4m3);
  EXPECT_TRUE(std::isnan(decode_e4m3(0x7f)));
  EXPECT_TRUE(std::isnan(decode_e4m3(0xff)));
}

// Walks every fp32 number from a quarter of the smallest code to twice the largest.
TEST(E4m3, EncodesEveryNumberInItsRangeToTheNearestEvenCode) {
  std::uint32_t bits = bits_of(0x1p-11F);
  for (int code = 0; code <= kLargestCode; ++code) {
    const double halfway = code == kLargestCode ? 2 * kMaxE4m3 : (size_of_code(code) + size_of_code(code + 1)) / 2;
    const std::uint32_t end = bits_of(static_cast<float>(halfway)) + (code % 2 == 0 ? 1 : 0);
    int wrong = 0;
    for (; bits < end; ++bits) {
      wrong += encode_e4m3(float_of(bits)) != code || encode_e4m3(-float_of(bits)) != (code | kSign) ? 1 : 0;
    }
    EXPECT_EQ(wrong, 0) << "numbers that should have code " << code;
  }
}

TEST(E4m3, EncodesNumbersOutsideItsRangeToItsEnds) {
  const auto check = [](float first, float last, int code) {
    for (std::uint32_t bits = bits_of(first); bits <= bits_of(last); bits += 1 << 12) {
      ASSERT_EQ(encode_e4m3(float_of(bits)), code) << float_of(bits);
      ASSERT_EQ(encode_e4m3(-float_of(bits)), code | kSign) << float_of(bits);
    }
  };
  check(0, 0x1p-10F, 0);
  check(kMaxE4m3, kInf, kLargestCode);
}

TEST(E4m3, EncodesEveryNaNAsOneCode) {
  int wrong = 0;
  for (std::uint32_t bits = bits_of(kInf) + 1; bits <= INT32_MAX; ++bits) {
    wrong += encode_e4m3(float_of(bits)) != kE4m3NaN || encode_e4m3(-float_of(bits)) != kE4m3NaN ? 1 : 0;
  }
  EXPECT_EQ(wrong, 0);
}

TEST(E8m0, EveryByteIsItsPowerOfTwoOrNaN) {
  for (int code = 0; code < kE8m0NaN; ++code) {
    EXPECT_EQ(decode_e8m0(code), std::ldexp(1.0, code - 127));
    EXPECT_EQ(encode_e8m0(decode_e8m0(code)), code);
  }
  EXPECT_TRUE(std::isnan(decode_e8m0(kE8m0NaN)));
  EXPECT_EQ(encode_e8m0(kNaN), kE8m0NaN);
}

TEST(GroupScale, FollowsTheRuleAtEveryBf16NumberAndItsNeighbours) {
  for (std::uint32_t bits = 0; bits < bits_of(kInf); bits += 1 << 16) {
    for (const float largest : {std::fabs(below(float_of(bits))), float_of(bits), above(float_of(bits))}) {
      ASSERT_EQ(group_scale(largest), std::exp2(std::ceil(std::log2(std::max(largest / 448.0, 1e-4))))) << largest;
    }
  }
  EXPECT_EQ(group_scale(kLargestFloat), 0x1p120F);
}

TEST(GroupScale, IgnoresValuesThatAreNotFinite) {
  for (const float value : {kInf, -kInf, kNaN}) EXPECT_EQ(finite_magnitude(value), 0);
  EXPECT_EQ(finite_magnitude(-kLargestFloat), kLargestFloat);
}

TEST(Quantize, SaturatesFiniteValuesAlone) {
  EXPECT_EQ(decode_e4m3(quantize(1.5F, 0.75F)), 2);
  EXPECT_EQ(decode_e4m3(quantize(1000, 1)), kMaxE4m3);
  EXPECT_EQ(decode_e4m3(quantize(-kLargestFloat, 0x1p-100F)), -kMaxE4m3);
  for (const float value : {kInf, -kInf, kNaN}) EXPECT_EQ(quantize(value, 1), kE4m3NaN);
}

class Scales : public testing::Test {
 protected:
  static constexpr std::byte kUntouched{0xaa};
  static constexpr KeyPlace kPlace{.page = 1, .row = 2};

  Scales() { bytes_.fill(kUntouched); }

  // The page stride is odd, so kPlace's scales are not aligned.
  PagedCache cache(Format format, int row_stride, int groups) {
    return {.scales = {bytes_.data(), 101, row_stride, groups}, .format = format};
  }

  int touched() const { return static_cast<int>(std::ssize(bytes_) - std::ranges::count(bytes_, kUntouched)); }

  std::array<std::byte, 256> bytes_;
};

TEST_F(Scales, Fp32OnesKeepEveryBit) {
  for (const Format format : {Format::kFp8x656, Format::kFp8x640}) {
    const PagedCache blocks = cache(format, 16, 4);
    write_scale(blocks, kPlace, 3, -0.1F);
    float stored = 0;
    std::memcpy(&stored, &bytes_[101 + 2 * 16 + 3 * 4], sizeof stored);
    EXPECT_EQ(stored, -0.1F);
    EXPECT_EQ(read_scale(blocks, kPlace, 3), -0.1F);
    EXPECT_EQ(touched(), 4);
    EXPECT_FALSE(has_fixed_scale(blocks));
  }
}

TEST_F(Scales, E8m0OnesAreFollowedByAZero) {
  const PagedCache packed = cache(Format::kFp8x584, 8, 7);
  for (int group = 0; group < 7; ++group) write_scale(packed, kPlace, group, std::ldexp(1.0F, group - 3));
  const std::array<std::uint8_t, 8> golden{124, 125, 126, 127, 128, 129, 130, 0};
  EXPECT_EQ(std::memcmp(&bytes_[101 + 2 * 8], golden.data(), golden.size()), 0);
  EXPECT_EQ(touched(), 8);
  for (int group = 0; group < 7; ++group) EXPECT_EQ(read_scale(packed, kPlace, group), std::ldexp(1.0F, group - 3));
}

TEST_F(Scales, AFixedOneIsANumberOrInMemory) {
  PagedCache fixed{.scales = {.width = 1}, .scale = 0.75F, .format = Format::kFp8x640};
  EXPECT_TRUE(has_fixed_scale(fixed));
  EXPECT_EQ(read_scale(fixed, kPlace, 0), 0.75F);
  float in_memory = 3;
  fixed.scales.data = reinterpret_cast<std::byte*>(&in_memory);
  EXPECT_TRUE(has_fixed_scale(fixed));
  EXPECT_EQ(read_scale(fixed, kPlace, 0), 3);
}

}  // namespace
}  // namespace latentia::core

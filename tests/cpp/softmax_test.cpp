// The softmax state and its merge, against sums in double precision.
#include "core/softmax.h"

#include <gtest/gtest.h>

#include <cmath>
#include <cstddef>
#include <random>
#include <vector>

namespace latentia::core {
namespace {

// A state, with the weighted sum of its keys' values.
struct Part {
  Softmax state;
  float sum = 0;
};

Part one_key(float logit, float value) { return {{logit * kLog2E, 1}, value}; }

Part join(Part a, Part b) {
  const Merged merged = merge(a.state, b.state);
  return {merged.state, merged.blend(a.sum, b.sum)};
}

// Joins random neighbours until one part is left.
Part join_in_any_order(std::vector<Part> parts, std::mt19937& random) {
  while (parts.size() > 1) {
    const auto first = parts.begin() + static_cast<std::ptrdiff_t>(random() % (parts.size() - 1));
    first[0] = join(first[0], first[1]);
    parts.erase(first + 1);
  }
  return parts[0];
}

class RandomKeys : public testing::TestWithParam<float> {};

TEST_P(RandomKeys, AnyOrderOfMergesGivesTheSoftmax) {
  const float centre = GetParam();
  const double tolerance = 1e-5 + 1e-6 * std::abs(centre);
  for (unsigned seed = 0; seed < 200; ++seed) {
    std::mt19937 random(seed);
    std::normal_distribution<float> normal;
    const float sink = seed % 2 == 0 ? -kInf : centre + 3 * normal(random);
    std::vector<Part> parts;
    double mass = 0;
    double sum = 0;
    for (unsigned key = 0; key <= seed; ++key) {
      const float logit = centre + 3 * normal(random);
      const float value = normal(random);
      mass += std::exp(double{logit} - centre);
      sum += std::exp(double{logit} - centre) * value;
      parts.push_back(one_key(logit, value));
      if (random() % 4 == 0) parts.emplace_back();
    }
    const double total = mass + std::exp(double{sink} - centre);

    const Part all = join_in_any_order(parts, random);
    const Finished finished = finish(all.state, sink, true);
    ASSERT_NEAR(all.sum * finished.factor, sum / total, tolerance) << "seed " << seed;
    ASSERT_NEAR(finished.lse, centre + std::log(total), tolerance) << "seed " << seed;
    ASSERT_NEAR(finish(all.state, sink, false).lse, centre + std::log(mass), tolerance) << "seed " << seed;
  }
}

INSTANTIATE_TEST_SUITE_P(Softmax, RandomKeys, testing::Values(0.0F, -200.0F, 200.0F));

TEST(Softmax, EmptyPartChangesNoBit) {
  const Part part{{-12345.678F, 1.7F}, 0.3F};
  for (const Part merged : {join(part, {}), join({}, part)}) {
    EXPECT_EQ(merged.state.peak, part.state.peak);
    EXPECT_EQ(merged.state.mass, part.state.mass);
    EXPECT_EQ(merged.sum, part.sum);
  }
}

TEST(Softmax, RowWithoutKeysIsZeroWithTheSinkAsItsLse) {
  const Softmax empty = join({}, {}).state;
  for (const float sink : {-kInf, -3.3F, 1000.0F, kInf}) {
    EXPECT_EQ(finish(empty, sink, true).factor, 0);
    EXPECT_EQ(finish(empty, sink, true).lse, sink);
    EXPECT_EQ(finish(empty, sink, false).lse, -kInf);
  }
}

TEST(Softmax, InfiniteSinkTakesAllTheWeight) {
  const Softmax keys = one_key(2, 1).state;
  EXPECT_EQ(finish(keys, kInf, true).factor, 0);
  EXPECT_EQ(finish(keys, kInf, true).lse, kInf);
  EXPECT_FLOAT_EQ(finish(keys, kInf, false).lse, 2);
}

TEST(Softmax, LseIsANaturalLogarithm) {
  const Part all = join({Softmax::from_lse(0), 1}, {Softmax::from_lse(std::log(3.0F)), 0});
  EXPECT_FLOAT_EQ(all.sum * finish(all.state, -kInf, true).factor, 0.25F);
  EXPECT_FLOAT_EQ(all.state.lse(), std::log(4.0F));
}

TEST(Softmax, EitherInfiniteLseMeansNoKeys) {
  EXPECT_EQ(Softmax::from_lse(-kInf).mass, 0);
  EXPECT_EQ(Softmax::from_lse(kInf).lse(), -kInf);
}

// This is how a bad page in one split turns a whole row into NaN.
TEST(Softmax, NanSurvivesEveryMergeAndSink) {
  for (const Softmax bad : {Softmax{-kInf, kNaN}, Softmax{0, kNaN}, Softmax::from_lse(kNaN)}) {
    for (const Softmax other : {Softmax{}, Softmax{1e4F, 1}}) {
      for (const float sink : {-kInf, 0.0F, kInf}) {
        const Finished finished = finish(merge(other, bad).state, sink, true);
        EXPECT_TRUE(std::isnan(finished.factor) && std::isnan(finished.lse)) << bad.peak << ' ' << sink;
      }
    }
  }
}

}  // namespace
}  // namespace latentia::core

// Philox against its published answers, and the way that dropout spends its words.
#include "core/dropout.h"

#include <gtest/gtest.h>

#include <array>
#include <cstdint>
#include <set>

namespace latentia::core {
namespace {

using Words = std::array<std::uint32_t, 4>;

Words words_of(const RandomWords& draw) { return std::to_array(draw.words); }

// The three known-answer vectors of philox4x32 with 10 rounds, from D. E. Shaw Research's Random123.
TEST(Philox, GivesTheKnownAnswers) {
  EXPECT_EQ(words_of(philox({{0, 0, 0, 0}}, 0, 0)), (Words{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8}));
  EXPECT_EQ(words_of(philox({{~0U, ~0U, ~0U, ~0U}}, ~0U, ~0U)),
            (Words{0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd}));
  EXPECT_EQ(words_of(philox({{0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344}}, 0xa4093822, 0x299f31d0)),
            (Words{0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1}));
}

TEST(Dropout, OneDrawServesFourKeysWithAWordEach) {
  const Dropout dropout{.threshold = 1, .seed = 7};
  for (const std::uint32_t first : {0U, 2U, 6U, 16U, 4100U}) {
    int word = 0;
    for (const std::uint32_t key : {first, first + 1, first + 8, first + 9}) {
      EXPECT_EQ(words_of(dropout.draw(3, 5, key)), words_of(dropout.draw(3, 5, first)));
      RandomWords others_only{{1, 1, 1, 1}};
      EXPECT_TRUE(dropout.keeps(others_only, key));
      others_only.words[word++] = 0;
      EXPECT_FALSE(dropout.keeps(others_only, key));
    }
  }
}

TEST(Dropout, EveryPartOfThePlaceAndOfTheSeedChangesTheDraw) {
  constexpr std::uint64_t kHigh = std::uint64_t{1} << 40;
  const std::set<Words> draws{words_of(Dropout{}.draw(0, 0, 0)),
                              words_of(Dropout{}.draw(1, 0, 0)),
                              words_of(Dropout{}.draw(0, 1, 0)),
                              words_of(Dropout{}.draw(0, 0, 2)),
                              words_of(Dropout{}.draw(0, 0, 16)),
                              words_of(Dropout{.seed = 1}.draw(0, 0, 0)),
                              words_of(Dropout{.seed = kHigh}.draw(0, 0, 0)),
                              words_of(Dropout{.offset = 1}.draw(0, 0, 0)),
                              words_of(Dropout{.offset = 2 * kHigh}.draw(0, 0, 0))};
  EXPECT_EQ(draws.size(), 9U);
}

}  // namespace
}  // namespace latentia::core

// Whatever the index tensors hold, an entry is either the key that they name or skipped, and never out of bounds.
#include "core/sparse.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <type_traits>
#include <utility>
#include <vector>

namespace latentia::core {
namespace {

constexpr std::int64_t kTwoTo32 = std::int64_t{1} << 32;
constexpr std::pair kSkipped{0, -1};

template <class Values>
Indices indices_of(const Values& values) {
  return {values.data(), std::is_same_v<typename Values::value_type, std::int64_t>};
}

KeyList list_over(int pages, int page_size) {
  KeyList list;
  list.cache.pages = pages;
  list.cache.page_size = page_size;
  list.page_size = Divisor(page_size);
  return list;
}

std::pair<int, int> page_and_row(const KeyList& list, int index, int owner = 0) {
  const KeyPlace place = list.place(index, owner);
  return place.is_live() ? std::pair{place.page, place.row} : kSkipped;
}

template <class Offsets>
SparseMlaProblem packed(const Offsets& offsets) {
  SparseMlaProblem problem;
  problem.q_offsets = indices_of(offsets);
  problem.batch = static_cast<int>(offsets.size()) - 1;
  return problem;
}

TEST(KeyList, CountsAreClampedToTheList) {
  KeyList list;
  list.top_k = 5;
  EXPECT_EQ(list.count({3, 2}), 5);

  const std::array<std::int64_t, 8> counts{INT64_MIN, -kTwoTo32 + 1, -1, 0, 3, 5, 6, kTwoTo32 + 1};
  const std::array expected{0, 0, 0, 0, 3, 5, 5, 5};
  list.counts = {.values = indices_of(counts), .token_stride = 1};
  for (int token = 0; token < 8; ++token) EXPECT_EQ(list.count({0, token}), expected[token]);
}

TEST(KeyList, TensorsMayBePaddedOrBroadcast) {
  const std::array<std::int32_t, 8> values{10, 11, 12, 13, 14, 15, 16, 17};
  KeyList list;
  list.top_k = 100;
  list.indices = {.values = indices_of(values), .request_stride = 0, .token_stride = 5};
  list.counts = {.values = indices_of(values), .request_stride = 3, .token_stride = 0};
  EXPECT_EQ(list.index({7, 0}, 1), 11);
  EXPECT_EQ(list.index({7, 1}, 2), 17);
  EXPECT_EQ(list.count({2, 9}), 16);
}

TEST(KeyList, EntriesPassFourBillion) {
  const QueryIndices indices{.values = {}, .request_stride = std::int64_t{65536} * 2048, .token_stride = 65536};
  EXPECT_EQ(indices.first({64, 65536}), 3 * kTwoTo32);
}

TEST(KeyList, SlotsAreCountedAcrossPages) {
  for (const int page_size : {1, 2, 53, 64}) {
    const KeyList list = list_over(3, page_size);
    for (int slot = 0; slot < 3 * page_size; ++slot) {
      EXPECT_EQ(page_and_row(list, slot), std::pair(slot / page_size, slot % page_size));
    }
    for (const int slot : {INT32_MIN, -2, -1, 3 * page_size, INT32_MAX}) EXPECT_EQ(page_and_row(list, slot), kSkipped);
  }
  EXPECT_EQ(page_and_row(list_over(0, 64), 0), kSkipped);
}

TEST(KeyList, WideIndicesDoNotWrapIntoTheLargestCache) {
  const std::array<std::int64_t, 6> values{INT32_MAX - 1, INT32_MAX, kTwoTo32, -kTwoTo32, INT64_MAX, INT64_MIN};
  KeyList list = list_over(INT32_MAX, 1);
  list.indices.values = indices_of(values);
  EXPECT_EQ(page_and_row(list, list.index({}, 0)), std::pair(INT32_MAX - 1, 0));
  for (int entry = 1; entry < 6; ++entry) EXPECT_EQ(page_and_row(list, list.index({}, entry)), kSkipped);
}

TEST(KeyList, PositionsGoThroughTheOwnersRowOfTheTable) {
  const std::array<std::int32_t, 8> table{1, 0, 1, 99, 0, -1, 7, 99};
  KeyList list = list_over(2, 4);
  list.page_table = {.pages = indices_of(table), .entries_per_request = 4, .capacity = 12};
  EXPECT_EQ(page_and_row(list, 3, 0), std::pair(1, 3));
  EXPECT_EQ(page_and_row(list, 3, 1), std::pair(0, 3));
  // The table bounds a position, whatever the cache's size.
  EXPECT_EQ(page_and_row(list, 11, 0), std::pair(1, 3));
  EXPECT_EQ(page_and_row(list, 12, 0), kSkipped);
  EXPECT_EQ(page_and_row(list, -1, 1), kSkipped);
  // A page outside the cache stays live, so that the kernel can tell it from padding.
  EXPECT_EQ(page_and_row(list, 4, 1), std::pair(-1, 0));
  EXPECT_EQ(page_and_row(list, 9, 1), std::pair(7, 1));
}

TEST(SparseMlaProblem, BatchedTokensBelongToTheirRequest) {
  SparseMlaProblem problem;
  problem.q_len = Divisor(3);
  for (int token = 0; token < 12; ++token) {
    const Query query = problem.query(token);
    EXPECT_EQ(std::pair(query.request, query.token), std::pair(token / 3, token % 3));
    EXPECT_EQ(problem.owner(query), token / 3);
    EXPECT_FALSE(problem.is_padding(query));
  }
}

// Every batch of 1 to 5 requests with 0 to 2 tokens each, after one token of padding.
TEST(SparseMlaProblem, PackedTokensBelongToTheRequestThatSpansThem) {
  for (int batch = 1, patterns = 3; batch <= 5; ++batch, patterns *= 3) {
    for (int pattern = 0; pattern < patterns; ++pattern) {
      std::vector<std::int32_t> offsets{1};
      for (int digit = 1; digit < patterns; digit *= 3) offsets.push_back(offsets.back() + pattern / digit % 3);
      const SparseMlaProblem problem = packed(offsets);
      EXPECT_TRUE(problem.is_padding({0, 0}));
      EXPECT_TRUE(problem.is_padding({0, offsets.back()}));
      for (int token = 1; token < offsets.back(); ++token) {
        EXPECT_FALSE(problem.is_padding({0, token}));
        EXPECT_EQ(problem.owner({0, token}), std::ranges::upper_bound(offsets, token) - offsets.begin() - 1);
      }
    }
  }
}

TEST(SparseMlaProblem, OwnerIsARequestWhateverTheOffsetsHold) {
  const std::array<std::int64_t, 6> values{INT64_MIN, -1, 0, 2, kTwoTo32 + 1, INT64_MAX};
  for (int pattern = 0; pattern < 6 * 6 * 6 * 6; ++pattern) {
    const std::array offsets{values[pattern % 6], values[pattern / 6 % 6], values[pattern / 36 % 6],
                             values[pattern / 216]};
    const SparseMlaProblem problem = packed(offsets);
    for (int token = 0; token < 4; ++token) {
      EXPECT_TRUE((Range{0, 3}.contains(problem.owner({0, token}))));
      EXPECT_EQ(problem.is_padding({0, token}), token < offsets.front() || token >= offsets.back());
    }
  }
}

TEST(SparseMlaProblem, ExtraKeysFollowTheMainOnesAtTheNextBoundary) {
  constexpr int kAlignment = SparseMlaProblem::kListAlignment;
  std::array<std::int32_t, 2> counts{};
  SparseMlaProblem problem;
  problem.lists[0].top_k = 2 * kAlignment + 1;
  problem.lists[1].top_k = 5;
  problem.lists[0].counts.values = {&counts.front(), false};
  problem.lists[1].counts.values = {&counts.back(), false};
  for (int main = 0; main <= problem.lists[0].top_k; ++main) {
    const int start = SparseMlaProblem::extra_start(main);
    EXPECT_EQ(start % kAlignment, 0);
    EXPECT_TRUE((Range{main, main + kAlignment}.contains(start)));
    for (const int extra : {0, 3, 9}) {
      counts = {main, extra};
      EXPECT_EQ(problem.request(0).sequence.keys, (Range{0, start + std::min(extra, 5)}));
      EXPECT_LE(problem.request(0).sequence.keys.end, problem.most_keys());
    }
  }
}

TEST(SparseMlaProblem, PaddingHasNoQueriesToSchedule) {
  const std::array<std::int32_t, 2> offsets{1, 3};
  SparseMlaProblem problem = packed(offsets);
  problem.q_len = Divisor(4);
  for (int token = 0; token < 4; ++token) {
    EXPECT_EQ(problem.request(token).sequence.queries, token == 1 || token == 2 ? 1 : 0);
    EXPECT_EQ(problem.request(token).first_token, token);
    EXPECT_EQ(problem.tensor_request(token), 0);
  }
}

}  // namespace
}  // namespace latentia::core

// Whatever the index tensors hold, a request is either exactly what they say or invalid, and never out of bounds.
#include <gtest/gtest.h>

#include <array>
#include <cstdint>

#include "core/problems.h"

namespace latentia::core {
namespace {

constexpr int kCapacity = 6;
constexpr int kTokens = 5;
constexpr int kMaxQueries = 3;
constexpr std::int64_t kTwoTo32 = std::int64_t{1} << 32;
constexpr std::array<std::int64_t, 15> kValues{INT64_MIN, -kTwoTo32 + 1, INT32_MIN,    -1,       0, 1, 2, 3, 4, 5, 6,
                                               7,         INT32_MAX,     kTwoTo32 + 1, INT64_MAX};

template <class Index>
Request read_request(Index start, Index length, const std::array<Index, 2>* offsets = nullptr) {
  constexpr bool kWide = sizeof(Index) == 8;
  MlaProblem problem;
  problem.page_table.capacity = kCapacity;
  problem.kv_starts = {&start, kWide};
  problem.kv_lengths = {&length, kWide};
  if (offsets != nullptr) problem.q_offsets = {offsets->data(), kWide};
  problem.batch = 1;
  problem.max_q_len = kMaxQueries;
  problem.tokens = kTokens;
  return problem.request(0);
}

template <class Index>
void check_keys(Index start, Index length) {
  SCOPED_TRACE(testing::Message() << "keys " << start << " to " << length);
  const Request request = read_request(start, length);
  const bool valid = start >= 0 && length >= 0 && length <= kCapacity;
  const bool has_keys = valid && start < length;
  EXPECT_EQ(request.valid, valid);
  EXPECT_EQ(request.sequence.keys.begin, has_keys ? start : 0);
  EXPECT_EQ(request.sequence.keys.end, has_keys ? length : 0);
  EXPECT_EQ(request.sequence.queries, kMaxQueries);
}

template <class Index>
void check_queries(Index begin, Index end) {
  SCOPED_TRACE(testing::Message() << "queries " << begin << " to " << end);
  const std::array offsets{begin, end};
  const Request request = read_request<Index>(0, kCapacity, &offsets);
  const Range tokens{request.first_token, request.first_token + request.sequence.queries};
  const bool valid = 0 <= begin && begin <= end && end <= kTokens && end - begin <= kMaxQueries;
  EXPECT_EQ(request.valid, valid);
  EXPECT_EQ(request.sequence.keys.size(), valid ? kCapacity : 0);
  EXPECT_TRUE(!valid || (tokens.begin == begin && tokens.end == end));
  EXPECT_TRUE((Range{0, kTokens}.covers(tokens)));
  EXPECT_TRUE((Range{0, kMaxQueries + 1}.contains(request.sequence.queries)));
}

template <class Index>
void for_each_pair(void (*check)(Index, Index)) {
  for (const std::int64_t first : kValues) {
    for (const std::int64_t second : kValues) check(static_cast<Index>(first), static_cast<Index>(second));
  }
}

TEST(Request, KeysAreAsGivenOrNone) {
  for_each_pair(check_keys<std::int32_t>);
  for_each_pair(check_keys<std::int64_t>);
}

TEST(Request, QueriesStayInsideTheirTensor) {
  for_each_pair(check_queries<std::int32_t>);
  for_each_pair(check_queries<std::int64_t>);
}

}  // namespace
}  // namespace latentia::core

// Whatever the index tensors hold, a request is either exactly what they say or invalid, and never out of bounds.
#include <gtest/gtest.h>

#include <array>
#include <cstdint>

#include "core/attention.h"
#include "core/kv_append.h"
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
Indices indices_of(const Index& first) {
  return {&first, sizeof(Index) == 8};
}

AttentionProblem one_attention_request(int capacity) {
  AttentionProblem problem;
  problem.cache.page_size = kCapacity;
  problem.page_table.capacity = capacity;
  problem.batch = problem.max_q_len = problem.tokens = 1;
  return problem;
}

// Every request and length over packed keys, with a bias that has a column for each of them and with one that has 4.
template <class Index>
void check_packed_keys(Index begin, Index end) {
  SCOPED_TRACE(testing::Message() << "rows " << begin << " to " << end);
  const std::array offsets{begin, end};
  const bool has_rows = 0 <= begin && begin <= end && end <= kCapacity;
  for (const int columns : {kCapacity, 4}) {
    AttentionProblem problem = one_attention_request(columns);
    problem.kv_offsets = indices_of(offsets[0]);
    const auto expect_length = [&](std::int64_t length) {
      const Request request = problem.request(0);
      const bool valid = has_rows && 0 <= length && length <= end - begin && length <= columns;
      EXPECT_EQ(request.valid, valid) << length << " keys, " << columns << " columns";
      EXPECT_EQ(request.sequence.keys, (Range{0, valid ? static_cast<int>(length) : 0}));
      for (int position = 0; position < request.sequence.keys.end; ++position) {
        EXPECT_EQ(problem.place(0, position).page, 0);
        EXPECT_EQ(problem.place(0, position).row, begin + position);
      }
    };
    expect_length(has_rows ? end - begin : 0);
    for (const std::int64_t& length : kValues) {
      problem.kv_lengths = indices_of(length);
      expect_length(length);
    }
  }
}

template <class Index>
void check_attention_keys(Index start, Index length) {
  AttentionProblem problem = one_attention_request(kCapacity);
  problem.max_q_len = kMaxQueries;
  problem.tokens = kTokens;
  problem.kv_starts = indices_of(start);
  EXPECT_EQ(problem.request(0), read_request<Index>(start, kCapacity));
  problem.kv_lengths = indices_of(length);
  EXPECT_EQ(problem.request(0), read_request(start, length));
}

// A new token goes where its offsets and length say, or nowhere.
template <class Index>
void check_new_tokens(Index begin, Index end) {
  const std::array offsets{begin, end};
  KvAppend append;
  append.cache.pages = append.batch = 1;
  append.cache.page_size = append.page_table.capacity = kCapacity;
  append.q_offsets = indices_of(offsets[0]);
  append.tokens = kTokens;
  append.q_len = Divisor(kTokens);
  for (const std::int64_t& length : kValues) {
    append.kv_lengths = indices_of(length);
    for (int index = 0; index < kTokens; ++index) {
      SCOPED_TRACE(testing::Message() << "token " << index << " of " << begin << " to " << end << ", length "
                                      << length);
      const bool is_live =
          0 <= begin && begin <= index && index < end && end <= kTokens && end - index <= length && length <= kCapacity;
      const NewToken token = append.token(index);
      EXPECT_EQ(append.is_written(token), is_live);
      EXPECT_TRUE(!is_live || token.place.row == length - (end - index));
    }
  }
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

TEST(AttentionRequest, KeysAreMlasAndFillTheCacheWithoutALength) {
  for_each_pair(check_attention_keys<std::int32_t>);
  for_each_pair(check_attention_keys<std::int64_t>);
}

TEST(AttentionRequest, PackedKeysStayInsideTheirRowsAndTheBias) {
  for_each_pair(check_packed_keys<std::int32_t>);
  for_each_pair(check_packed_keys<std::int64_t>);
}

TEST(AttentionRequest, PlaceIsOnTheRequestsOwnPageOrTheTables) {
  AttentionProblem problem = one_attention_request(kCapacity);
  EXPECT_EQ(problem.place(1, 4).page, 1);
  EXPECT_EQ(problem.place(1, 4).row, 4);

  const std::array<std::int64_t, 6> table{7, 8, -1, 9, kTwoTo32 + 1, -1};
  problem.page_table = {.pages = indices_of(table[0]), .entries_per_request = 3, .capacity = kCapacity};
  problem.page_size = Divisor(3);
  problem.cache.pages = 10;
  EXPECT_EQ(problem.place(0, 4).page, 8);
  EXPECT_EQ(problem.place(0, 4).row, 1);
  EXPECT_EQ(problem.place(1, 2).page, 9);
  EXPECT_FALSE(problem.cache.has_page(problem.place(1, 3).page));
}

TEST(NewToken, StaysInsideItsRequest) {
  for_each_pair(check_new_tokens<std::int32_t>);
  for_each_pair(check_new_tokens<std::int64_t>);
}

}  // namespace
}  // namespace latentia::core

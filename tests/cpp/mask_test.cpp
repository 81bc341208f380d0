// Masks and key tiles against the plain definition, exhaustively on small shapes.
#include "core/mask.h"

#include <gtest/gtest.h>

#include <cstdint>
#include <set>
#include <string>
#include <vector>

namespace latentia::core {
namespace {

constexpr int kLongest = 9;
constexpr int kMostQueries = 4;

struct Shape {
  Mask mask;
  Sequence sequence;

  // The definition, in 64 bits so that it cannot overflow.
  bool sees(std::int64_t query, std::int64_t key) const {
    const Range keys = sequence.keys;
    const std::int64_t own = mask.align_top_left ? keys.begin + query : keys.end - sequence.queries + query;
    if (key < keys.begin || key >= keys.end || (mask.causal && key > own)) return false;
    return key - keys.begin < mask.sink_tokens || (own - key <= mask.left && key - own <= mask.right);
  }

  int viewers(Range queries, int key) const {
    int count = 0;
    for (int query = queries.begin; query < queries.end; ++query) count += sees(query, key) ? 1 : 0;
    return count;
  }

  std::string text() const {
    return (testing::Message() << "causal " << mask.causal << ", top left " << mask.align_top_left << ", window "
                               << mask.left << ' ' << mask.right << ", sinks " << mask.sink_tokens << ", keys "
                               << sequence.keys.begin << " to " << sequence.keys.end << ", queries "
                               << sequence.queries)
        .GetString();
  }
};

std::vector<Mask> small_masks() {
  std::vector<Mask> masks;
  for (const int flags : {0, 1, 2, 3}) {
    for (const int left : {0, 1, 4, kMaxTokens}) {
      for (const int right : {0, 2, kMaxTokens}) {
        for (const int sink_tokens : {0, 1, 3, kMaxTokens}) {
          masks.push_back({flags % 2 == 1, flags / 2 == 1, left, right, sink_tokens});
        }
      }
    }
  }
  return masks;
}

std::vector<Shape> small_shapes() {
  std::vector<Shape> shapes;
  for (const Mask& mask : small_masks()) {
    for (int end = 0; end <= kLongest; ++end) {
      for (int begin = 0; begin <= end; ++begin) {
        for (int queries = 1; queries <= kMostQueries; ++queries) shapes.push_back({mask, {{begin, end}, queries}});
      }
    }
  }
  return shapes;
}

// Calls check(shape, queries) for every run of queries of every small shape, until one fails.
template <class Check>
void for_each_run(Check check) {
  for (const Shape& shape : small_shapes()) {
    for (int end = 1; end <= shape.sequence.queries; ++end) {
      for (int begin = 0; begin < end && !testing::Test::HasFailure(); ++begin) check(shape, Range{begin, end});
    }
  }
}

TEST(Mask, VisibleKeysFollowTheDefinition) {
  for_each_run([](const Shape& shape, Range queries) {
    const KeySet visible = shape.mask.visible(shape.sequence, queries.begin);
    for (int key = -1; key <= kLongest; ++key) {
      ASSERT_EQ(visible.contains(key), shape.sees(queries.begin, key)) << shape.text() << ", key " << key;
    }
  });
}

// A key too many would be read although it may hold NaN, or have no page.
TEST(Mask, VisibleToAnyIsExactlyTheUnion) {
  for_each_run([](const Shape& shape, Range queries) {
    const KeySet any = shape.mask.visible_to_any(shape.sequence, queries);
    for (int key = -1; key <= kLongest; ++key) {
      ASSERT_EQ(any.contains(key), shape.viewers(queries, key) > 0) << shape.text() << ", key " << key;
    }
  });
}

TEST(Mask, CoveredTileNeedsNoMasking) {
  for_each_run([](const Shape& shape, Range queries) {
    const KeySet all = shape.mask.visible_to_all(shape.sequence, queries);
    for (int key = -1; key <= kLongest; ++key) {
      const bool shared = shape.viewers(queries, key) == queries.size();
      const bool next_shared = shape.viewers(queries, key + 1) == queries.size();
      const bool covered = all.covers({key, key + 2});
      ASSERT_TRUE(!covered || (shared && next_shared)) << shape.text() << ", key " << key;
      ASSERT_TRUE(shape.mask.sink_tokens > 0 || covered == (shared && next_shared)) << shape.text() << ", key " << key;
    }
  });
}

TEST(Mask, LargestSizesDoNotOverflow) {
  for (const Mask& mask : small_masks()) {
    for (const Range keys : {Range{0, 1}, Range{0, kMaxTokens}, Range{kMaxTokens - 1, kMaxTokens}}) {
      const Shape shape{mask, {keys, kMaxTokens}};
      for (const int query : {0, kMaxTokens - 1}) {
        for (const int key : {0, kMaxTokens / 2, kMaxTokens - 1, kMaxTokens}) {
          ASSERT_EQ(mask.visible(shape.sequence, query).contains(key), shape.sees(query, key)) << shape.text();
        }
      }
    }
  }
}

template <int kKeys>
void check_tiles(const Shape& shape, Range queries) {
  std::set<int> wanted;
  for (int key = 0; key < kLongest; ++key) {
    if (shape.viewers(queries, key) > 0) wanted.insert(key - key % kKeys);
  }
  const KeyTiles tiles(shape.mask.visible_to_any(shape.sequence, queries), Divisor(kKeys));
  ASSERT_EQ(tiles.count(), std::ssize(wanted)) << shape.text();
  int tile = 0;
  for (const int first : wanted) {
    const Range keys = tiles.keys(tile++);
    ASSERT_TRUE(keys.begin == first && keys.size() == kKeys) << shape.text();
  }
}

TEST(KeyTiles, AreTheTilesWithAVisibleKeyOnceEachInOrder) {
  for_each_run(check_tiles<1>);
  for_each_run(check_tiles<3>);
  for_each_run(check_tiles<4>);
}

template <int kKeys>
void check_within(const Shape& shape, Range queries) {
  const KeySet any = shape.mask.visible_to_any(shape.sequence, queries);
  const Range shared = shape.mask.visible_to_all(shape.sequence, queries).window;
  const KeyTiles tiles(any, Divisor(kKeys));
  const Range within = tiles.within(shared, Divisor(kKeys));
  ASSERT_TRUE(within.empty() || (Range{0, tiles.count()}.covers(within))) << shape.text();
  for (int tile = 0; tile < tiles.count(); ++tile) {
    const Range keys = tiles.keys(tile);
    const bool holds_sinks = !any.sinks.empty() && keys.begin < any.sinks.end;
    ASSERT_EQ(within.contains(tile), !holds_sinks && shared.covers(keys)) << shape.text() << ", tile " << tile;
  }
}

TEST(KeyTiles, WithinAreThoseAfterTheSinksThatTheKeysCover) {
  for_each_run(check_within<1>);
  for_each_run(check_within<3>);
  for_each_run(check_within<4>);
}

TEST(KeyTiles, SkipTheGapInTheLongestContext) {
  const Mask mask{.left = 99, .sink_tokens = 4};
  const KeyTiles tiles(mask.visible({{0, kMaxTokens}, 1}, 0), Divisor(64));
  ASSERT_EQ(tiles.count(), 3);
  EXPECT_EQ(tiles.keys(0).begin, 0);
  EXPECT_EQ(tiles.keys(1).begin, kMaxTokens - 128);
  EXPECT_EQ(tiles.keys(2).end, kMaxTokens);
}

}  // namespace
}  // namespace latentia::core

// The sliding attention kernel's tiles, checked against the mask on every step of small requests.
#include <gtest/gtest.h>

#include <vector>

#include "cuda/attention/sliding/walk.h"

namespace latentia::gpu::sliding {
namespace {

using core::Mask;
using core::Range;
using core::Sequence;

std::vector<Mask> masks() {
  std::vector<Mask> all;
  for (const int left : {0, 127, 136, 137, 255, 300}) {
    for (const int right : {0, 40}) {
      for (const int sink_tokens : {0, 1, kAtomKeys}) {
        for (const bool align_top_left : {false, true}) {
          for (const bool causal : {false, true}) all.push_back({causal, align_top_left, left, right, sink_tokens});
        }
      }
    }
  }
  return all;
}

void for_each_walk(auto check) {
  for (const Mask& mask : masks()) {
    for (const Sequence sequence :
         {Sequence{{0, 0}, 3}, {{0, 5}, 200}, {{0, 500}, 500}, {{21, 453}, 77}, {{13, 160}, 450}}) {
      for (const int tokens : {1, 8, 21, 64}) {
        const bool has_sinks = mask.sink_tokens > 0;
        const int most_keys = mask.left + tokens + (mask.causal ? 0 : mask.right);
        const int most_tiles = tiles_for(most_keys + kAtomKeys - 1, has_sinks);
        if (most_tiles > kMostTiles) continue;
        check(Walk{mask, sequence, tokens, most_tiles, has_sinks}, core::ceil_div(sequence.queries, tokens));
      }
    }
  }
}

TEST(SlidingWalk, MultipliesEveryVisibleKeyOnce) {
  for_each_walk([](const Walk& walk, int steps) {
    for (int step = 0; step < steps; ++step) {
      const StepKeys keys = walk.keys(step);
      const Range from_ring{keys.begin() + (walk.has_sinks ? kAtomKeys : 0), keys.end};
      for (int query = walk.queries(step).begin; query < walk.queries(step).end; ++query) {
        const core::KeySet visible = walk.mask.visible(walk.sequence, query);
        const core::KeySet seen = walk.seen_by(query);
        int wrong = 0;
        for (int key = -kTileKeys; key < walk.sequence.keys.end + kTileKeys; ++key) {
          const int times = int{seen.sinks.contains(key)} + int{seen.window.contains(key) && from_ring.contains(key)};
          wrong += int{times != int{visible.contains(key)}};
        }
        ASSERT_EQ(wrong, 0) << "query " << query;
      }
    }
  });
}

TEST(SlidingWalk, MovesOnlyForwardAndFitsTheRing) {
  for_each_walk([](const Walk& walk, int steps) {
    for (int step = 0; step < steps; ++step) {
      const StepKeys keys = walk.keys(step);
      const StepKeys before = walk.keys(core::larger(step - 1, 0));
      ASSERT_TRUE(before.oldest <= keys.oldest && before.end <= keys.end);
      ASSERT_TRUE(keys.oldest <= keys.begin() && keys.begin() % kAtomKeys == 0);
      ASSERT_LT(static_cast<int>(stages_for(keys.end - keys.oldest)), kStages);
      const Range positions = walk.positions({step, step + 1});
      ASSERT_TRUE(positions.size() >= kTileKeys && positions.begin % core::kBoxKeys == 0);
    }
  });
}

TEST(SlidingWalk, FitsAWindowOf128AndItsSinkTokensInOneTile) {
  const Mask mask{.left = 127, .right = 0, .sink_tokens = 4};
  const Walk walk{mask, {{0, 1024}, 1024}, 8, 2, true};
  for (int step = 0; step < 128; ++step) EXPECT_EQ(walk.keys(step).tiles, 1);
}

}  // namespace
}  // namespace latentia::gpu::sliding

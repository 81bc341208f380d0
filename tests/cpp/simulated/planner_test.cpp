// What the dual path's cost model chooses on an H100, in cases where one division is far ahead of the others.
#include <gtest/gtest.h>

#include "simulated/draw.h"

namespace latentia::tests {
namespace {

constexpr int kH100 = 0;

ExpansionPlan planned(Size heads, const ExpansionNeeds& needs) {
  Draw draw(kH100, 0);
  const DLTensor* w = draw.tensor({heads, 512, 128});
  return plan_expansion({w, w}, {.data = draw.tensor({1, 64, 576})}, needs);
}

// Of mla, for 128 requests with 8704 keys.
int launches(Size heads, Size shared_prefix, Size table_width = 136) {
  constexpr Size kBatch = 128;
  Draw draw(kH100, 0);
  simulation.launches = 0;
  mla({.q_latent = draw.tensor({kBatch, 1, heads, 512}),
       .q_rope = draw.tensor({kBatch, 1, heads, 64}),
       .cache = {.data = draw.tensor({2000, 64, 576})},
       .page_table = draw.tensor({kBatch, table_width}, kInt),
       .kv_lengths = draw.tensor({kBatch}, kInt)},
      {.out = draw.tensor({kBatch, 1, heads, 512}), .lse = draw.tensor({kBatch, 1, heads}, kFp32)},
      {.scale = 1, .shared_prefix = shared_prefix});
  return simulation.launches;
}

TEST(Planner, ExpandsNothingThatFewQueriesRead) {
  for (const Size q_len : {1, 4}) EXPECT_EQ(planned(128, {.batch = 32, .q_len = q_len, .context = 4096}).length, 0);
  EXPECT_EQ(planned(128, {.batch = 4, .context = 8704, .prefix = 8192}).length, 0);
}

TEST(Planner, LeavesSomeKeysLatentWhereMemoryWouldLimitTheRest) {
  const ExpansionPlan plan = planned(128, {.batch = 8, .q_len = 64, .context = 4096});
  EXPECT_GT(plan.length, 4096 / 2);
  EXPECT_LT(plan.length, 4096 * 7 / 8);
  EXPECT_LT(1.08 * plan.estimated_us, plan.latent_us);
}

TEST(Planner, ExpandsAPrefixWholeWhereArithmeticLimitsBothForms) {
  EXPECT_EQ(planned(128, {.batch = 512, .context = 8704, .prefix = 8192}).length, 8192);
}

TEST(Planner, GainsMoreFromALargerBudget) {
  double previous_us = 1e9;
  for (const Size megabytes : {0, 150, 300, 600}) {
    const ExpansionPlan plan =
        planned(128, {.batch = 256, .context = 8704, .prefix = 8192, .budget_bytes = megabytes << 20});
    EXPECT_LE(plan.bytes, megabytes << 20);
    EXPECT_LT(plan.estimated_us, previous_us);
    previous_us = plan.estimated_us;
  }
}

TEST(SharedPrefix, HasAPathOfItsOwnOnlyWhereThatFillsTiles) {
  EXPECT_GT(launches(16, 8192), launches(16, 0));
  EXPECT_GT(launches(16, 8192, 1024), launches(16, 0, 1024));
  EXPECT_EQ(launches(16, 64), launches(16, 0));
  for (const Size heads : {64, 128}) EXPECT_EQ(launches(heads, 8192), launches(heads, 0));
}

}  // namespace
}  // namespace latentia::tests

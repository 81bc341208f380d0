// The jobs of Hopper's kernel for expanded keys.
#include "core/expanded_jobs.h"

#include <gtest/gtest.h>

#include <map>
#include <random>
#include <tuple>
#include <vector>

namespace latentia::core {
namespace {

TEST(ExpandedJob, TilesHoldEachKeyOnceAndReadNoRowAfterALongRun) {
  for (const int capacity : {1, 100, 128, 300, 512}) {
    for (int begin = 0; begin < capacity; begin += 7) {
      for (int size = 1; size <= capacity; size += 5) {
        const ExpandedJob job{.keys = {begin, begin + size}};
        int next = begin;
        for (int index = 0; index < job.all_tiles(capacity); ++index) {
          const ExpandedTile tile = job.tile(index, capacity);
          ASSERT_EQ(tile.keys.begin, next);
          ASSERT_TRUE((Range{tile.first_row, tile.first_row + kExpandedTileKeys}.covers(tile.keys)));
          ASSERT_GE(tile.first_row, begin);
          ASSERT_EQ(tile.first_stored, tile.first_row % capacity);
          ASSERT_LE(tile.first_stored + tile.keys.end - tile.first_row, capacity);
          ASSERT_TRUE(!tile.overhangs() || tile.first_row == begin || tile.first_row == capacity);
          next = tile.keys.end;
        }
        ASSERT_EQ(next, begin + size);
      }
    }
  }
}

TEST(ExpandedAttention, GivesEachBlockOfRowsEveryTileAndEveryPartOnce) {
  std::mt19937 random(0);
  const auto draw = [&](int low, int high) { return std::uniform_int_distribution(low, high)(random); };
  for (int trial = 0; trial < 500; ++trial) {
    const int length = draw(1, trial % 10 == 0 ? 100000 : 2000);
    const int processors = draw(8, 132);
    const int most_parts = draw(2, 16);
    std::vector<int> lengths(draw(1, 5));
    for (int& each : lengths) each = draw(0, 1) == 0 ? length : draw(0, length);
    ExpandedAttention attention;
    AttentionProblem& problem = attention.problem;
    problem.kv_lengths = {lengths.data()};
    problem.batch = static_cast<int>(lengths.size());
    problem.heads = draw(1, 40);
    problem.tokens = problem.max_q_len = draw(1, trial % 3 == 0 ? 1500 : 200);
    problem.page_table.capacity = problem.cache.page_size = length;
    const StreamSchedule& schedule = attention.schedule = StreamSchedule::of(
        {problem.batch * problem.heads, ceil_div(length, kExpandedTileKeys), draw(1, problem.tokens)}, processors,
        most_parts, trial % 2 == 0);
    ASSERT_LE(schedule.blocks(), processors);
    ASSERT_LE(schedule.parts, most_parts);

    struct Taken {
      int keys = 0;
      int parts = 0;
    };
    std::map<std::tuple<int, int, int>, Taken> taken;
    const int cluster = schedule.team_blocks % 2 == 0 ? draw(1, 2) : 1;
    std::vector<std::vector<Range>> tiles_of_blocks(schedule.blocks());
    for (int block = 0; block < schedule.blocks(); ++block) {
      attention.for_each_job(block, cluster, [&](const ExpandedJob& job) {
        tiles_of_blocks[block].push_back(job.tiles);
        if (job.tokens.empty()) return;
        Taken& so_far = taken[{job.group, job.head, job.tokens.begin}];
        EXPECT_EQ(job.parts.begin, so_far.parts);
        so_far.parts = job.parts.end;
        for (int index = job.tiles.begin; index < job.tiles.end; ++index) {
          const Range keys = job.tile(index, length).keys;
          EXPECT_TRUE(keys.empty() || keys.begin == so_far.keys);
          so_far.keys += keys.size();
        }
      });
      ASSERT_EQ(tiles_of_blocks[block], tiles_of_blocks[block - block % cluster]);
    }
    ASSERT_EQ(taken.size(), problem.batch * problem.heads * ceil_div(problem.tokens, schedule.block_rows));
    for (const auto& [rows, all] : taken) {
      ASSERT_EQ(all.keys, lengths[std::get<0>(rows)]);
      ASSERT_EQ(all.parts, schedule.parts);
    }
  }
}

}  // namespace
}  // namespace latentia::core

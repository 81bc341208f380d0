// How Hopper's kernel for expanded keys divides its work.
//
// A stream is one head's keys of one group. The streams lie end to end, each as the same number of steps, and each team
// of blocks takes an equal run of those. A team's blocks read the same keys for different query tokens. What a team has
// of a stream is a part, which the output projection merges with the others.
#pragma once

#include <algorithm>
#include <cstdint>

#include "core/arrays.h"
#include "core/attention.h"
#include "core/portable.h"

namespace latentia::core {

inline constexpr int kExpandedTileKeys = 128;
inline constexpr int kExpandedKeyDim = 128;  // these three are the most
inline constexpr int kExpandedRopeDim = 64;
inline constexpr int kExpandedValueDim = 128;

struct StreamSchedule {
  static constexpr int kMostSteps = 256;  // of a stream, so that steps times tiles fits an int
  static constexpr int kMostTeamBlocks = 8;

  // A stream's tiles and query tokens are typical ones. The jobs are right for any.
  struct Work {
    int streams;
    int tiles;
    int tokens;
  };

  int block_rows = 0;  // 64 or 128
  int team_blocks = 1;
  int teams = 0;
  int stream_steps = 1;
  int team_steps = 1;
  int parts = 1;  // the most of any stream

  // Cutting every stream alike makes fewer parts, but may leave multiprocessors idle. `most_parts` is at least 2.
  static StreamSchedule of(Work work, int processors, int most_parts, bool cuts_alike) {
    StreamSchedule schedule{.block_rows = work.tokens <= 64 ? 64 : 128};
    const int row_blocks = ceil_div(work.tokens, schedule.block_rows);
    schedule.team_blocks = ceil_div(row_blocks, ceil_div(row_blocks, kMostTeamBlocks));
    const int teams = larger(processors / schedule.team_blocks, 1);
    const int most_steps = std::min({work.tiles, kMostSteps, INT32_MAX / 4 / work.streams + 1});
    if (cuts_alike || teams / work.streams >= most_parts - 1) {
      schedule.parts = schedule.stream_steps = clamped(teams / work.streams, 1, smaller(most_parts, most_steps));
      schedule.team_steps = ceil_div(work.streams, teams);
    } else {
      schedule.stream_steps = most_steps;
      schedule.team_steps = ceil_div(work.streams * most_steps, teams);
      schedule.parts = ceil_div(most_steps - 1, schedule.team_steps) + 1;
    }
    schedule.teams = ceil_div(work.streams * schedule.stream_steps, schedule.team_steps);
    return schedule;
  }

  int blocks() const { return teams * team_blocks; }
};

// Its rows count on past the capacity where a ring wraps.
struct ExpandedTile {
  int first_row = 0;
  Range keys;            // the rows that count. Any before them belong to the previous tile
  int first_stored = 0;  // where the first row lies

  LATENTIA_HD bool overhangs() const { return keys.end < first_row + kExpandedTileKeys; }
};

struct ExpandedJob {
  Range keys;
  Range tiles;          // empty only if there is no job
  int first_limit = 0;  // the first query sees the keys before this, and each next query one more
  int group = 0;
  int head = 0;
  Range tokens;
  Range parts;  // it writes the first, and marks the rest as empty

  // A run's last tile moves back to end with it, since the rows after it may hold NaN.
  LATENTIA_HD ExpandedTile tile(int index, int capacity) const {
    const Range before_wrap{keys.begin, smaller(keys.end, capacity)};
    const bool has_wrapped = keys.begin + index * kExpandedTileKeys >= before_wrap.end;
    const Range run = has_wrapped ? Range{capacity, larger(keys.end, capacity)} : before_wrap;
    const int first = run.begin + (has_wrapped ? index - tiles_of(before_wrap) : index) * kExpandedTileKeys;
    const int end = smaller(first + kExpandedTileKeys, run.end);
    const int first_row = larger(end - kExpandedTileKeys, run.begin);
    return {first_row, {first, end}, has_wrapped ? first_row - capacity : first_row};
  }

  LATENTIA_HD int all_tiles(int capacity) const {
    return tiles_of({keys.begin, smaller(keys.end, capacity)}) + tiles_of({capacity, larger(keys.end, capacity)});
  }

 private:
  LATENTIA_HD static int tiles_of(Range run) { return ceil_div(run.end - run.begin, kExpandedTileKeys); }
};

struct ExpandedAttention {
  // Its requests are the groups, and its results those of the first part. Its queries end before their rotary values.
  AttentionProblem problem;
  Rows q_rope;
  int key_dim = 0;
  std::int64_t out_stride = 0;  // from one part to the next
  std::int64_t lse_stride = 0;
  StreamSchedule schedule;
  bool may_pair = false;  // a team's blocks, as clusters

  // Calls `take` with each of a block's jobs. The blocks of a cluster get as many, with the same tiles.
  LATENTIA_HD void for_each_job(int block, int cluster, auto take) const {
    const int steps = schedule.stream_steps;
    const int team = block / schedule.team_blocks;
    const int end = smaller((team + 1) * schedule.team_steps, problem.batch * problem.heads * steps);
    for (int stream = team * schedule.team_steps / steps; stream * steps < end && team < schedule.teams; ++stream) {
      // A head's groups are neighbours, so that a team has both long ones and short ones.
      ExpandedJob job{.group = stream % problem.batch, .head = stream / problem.batch};
      const Request request = problem.request(job.group);
      job.keys = request.sequence.keys;
      const int tiles = job.all_tiles(problem.cache.page_size);
      job.tiles = {larger(team * schedule.team_steps - stream * steps, 0) * tiles / steps,
                   smaller(end - stream * steps, steps) * tiles / steps};
      if (job.tiles.empty()) job.keys = {}, job.tiles = {0, 1};
      const int part = team - stream * steps / schedule.team_steps;
      job.parts = {part, (stream + 1) * steps <= end ? schedule.parts : part + 1};

      const int queries = request.sequence.queries;
      const int in_cluster = block % cluster * schedule.block_rows;
      for (int first = block % schedule.team_blocks * schedule.block_rows; first - in_cluster < queries;
           first += schedule.team_blocks * schedule.block_rows) {
        job.tokens = {request.first_token + first, request.first_token + queries};
        job.first_limit = problem.mask.causal ? job.keys.end - queries + first + 1 : job.keys.end;
        take(job);
      }
    }
  }
};

}  // namespace latentia::core

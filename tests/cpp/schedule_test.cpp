// Walks the schedule for every team, as the blocks of a GPU kernel do in cuda/mla/share.cuh.
#include "core/schedule.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <map>
#include <utility>
#include <vector>

#include "draws.h"

namespace latentia::core {
namespace {

using Share = std::vector<Segment>;

// A call, and how a kernel lays it over a device.
struct Batch {
  std::vector<int> lengths;
  std::vector<int> starts;
  std::vector<int> q_offsets;
  Mask mask;
  int heads = 1;
  int max_q_len = 1;
  bool batch_invariant = false;
  bool is_known_equal = false;  // the host knows that all units cost the same
  Schedule tuning;              // lacks what depends on the requests

  int size() const { return static_cast<int>(lengths.size()); }

  MlaProblem problem() const {
    return {.page_table = {.capacity = kMaxTokens},
            .kv_lengths = {lengths.data()},
            .kv_starts = {starts.empty() ? nullptr : starts.data()},
            .q_offsets = {q_offsets.empty() ? nullptr : q_offsets.data()},
            .mask = mask,
            .batch = size(),
            .heads = heads,
            .max_q_len = max_q_len,
            .tokens = q_offsets.empty() ? size() * max_q_len : q_offsets.back(),
            .batch_invariant = batch_invariant};
  }

  Schedule schedule() const {
    Schedule schedule = tuning;
    schedule.heads = Divisor(heads);
    schedule.units_per_request = Divisor(ceil_div(heads * max_q_len, tuning.unit_rows));
    schedule.units = size() * schedule.units_per_request.value();
    schedule.max_cost = INT32_MAX / schedule.units;
    if (is_known_equal) schedule.expect_equal_units(schedule.cost(problem(), 0, problem().request(0)));
    return schedule;
  }
};

// Calls visit(unit, request) for the units of a range that can have rows.
template <class Visit>
void for_each_unit(const Schedule& schedule, const MlaProblem& problem, Range units, Visit visit) {
  for (int unit = units.begin; unit < units.end;) {
    const Request request = problem.request(schedule.request_of(unit));
    visit(unit, request);
    unit = schedule.after(unit, request);
  }
}

// Team t works from cut t to cut t + 1.
std::vector<Cut> cuts_of(const Schedule& schedule, const MlaProblem& problem) {
  std::vector<Cut> cuts;
  if (schedule.has_equal_units()) {
    for (int team = 0; team <= schedule.teams; ++team) cuts.push_back(schedule.cut_of_equal_units(team));
    return cuts;
  }

  std::vector<std::pair<int, int>> costs;
  std::int64_t total = 0;
  int largest = 0;
  for_each_unit(schedule, problem, {0, schedule.units}, [&](int unit, const Request& request) {
    const int cost = schedule.cost(problem, unit, request);
    costs.emplace_back(unit, cost);
    total += cost;
    largest = std::max(largest, cost);
  });
  EXPECT_LE(total, INT32_MAX);

  const float scale = total > 0 ? schedule.shares_per_cost(static_cast<int>(total), largest) : 0;
  int start = 0;
  for (const auto& [unit, cost] : costs) {
    const Stretch stretch = Stretch::of(start, cost, scale);
    EXPECT_FALSE(stretch.holds(static_cast<int>(cuts.size()) - 1)) << "two units hold one cut";
    for (int team = static_cast<int>(cuts.size()); schedule.can_begin(team) && stretch.holds(team); ++team) {
      cuts.push_back(schedule.cut(team, unit, stretch, scale));
    }
    start += cost;
  }
  cuts.resize(schedule.teams + 1, schedule.end_of_work());
  return cuts;
}

std::vector<Share> shares_of(const Batch& batch) {
  const Schedule schedule = batch.schedule();
  const MlaProblem problem = batch.problem();
  const std::vector<Cut> cuts = cuts_of(schedule, problem);
  std::vector<Share> shares(schedule.teams);
  for (int team = 0; team < schedule.teams; ++team) {
    const Cut begin = cuts[team];
    const Cut end = cuts[team + 1];
    for_each_unit(schedule, problem, {begin.unit, end.unit + 1}, [&](int unit, const Request& request) {
      const Segment segment = schedule.segment(problem, unit, request, begin, end);
      if (!segment.tiles.empty()) shares[team].push_back(segment);
    });
  }
  return shares;
}

// Each unit's segments, in the order of their teams.
std::map<int, std::vector<Segment>> segments_by_unit(const Batch& batch) {
  std::map<int, std::vector<Segment>> units;
  for (const Share& share : shares_of(batch)) {
    for (const Segment& segment : share) units[segment.unit.index].push_back(segment);
  }
  return units;
}

// What the kernels of cuda/mla/kernels.cpp use, and values round about.
Schedule any_tuning(Draws& draws) {
  return {.heads = Divisor(),
          .tile_keys = Divisor(draws.one_of({48, 64})),
          .units_per_request = Divisor(),
          .unit_rows = draws.one_of({16, 32, 48, 64, 128, 512}),
          .teams = draws.one_of({1, 2, 16, 33, 66, 128, draws.between(1, 128)}),
          .unit_cost = draws.between(1, 3),
          .partial_cost = 0.001F * static_cast<float>(1 + draws.any_size_to(600)),
          .slack = 0.01F * static_cast<float>(draws.between(100, 135)),
          .min_leaf_tiles = draws.one_of({1, 2, 16}),
          .max_leaves_log2 = draws.one_of({5, 7})};
}

Mask any_mask(Draws& draws) {
  return {.causal = !draws.one_in(4),
          .align_top_left = draws.one_in(8),
          .left = draws.one_in(3) ? draws.any_size_to(20000) : kMaxTokens,
          .right = draws.one_in(3) ? draws.any_size_to(200) : kMaxTokens,
          .sink_tokens = draws.one_in(3) ? draws.any_size_to(500) : 0};
}

// Requests may be empty, invalid, padded on the left, or without queries.
Batch any_batch(Draws& draws, int requests, int longest) {
  Batch batch{.mask = any_mask(draws),
              .heads = draws.one_of({1, 5, 16, 40, 128}),
              .max_q_len = draws.one_of({1, 1, 2, 3, requests < 30 ? 70 : 4}),
              .batch_invariant = draws.one_in(2),
              .tuning = any_tuning(draws)};
  batch.tuning.forced_splits = draws.one_in(3) ? draws.one_of({1, 2, 7, 200, INT32_MAX}) : 0;
  const bool is_even = draws.one_in(3);
  const bool has_starts = draws.one_in(4);
  if (draws.one_in(3)) batch.q_offsets = {0};
  for (int request = 0; request < requests; ++request) {
    const int length = is_even ? longest : draws.any_size_to(longest);
    batch.lengths.push_back(draws.one_in(20) ? draws.one_of({0, -1, kMaxTokens + 1}) : length);
    if (has_starts) batch.starts.push_back(draws.any_size_to(length + 2) - (draws.one_in(20) ? 1 : 0));
    if (batch.q_offsets.empty()) continue;
    batch.q_offsets.push_back(batch.q_offsets.back() + draws.any_size_to(batch.max_q_len + 1));
  }
  return batch;
}

// As sparse lists without counts are.
Batch any_equal_batch(Draws& draws) {
  Batch batch{.lengths = std::vector(1 + draws.any_size_to(5000), draws.any_size_to(20000)),
              .heads = draws.one_of({1, 16, 40, 128}),
              .batch_invariant = draws.one_in(2),
              .is_known_equal = true,
              .tuning = any_tuning(draws)};
  batch.tuning.forced_splits = draws.one_in(3) ? draws.one_of({1, 2, 7, INT32_MAX}) : 0;
  return batch;
}

template <class Check>
void for_each_batch(Check check) {
  for_each_seed(3000, [&](Draws& draws) {
    const int requests = 1 + draws.any_size_to(150);
    check(any_batch(draws, requests, draws.one_of({0, 1, 100, 3000, 100000, kMaxTokens})));
  });
  for_each_seed(500, [&](Draws& draws) { check(any_equal_batch(draws)); });
  for_each_seed(20, [&](Draws& draws) { check(any_batch(draws, 10000, draws.one_of({200, kMaxTokens}))); });
}

// Plain decoding with one unit for each request.
Batch decoding(std::vector<int> lengths, const Schedule& tuning) {
  return {.lengths = std::move(lengths), .heads = tuning.unit_rows, .tuning = tuning};
}

void check_tiles_are_covered(const std::vector<Segment>& segments) {
  const Unit& unit = segments.front().unit;
  int next_tile = 0;
  int next_leaf = 0;
  for (const Segment& segment : segments) {
    ASSERT_EQ(segment.tiles.begin, next_tile) << "unit " << unit.index;
    ASSERT_EQ(segment.leaves.begin, next_leaf) << "unit " << unit.index;
    ASSERT_LT((segment.leaves.end - 1) * unit.leaf_tiles, segment.tiles.end) << "a leaf has no tiles";
    ASSERT_EQ(segment.is_whole(), segments.size() == 1);
    next_tile = segment.tiles.end;
    next_leaf = segment.leaves.end;
  }
  ASSERT_EQ(next_tile, std::max(unit.key_tiles.count(), 1)) << "unit " << unit.index;
  ASSERT_EQ(next_leaf, unit.leaves) << "unit " << unit.index;
  ASSERT_TRUE(unit.request.valid || segments.size() == 1) << "the merge does not know which requests are invalid";
}

TEST(Schedule, EveryTileOfEveryRowIsCoveredOnce) {
  for_each_batch([](const Batch& batch) {
    std::vector<int> rows_covered(batch.size());
    for (const auto& [index, segments] : segments_by_unit(batch)) {
      const Unit& unit = segments.front().unit;
      ASSERT_EQ(unit.request, batch.problem().request(unit.request_index));
      ASSERT_LE(unit.rows.size(), batch.tuning.unit_rows);
      ASSERT_EQ(unit.rows.begin, std::exchange(rows_covered.at(unit.request_index), unit.rows.end)) << "unit " << index;
      ASSERT_NO_FATAL_FAILURE(check_tiles_are_covered(segments));
    }
    for (int request = 0; request < batch.size(); ++request) {
      ASSERT_EQ(rows_covered[request], batch.problem().request(request).sequence.queries * batch.heads) << request;
    }
  });
}

// The workspace has room for two leftovers a team.
TEST(Schedule, OnlyTheFirstAndLastSegmentsArePartial) {
  for_each_batch([](const Batch& batch) {
    for (const Share& share : shares_of(batch)) {
      for (int n = 0; n < std::ssize(share); ++n) {
        ASSERT_TRUE(n == 0 || share[n].leaves.begin == 0);
        ASSERT_TRUE(n + 1 == std::ssize(share) || share[n].leaves.end == share[n].unit.leaves);
      }
    }
  });
}

// Calls check(unit, visible) with the keys that each query of each unit sees.
template <class Check>
void for_each_query(Check check) {
  for_each_batch([&](const Batch& batch) {
    for (const auto& [index, segments] : segments_by_unit(batch)) {
      const Unit& unit = segments.front().unit;
      for (int query = unit.rows.begin / batch.heads; query * batch.heads < unit.rows.end; ++query) {
        ASSERT_NO_FATAL_FAILURE(check(unit, batch.mask.visible(unit.request.sequence, query))) << "unit " << index;
      }
    }
  });
}

TEST(Schedule, UnitVisitsEveryKeyThatItsRowsSee) {
  for_each_query([](const Unit& unit, const KeySet& visible) {
    ASSERT_TRUE(visible.sinks.empty() || unit.keys.covers(visible.sinks));
    ASSERT_TRUE(visible.window.empty() || unit.keys.covers(visible.window));
    ASSERT_EQ(unit.key_tiles.count(), KeyTiles(unit.keys, Divisor(unit.key_tiles.keys(0).size())).count());
  });
}

TEST(Schedule, UnmaskedTilesAreVisibleToEveryRow) {
  for_each_query([](const Unit& unit, const KeySet& visible) {
    const Range tiles = unit.unmasked_tiles;
    if (tiles.empty()) return;
    ASSERT_TRUE((Range{0, unit.key_tiles.count()}.covers(tiles)));
    ASSERT_TRUE(visible.covers({unit.key_tiles.keys(tiles.begin).begin, unit.key_tiles.keys(tiles.end - 1).end}));
  });
}

TEST(Schedule, DecodingMasksOnlyAPartialLastTile) {
  for_each_seed(200, [](Draws& draws) {
    const Batch batch = decoding({draws.any_size_to(kMaxTokens)}, any_tuning(draws));
    const Unit unit = segments_by_unit(batch).at(0).front().unit;
    ASSERT_EQ(unit.unmasked_tiles, (Range{0, batch.lengths[0] / batch.tuning.tile_keys.value()}));
  });
}

struct Load {
  double heaviest = 0;  // of any team
  double total = 0;     // with the cost of each unit once
  int busy_teams = 0;
  int longest_leaf = 0;
};

Load load_of(const Batch& batch) {
  Load load;
  for (const Share& share : shares_of(batch)) {
    double cost = 0;
    for (const Segment& segment : share) {
      cost += segment.tiles.size() + batch.tuning.unit_cost;
      load.total += segment.tiles.size() + (segment.tiles.begin == 0 ? batch.tuning.unit_cost : 0);
      load.longest_leaf = std::max(load.longest_leaf, segment.unit.leaf_tiles);
    }
    load.heaviest = std::max(load.heaviest, cost);
    load.busy_teams += share.empty() ? 0 : 1;
  }
  return load;
}

// A team may take on a sliver at either end, pay for one more unit, and have both of its cuts rounded outwards.
double rounding_of(const Schedule& tuning) { return 3 * tuning.unit_cost + 2; }

// One request is long enough to be worth every team.
Batch uneven_batch(Draws& draws) {
  std::vector<int> lengths(draws.between(2, 300));
  for (int& length : lengths) length = draws.any_size_to(100000);
  lengths[draws.between(1, static_cast<int>(lengths.size())) - 1] = draws.between(1000000, 2000000);
  return decoding(lengths, any_tuning(draws));
}

TEST(Schedule, SharesOfAnUnevenBatchAreBalanced) {
  for_each_seed(500, [](Draws& draws) {
    const Batch batch = uneven_batch(draws);
    const Load load = load_of(batch);
    ASSERT_LE(load.heaviest, load.total / batch.tuning.teams + rounding_of(batch.tuning));
  });
}

// Each of a team's two cuts may move by an eighth of a share, or by half a leaf.
TEST(Schedule, InvariantSharesAreBalancedToWithinALeaf) {
  for_each_seed(500, [](Draws& draws) {
    Batch batch = uneven_batch(draws);
    batch.batch_invariant = true;
    const Load load = load_of(batch);
    const double share = load.total / batch.tuning.teams;
    ASSERT_LE(load.heaviest, share + std::max<double>(share / 4, load.longest_leaf) + rounding_of(batch.tuning));
  });
}

// Whether every unit has as many parts as the first, and no team has a part beside other work.
bool is_cut_alike(const Batch& batch) {
  const auto units = segments_by_unit(batch);
  const auto has_same_parts = [&](const auto& unit) {
    // A cut halfway through a tile can round either way.
    return std::ranges::equal(unit.second, units.at(0), [](const Segment& one, const Segment& other) {
      return std::abs(one.tiles.end - other.tiles.end) <= 1;
    });
  };
  const auto is_unmixed = [](const Share& share) {
    return share.size() == 1 || std::ranges::all_of(share, &Segment::is_whole);
  };
  return std::ranges::all_of(units, has_same_parts) && std::ranges::all_of(shares_of(batch), is_unmixed);
}

// How far a count of teams or requests may be from `groups * each` with shares still within the slack.
int any_misfit(Draws& draws, const Schedule& tuning, int groups, int each) {
  return draws.between(0, std::min(groups - 1, static_cast<int>(groups * each * (1 - 1.0 / tuning.slack))));
}

TEST(Schedule, FewEqualRequestsAreCutAlikeIfTheSlackAllows) {
  for_each_seed(500, [](Draws& draws) {
    Schedule tuning = any_tuning(draws);
    const int requests = draws.between(1, 14);
    const int parts = draws.between(1, 8);
    tuning.teams = requests * parts + any_misfit(draws, tuning, requests, parts);
    const Batch batch = decoding(std::vector(requests, draws.between(1000000, 2000000)), tuning);
    ASSERT_TRUE(is_cut_alike(batch));
    ASSERT_EQ(load_of(batch).busy_teams, requests * parts);
  });
}

TEST(Schedule, ManyEqualRequestsAreNotCutIfTheSlackAllows) {
  for_each_seed(500, [](Draws& draws) {
    const Schedule tuning = any_tuning(draws);
    const int each = draws.between(2, 5);
    const int requests = tuning.teams * each - any_misfit(draws, tuning, tuning.teams, each);
    for (const Share& share : shares_of(decoding(std::vector(requests, draws.any_size_to(100000)), tuning))) {
      ASSERT_TRUE(std::ranges::all_of(share, &Segment::is_whole));
      ASSERT_LE(share.size(), each);
    }
  });
}

// The merge kernel is not launched then.
TEST(Schedule, NoUnitIsCutWhenTheHostSaysSo) {
  int uncut = 0;
  for_each_seed(1000, [&](Draws& draws) {
    const Batch batch = any_equal_batch(draws);
    if (batch.schedule().may_cut_units()) return;
    ++uncut;
    for (const Share& share : shares_of(batch)) ASSERT_TRUE(std::ranges::all_of(share, &Segment::is_whole));
  });
  EXPECT_GT(uncut, 300);
}

TEST(Schedule, KnowingThatUnitsAreEqualKeepsTheBalance) {
  for_each_seed(1000, [](Draws& draws) {
    Batch batch = decoding(std::vector(1 + draws.any_size_to(400), draws.any_size_to(200000)), any_tuning(draws));
    const Load laid_out = load_of(batch);
    batch.is_known_equal = true;
    ASSERT_NEAR(load_of(batch).heaviest, laid_out.heaviest, rounding_of(batch.tuning));
  });
}

TEST(Schedule, EqualRequestsAreCutUnalikeOnlyForBalance) {
  for_each_seed(2000, [](Draws& draws) {
    const int requests = 1 + draws.any_size_to(400);
    const std::vector lengths(requests, draws.any_size_to(200000));
    const Batch batch = decoding(lengths, any_tuning(draws));
    if (is_cut_alike(batch)) return;
    const Load load = load_of(batch);
    ASSERT_LE(load.heaviest, load.total / load.busy_teams + rounding_of(batch.tuning));
  });
}

TEST(Schedule, ForcedSplitsCutEqualRequestsIntoThatManyParts) {
  for_each_seed(500, [](Draws& draws) {
    Schedule tuning = any_tuning(draws);
    tuning.forced_splits = 1 + draws.any_size_to(tuning.teams - 1);
    const int requests = draws.between(1, tuning.teams / tuning.forced_splits);
    const Batch batch = decoding(std::vector(requests, draws.between(10000, 200000)), tuning);
    ASSERT_TRUE(is_cut_alike(batch));
    ASSERT_EQ(segments_by_unit(batch).at(0).size(), tuning.forced_splits);
  });
}

// One request on its own, with the same kernel's tiles and leaves but everything else laid out anew.
Batch alone(const Batch& batch, const Request& request, Draws& draws) {
  Schedule tuning = any_tuning(draws);
  tuning.tile_keys = batch.tuning.tile_keys;
  tuning.min_leaf_tiles = batch.tuning.min_leaf_tiles;
  tuning.max_leaves_log2 = batch.tuning.max_leaves_log2;
  return {.lengths = {request.sequence.keys.end},
          .starts = {request.sequence.keys.begin},
          .mask = batch.mask,
          .heads = batch.heads,
          .max_q_len = request.sequence.queries,
          .batch_invariant = true,
          .tuning = tuning};
}

TEST(Schedule, InvariantLeavesDependOnTheRequestAlone) {
  for_each_seed(200, [](Draws& draws) {
    const int requests = draws.between(1, 12);
    Batch batch = any_batch(draws, requests, draws.one_of({300, 5000, 100000, kMaxTokens}));
    batch.batch_invariant = true;
    for (const auto& [index, segments] : segments_by_unit(batch)) {
      const Unit& unit = segments.front().unit;
      const Unit other = segments_by_unit(alone(batch, unit.request, draws)).at(0).front().unit;
      ASSERT_EQ(unit.keys.sinks, other.keys.sinks) << "unit " << index;
      ASSERT_EQ(unit.keys.window, other.keys.window) << "unit " << index;
      ASSERT_EQ(unit.leaf_tiles, other.leaf_tiles) << "unit " << index;
      ASSERT_EQ(unit.leaves, other.leaves) << "unit " << index;
    }
  });
}

TEST(Schedule, InvariantLeavesNeverExceedTheMaximum) {
  for_each_batch([](Batch batch) {
    batch.batch_invariant = true;
    for (const auto& [index, segments] : segments_by_unit(batch)) {
      ASSERT_LE(segments.front().unit.leaves, 1 << batch.tuning.max_leaves_log2) << "unit " << index;
    }
  });
}

}  // namespace
}  // namespace latentia::core

// Split-KV scheduling: a pure function from lengths and costs to work, the same on the host and the device.
//
// A unit is a run of one request's rows with all the key tiles that they see. The units are laid end to end by cost,
// and that line is cut into equal shares, one per team of thread blocks. A share is a list of segments. Only its first
// and its last can be part of a unit, so the partial results do not grow with the context.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/divisor.h"
#include "core/mask.h"
#include "core/portable.h"
#include "core/problems.h"

namespace latentia::core {

struct Unit {
  int index = 0;
  int request_index = 0;
  Request request;
  Range rows;   // of the request; empty past its last query token
  KeySet keys;  // those that some row sees
  KeySet unmasked;  // those that every row sees
  KeyTiles key_tiles;
  int tiles = 0;       // at least 1 when there are rows, so that a row with no keys takes the usual path
  int leaf_tiles = 1;  // the unit is cut only at multiples of this

  LATENTIA_HD int leaves() const { return ceil_div(tiles, leaf_tiles); }
};

// Where one team's share ends and the next one's begins.
struct Cut {
  int unit = 0;
  int tile = 0;
};

// The tiles of one unit that fall to one team. A segment with no tiles ends the team's list.
struct Segment {
  Unit unit;
  Range tiles;

  LATENTIA_HD Cut next() const { return {unit.index + 1, 0}; }
  LATENTIA_HD bool is_whole() const { return tiles.begin == 0 && tiles.end == unit.tiles; }
  LATENTIA_HD Range leaves() const { return {tiles.begin / unit.leaf_tiles, ceil_div(tiles.end, unit.leaf_tiles)}; }
};

// The cost of one share: numerator / denominator. It is kept exact, so that equal requests are cut at their ends.
struct Share {
  std::int64_t numerator = 0;
  int denominator = 1;
};

// Costs are in units of the time that a team spends on one tile.
struct Schedule {
  Divisor heads;
  Divisor tile_keys;
  Divisor units_per_request;
  int units = 0;
  int unit_rows = 0;
  int teams = 1;
  int unit_cost = 1;       // of loading a unit's queries and storing its results
  float partial_cost = 0;  // what each team that leaves a partial result adds to the whole call
  float slack = 1;         // by what factor shares may grow before the call slows, as they can when memory limits it
  int forced_splits = 0;
  // Under batch_invariant a unit is a row of leaves whose size depends on its request alone: see fold.h.
  int min_leaf_tiles = 1;
  int max_leaves_log2 = 0;

  LATENTIA_HD Unit unit(const MlaProblem& problem, int index) const {
    Unit unit{.index = index, .request_index = units_per_request.quotient(index)};
    unit.request = problem.request(unit.request_index);
    const Sequence sequence = unit.request.sequence;
    unit.rows.begin = units_per_request.remainder(index) * unit_rows;
    unit.rows.end = unit.rows.begin + smaller(unit_rows, sequence.queries * heads.value() - unit.rows.begin);
    if (unit.rows.empty()) return unit;

    const Range queries{heads.quotient(unit.rows.begin), heads.quotient(unit.rows.end - 1) + 1};
    // How rows are grouped follows the batch, so an invariant unit visits the tiles of its whole request.
    unit.keys = problem.mask.visible_to_any(sequence, problem.batch_invariant ? Range{0, sequence.queries} : queries);
    unit.unmasked = problem.mask.visible_to_all(sequence, queries);
    unit.key_tiles = KeyTiles(unit.keys, tile_keys);
    unit.tiles = larger(unit.key_tiles.count(), 1);
    if (problem.batch_invariant) unit.leaf_tiles = larger(((unit.tiles - 1) >> max_leaves_log2) + 1, min_leaf_tiles);
    return unit;
  }

  LATENTIA_HD int cost(const Unit& unit) const { return unit.tiles == 0 ? 0 : unit.tiles + unit_cost; }

  // The next unit that can have rows.
  LATENTIA_HD int after(const Unit& unit) const {
    return unit.tiles == 0 ? (unit.request_index + 1) * units_per_request.value() : unit.index + 1;
  }

  LATENTIA_HD Share share(std::int64_t total_cost) const {
    if (forced_splits > 0) return {total_cost, static_cast<int>(smaller<std::int64_t>(std::int64_t{units} * forced_splits, teams))};

    // total / n + partial_cost * n is least at this n; but whole units leave no partial results.
    const auto total = static_cast<float>(total_cost);
    const float best = std::fmin(std::sqrt(total / partial_cost), total - static_cast<float>(unit_cost));
    const int used = smaller(teams, larger(units, static_cast<int>(std::fmin(best, static_cast<float>(teams)))));

    // Cutting each unit alike, or not at all, idles some teams, but saves a second segment in each of the others.
    const int units_each = ceil_div(units, used);
    const int aligned = units <= used ? used / units * units : units;
    const float even_share = total / static_cast<float>(used);
    const float aligned_share = total * static_cast<float>(units_each) / static_cast<float>(aligned);
    const float saving = static_cast<float>(unit_cost) + partial_cost * static_cast<float>(used);
    if (aligned_share <= even_share * slack + saving) return {total_cost * units_each, aligned};
    return {total_cost, used};
  }

  // Whether a team's share begins within the costs [start, start + cost) of the line.
  LATENTIA_HD static bool begins_within(Share share, int team, std::int64_t start, std::int64_t cost) {
    const std::int64_t offset = team * share.numerator - start * share.denominator;
    return 0 <= offset && offset < cost * share.denominator;
  }

  // Where it begins, given the unit for which begins_within holds. Other teams begin at Cut{units}, with no work.
  LATENTIA_HD Cut cut(Share share, int team, std::int64_t start, const Unit& unit) const {
    const auto offset = static_cast<float>(team * share.numerator - start * share.denominator);
    const auto denominator = static_cast<float>(share.denominator);
    const float tiles_before = offset / denominator * static_cast<float>(unit.tiles) / static_cast<float>(cost(unit));
    const int tile = static_cast<int>(std::rint(tiles_before / static_cast<float>(unit.leaf_tiles))) * unit.leaf_tiles;

    // A sliver of a unit is not worth its partial result.
    const float sliver = std::fmin(static_cast<float>(unit_cost), static_cast<float>(share.numerator) / denominator / 8);
    if (static_cast<float>(tile) <= sliver && 2 * tile < unit.tiles) return {unit.index, 0};
    if (static_cast<float>(unit.tiles - tile) <= sliver) return {unit.index + 1, 0};
    return {unit.index, tile};
  }

  // The first segment of the work from `from` up to `end`.
  LATENTIA_HD Segment segment(const MlaProblem& problem, Cut from, Cut end) const {
    while (from.unit < end.unit || (from.unit == end.unit && from.tile < end.tile)) {
      const Unit found = unit(problem, from.unit);
      if (found.tiles > 0) return {found, {from.tile, from.unit == end.unit ? end.tile : found.tiles}};
      from = {after(found), 0};
    }
    return {.unit = {.index = units}};
  }
};

}  // namespace latentia::core

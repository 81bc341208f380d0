// Split-KV scheduling: a pure function from lengths and costs to work, the same on the host and the device.
//
// A unit is a run of one request's rows with all the key tiles that they see. The units are laid end to end by cost,
// and that line is cut into equal shares, one per team of thread blocks. A share is a list of segments. Only its first
// and its last can be part of a unit, so the partial results do not grow with the context.
//
// Every block runs this before its first load, with nothing to hide its latency, so it avoids integer division.
#pragma once

#include <cmath>
#include <cstdint>

#include "core/approximate.h"
#include "core/divisor.h"
#include "core/mask.h"
#include "core/portable.h"
#include "core/problems.h"

namespace latentia::core {

struct Unit {
  int index = 0;
  int request_index = 0;  // in the caller's tensors
  Request request;
  Range rows;   // of the request
  KeySet keys;  // those that some row sees
  KeyTiles key_tiles;
  Range unmasked_tiles;  // every row sees every key of these
  int leaf_tiles = 1;    // the unit is cut only between leaves, which under batch_invariant depend on its request alone
  int leaves = 0;
};

// The part of one unit that falls to one team.
struct Segment {
  Unit unit;
  Range leaves;
  Range tiles;

  LATENTIA_HD bool is_whole() const { return leaves.begin == 0 && leaves.end == unit.leaves; }
};

// Where one team's share ends and the next one's begins.
struct Cut {
  int unit = 0;
  float fraction = 0;
  float tolerance = 0;  // how far the cut may move, in tiles
};

// A stretch of the line, measured in shares: team t begins at t.
struct Stretch {
  float begin = 0;
  float end = 0;

  // Neighbours compute their common edge alike, so exactly one of them holds each point.
  LATENTIA_HD static Stretch of(int start, int cost, float shares_per_cost) {
    return {static_cast<float>(start) * shares_per_cost, static_cast<float>(start + cost) * shares_per_cost};
  }

  LATENTIA_HD bool holds(int team) const { return begin <= static_cast<float>(team) && static_cast<float>(team) < end; }
};

// Costs are in units of the time that a team spends on one tile. A `problem` is an MlaProblem or a SparseMlaProblem.
struct Schedule {
  Divisor heads;
  Divisor tile_keys;
  Divisor units_per_request;
  int units = 0;
  int unit_rows = 0;
  int teams = 1;
  int unit_cost = 1;       // of loading a unit's queries and storing its results
  int max_cost = 1;        // of one unit, so that the total fits an int
  float partial_cost = 1;  // what each team that leaves a partial result adds to the whole call
  float slack = 1;         // by what factor shares may grow before the call slows, as they can when memory limits it
  int forced_splits = 0;
  int min_leaf_tiles = 1;
  int max_leaves_log2 = 30;
  // Set by expect_equal_units(), when the host knows what every unit costs.
  float units_per_share = 0;
  float equal_shares_per_cost = 0;

  LATENTIA_HD int request_of(int unit) const { return units_per_request.quotient(unit); }

  // Empty past the request's last query token.
  LATENTIA_HD Range rows_of(int unit, const Request& request) const {
    const int first = units_per_request.remainder(unit) * unit_rows;
    return {first, first + smaller(unit_rows, request.sequence.queries * heads.value() - first)};
  }

  // The next unit that can have rows.
  LATENTIA_HD int after(int unit, const Request& request) const {
    return rows_of(unit, request).empty() ? (request_of(unit) + 1) * units_per_request.value() : unit + 1;
  }

  // An estimate: only the balance depends on it.
  LATENTIA_HD int cost(const auto& problem, int unit, const Request& request) const {
    const Range rows = rows_of(unit, request);
    const KeySet keys = keys_of(problem, request, rows);
    const int count = smaller(keys.sinks.size() + keys.window.size(), request.sequence.keys.size());
    return rows.empty() ? 0 : smaller(tile_keys.quotient(larger(count - 1, 0)) + 1 + unit_cost, max_cost);
  }

  LATENTIA_HD float shares_per_cost(int total_cost, int largest_cost) const {
    const auto total = static_cast<float>(total_cost);
    const auto count = static_cast<float>(units);
    const auto available = static_cast<float>(teams);
    if (forced_splits > 0) return smaller(count * static_cast<float>(forced_splits), available) * reciprocal(total);

    // With n teams, tiles / n + partial_cost * n is least at this share; but whole units leave no partial results.
    const float tiles = larger(total - count * static_cast<float>(unit_cost), 1.0F);
    const float tiles_each = larger(std::rint(square_root(tiles * partial_cost)), 1.0F);
    const float used = smaller(available, larger(count, std::ceil((tiles - 0.5F) * reciprocal(tiles_each))));

    const bool is_even = static_cast<float>(largest_cost - unit_cost) * count <= total;
    return (is_even ? shares_of_even_units(total, used) : used) * reciprocal(total);
  }

  // Where a team begins, given the unit whose stretch holds it. Teams that no stretch holds begin at end_of_work().
  LATENTIA_HD Cut cut(int team, int unit, Stretch stretch, float shares_per_cost) const {
    const float before = static_cast<float>(team) - stretch.begin;
    const float behind = stretch.end - static_cast<float>(team);
    // A sliver of a unit is not worth its partial result.
    const float sliver = smaller(static_cast<float>(unit_cost) * shares_per_cost, 0.125F);
    if (smaller(before, behind) <= sliver) return {unit, before < behind ? 0.0F : 1.0F};
    return {unit, before * reciprocal(stretch.end - stretch.begin), 0.1F * reciprocal(shares_per_cost)};
  }

  // Spares the blocks from laying out the line. Call it once the other members are set.
  void expect_equal_units(int cost) {
    equal_shares_per_cost = shares_per_cost(cost * units, cost);
    units_per_share = 1 / (equal_shares_per_cost * static_cast<float>(cost));
    const float whole = std::rint(units_per_share);
    if (std::abs(units_per_share - whole) < 1e-4F * whole && units < (1 << 24)) units_per_share = whole;
  }

  LATENTIA_HD bool has_equal_units() const { return units_per_share > 0; }

  LATENTIA_HD Cut cut_of_equal_units(int team) const {
    const float position = static_cast<float>(team) * units_per_share;
    const float unit = std::floor(position);
    if (!can_begin(team) || unit >= static_cast<float>(units)) return end_of_work();
    if (unit == position) return {static_cast<int>(unit), 0};
    const float shares = reciprocal(units_per_share);
    return cut(team, static_cast<int>(unit), {unit * shares, (unit + 1) * shares}, equal_shares_per_cost);
  }

  // False if there can be no partial results.
  bool may_cut_units() const {
    return teams > 1 && !(has_equal_units() && units_per_share == std::rint(units_per_share));
  }

  LATENTIA_HD Cut end_of_work() const { return {units - 1, 1}; }

  // The last team takes whatever rounding leaves.
  LATENTIA_HD bool can_begin(int team) const { return team < teams; }

  // What the share between two cuts holds of a unit from begin.unit to end.unit. It may be no tiles.
  LATENTIA_HD Segment segment(const auto& problem, int index, const Request& request, Cut begin, Cut end) const {
    const int in_tensors = problem.tensor_request(request_of(index));
    Unit unit{.index = index, .request_index = in_tensors, .request = request, .rows = rows_of(index, request)};
    unit.keys = keys_of(problem, request, unit.rows);
    unit.key_tiles = KeyTiles(unit.keys, tile_keys);
    const KeySet unmasked = problem.visible_to_all(request.sequence, queries_of(unit.rows));
    unit.unmasked_tiles = unit.key_tiles.within(unmasked.window, tile_keys);

    // Rows that see no key get one empty tile, and so take the usual path.
    const int tiles = unit.rows.empty() ? 0 : larger(unit.key_tiles.count(), 1);
    unit.leaves = tiles;
    if (problem.batch_invariant) {
      unit.leaf_tiles = leaf_tiles_of(request, tiles);
      unit.leaves = ceil_div(tiles, unit.leaf_tiles);
    }
    const auto leaf_at = [&](Cut cut, int elsewhere) {
      if (cut.unit != index) return elsewhere;
      // A cut at a round number of leaves ends few subtrees.
      const float slack_leaves = cut.tolerance * reciprocal(static_cast<float>(unit.leaf_tiles));
      const float grain = problem.batch_invariant ? power_of_two_above(slack_leaves) : 1;
      const float leaf = cut.fraction * static_cast<float>(unit.leaves);
      const float nearest = std::rint(leaf * reciprocal(grain)) * grain;
      const bool is_near_end = static_cast<float>(unit.leaves) - leaf <= std::abs(nearest - leaf);
      return is_near_end ? unit.leaves : static_cast<int>(nearest);
    };
    const Range leaves{leaf_at(begin, 0), leaf_at(end, unit.leaves)};
    return {unit, leaves, {leaves.begin * unit.leaf_tiles, smaller(leaves.end * unit.leaf_tiles, tiles)}};
  }

 private:
  // Cutting equal units alike, or not at all, idles some teams, but saves a second segment in each of the others.
  // The halves keep an approximate division on the right side of a whole number.
  LATENTIA_HD float shares_of_even_units(float total, float used) const {
    const auto count = static_cast<float>(units);
    const float most_splits = std::floor((used + 0.5F) * reciprocal(count));
    // The merge is a binary tree, in which a few parts past a power of two take as long as twice as many.
    const float round_splits = power_of_two_above(0.5F * most_splits + 0.25F);
    const float splits = most_splits <= 1.2F * round_splits ? round_splits : most_splits;
    const float aligned =
        count <= used ? splits * count : count * reciprocal(std::ceil((count - 0.5F) * reciprocal(used)));
    const float partials_saved = used + smaller(count, used) - (most_splits > 1 ? aligned : 0);
    const float saving = static_cast<float>(unit_cost) + partial_cost * partials_saved;
    return total * used <= aligned * (total * slack + saving * used) ? aligned : used;
  }

  // Small leaves let one request fill the device, but a leaf's result costs about as much to fold as a quarter of a
  // tile for every 16 rows. So leaves grow with the request, and faster with more rows.
  LATENTIA_HD int leaf_tiles_of(const Request& request, int tiles) const {
    const bool has_more_rows = request.sequence.queries * heads.value() > 16;
    const int preferred = has_more_rows ? smaller(tiles / 16, 8) : smaller(tiles / 32, 4);
    return larger(larger(preferred, min_leaf_tiles), ((tiles - 1) >> max_leaves_log2) + 1);
  }

  LATENTIA_HD static float power_of_two_above(float x) {
    return static_cast<float>(1 << static_cast<int>(std::ceil(binary_log(larger(x, 1.0F)))));
  }

  LATENTIA_HD Range queries_of(Range rows) const {
    return {heads.quotient(rows.begin), heads.quotient(larger(rows.end - 1, 0)) + 1};
  }

  // How rows are grouped follows the batch, so an invariant unit visits the keys of its whole request.
  LATENTIA_HD KeySet keys_of(const auto& problem, const Request& request, Range rows) const {
    const Range queries = problem.batch_invariant ? Range{0, request.sequence.queries} : queries_of(rows);
    return problem.visible_to_any(request.sequence, queries);
  }
};

}  // namespace latentia::core

// Which keys a query sees: one definition, and the tiles derived from it.
#pragma once

#include "core/divisor.h"
#include "core/portable.h"

namespace latentia::core {

// Bounds lengths, window sizes and sink counts, so that sums of three of them fit an int.
inline constexpr int kMaxTokens = 1 << 29;

// The leading sink tokens and the sliding window. The two may overlap; a key still counts once.
struct KeySet {
  Range sinks;
  Range window;

  LATENTIA_HD constexpr bool contains(int key) const { return sinks.contains(key) || window.contains(key); }
  // True only if every key is in the set. A range that needs both parts to cover it reports false.
  LATENTIA_HD constexpr bool covers(Range keys) const { return sinks.covers(keys) || window.covers(keys); }
};

// One request's extent: its keys, after any left padding, and its number of query tokens.
struct Sequence {
  Range keys;
  int queries = 0;

  constexpr bool operator==(const Sequence&) const = default;
};

struct Mask {
  bool causal = true;
  bool align_top_left = false;  // the first query sits on the first key, instead of the last on the last
  int left = kMaxTokens;        // keys before the query's own that the window holds
  int right = kMaxTokens;       // keys after it
  int sink_tokens = 0;

  // The position on which a query sits. It need not be one of the keys.
  LATENTIA_HD constexpr int own_key(Sequence sequence, int query) const {
    return query + (align_top_left ? sequence.keys.begin : sequence.keys.end - sequence.queries);
  }

  LATENTIA_HD constexpr KeySet visible(Sequence sequence, int query) const {
    const Range keys = sequence.keys;
    const int own = own_key(sequence, query);
    const int limit = causal ? smaller(keys.end, own + 1) : keys.end;
    return {.sinks = {keys.begin, smaller(limit, keys.begin + sink_tokens)},
            .window = {larger(keys.begin, own - left), smaller(limit, own + right + 1)}};
  }

  // Every edge moves forward with the query, so a run of queries is described by its first and its last.
  LATENTIA_HD constexpr KeySet visible_to_any(Sequence sequence, Range queries) const {
    const KeySet first = visible(sequence, queries.begin);
    const KeySet last = visible(sequence, queries.end - 1);
    return {.sinks = last.sinks, .window = {first.window.begin, last.window.end}};
  }

  LATENTIA_HD constexpr KeySet visible_to_all(Sequence sequence, Range queries) const {
    const KeySet first = visible(sequence, queries.begin);
    const KeySet last = visible(sequence, queries.end - 1);
    return {.sinks = first.sinks, .window = {last.window.begin, first.window.end}};
  }
};

// The tiles that hold a key of a set, numbered from 0 in order and without the gap between its parts.
class KeyTiles {
 public:
  constexpr KeyTiles() = default;

  LATENTIA_HD constexpr KeyTiles(const KeySet& keys, Divisor tile_keys) : tile_keys_(tile_keys.value()) {
    const auto tiles_of = [tile_keys](Range part) {
      return part.empty() ? Range{} : Range{tile_keys.quotient(part.begin), tile_keys.quotient(part.end - 1) + 1};
    };
    const Range sinks = tiles_of(keys.sinks);
    const Range window = tiles_of(keys.window);
    const int window_begin = larger(window.begin, sinks.end);
    first_sink_tile_ = sinks.begin;
    sink_tiles_ = sinks.size();
    window_shift_ = window_begin - sink_tiles_;
    count_ = sink_tiles_ + larger(window.end - window_begin, 0);
  }

  LATENTIA_HD constexpr int count() const { return count_; }

  LATENTIA_HD constexpr Range keys(int tile) const {
    const int first = (tile + (tile < sink_tiles_ ? first_sink_tile_ : window_shift_)) * tile_keys_;
    return {first, first + tile_keys_};
  }

  // The tiles after the sinks' that lie wholly within `keys`, a part of the window.
  LATENTIA_HD constexpr Range within(Range keys, Divisor tile_keys) const {
    const int first = tile_keys.quotient(keys.begin + tile_keys_ - 1) - window_shift_;
    return {larger(first, sink_tiles_), tile_keys.quotient(larger(keys.end, 0)) - window_shift_};
  }

  // Where the keys of a subset lie when the tiles are laid end to end.
  LATENTIA_HD constexpr KeySet end_to_end(const KeySet& keys) const {
    const auto moved = [&](Range part, int tiles) {
      return Range{part.begin - tiles * tile_keys_, part.end - tiles * tile_keys_};
    };
    return {moved(keys.sinks, first_sink_tile_), moved(keys.window, window_shift_)};
  }

  // Tells the compiler what the caller knows: the size of a tile, and whether there can be sink tokens.
  template <int kTileKeys, bool kHasSinks>
  LATENTIA_HD constexpr KeyTiles known_as() const {
    KeyTiles same = *this;
    same.tile_keys_ = kTileKeys;
    if constexpr (!kHasSinks) same.first_sink_tile_ = same.sink_tiles_ = 0;
    return same;
  }

 private:
  int tile_keys_ = 0;
  int first_sink_tile_ = 0;
  int sink_tiles_ = 0;
  int window_shift_ = 0;
  int count_ = 0;
};

}  // namespace latentia::core

// Divides each request's keys among three paths: expanded, latent and shared by the batch, and latent and its own.
// The lengths are on the device, so this runs there, and writes the index tensors that the paths then read.
#pragma once

#include <cstdint>

#include "core/arrays.h"
#include "core/portable.h"
#include "core/problems.h"

namespace latentia::core {

// A prefix may be cut into chunks, so that a GPU has enough jobs. They start at multiples of a whole tile.
inline constexpr int kMaxChunks = 16;
inline constexpr int kChunkMultiple = 128;

struct ExpandedRanges {
  const Range* held = nullptr;  // for each group; null without an expanded cache
  Indices group_offsets;
  bool is_newest = false;
  int groups = 1;
  int length = 0;
  int capacity = 0;
};

// Why a group's requests, or one of them, were made invalid.
struct DivisionFault {
  enum class Kind : std::uint8_t { kNone, kGroupOffsets, kNotHeld, kShorterThanPrefix };

  Kind kind = Kind::kNone;
  int request = 0;
  Range wanted;
  Range found;
};

// Each run of positions is the kv_starts and kv_lengths of a path.
struct KeyRuns {
  int* starts = nullptr;
  int* ends = nullptr;

  LATENTIA_HD void set(int index, Range keys) const {
    starts[index] = keys.begin;
    ends[index] = keys.end;
  }
};

struct KeyDivision {
  static constexpr int kInvalidLength = -1;

  Indices kv_lengths;
  Indices q_offsets;
  int batch = 0;
  int max_q_len = 0;
  int tokens = 0;
  int table_capacity = 0;
  bool causal = true;
  ExpandedRanges expanded;
  int shared_prefix = 0;         // positive only with one group, and never with the newest positions
  bool has_shared_path = false;  // otherwise the shared positions stay each request's own
  int chunks = 1;
  bool follows_absorption = false;  // which it need not wait for

  KeyRuns own;     // for each request
  KeyRuns shared;  // one
  // The expanded path's requests are each chunk of each group. A group is one page, which a ring passes twice.
  KeyRuns parts;
  int* part_pages = nullptr;        // [parts, 2]
  int* part_offsets = nullptr;      // [parts + 1], into `chunks` copies of the query tokens
  DivisionFault* faults = nullptr;  // for each group

  // All of `lanes` call it together. `least` gives each of them the least of their values.
  LATENTIA_HD void divide(int group, int lane, int lanes, auto least) const {
    if (!expanded.is_newest) return divide_prefix(group, lane, lanes, least);
    if (lane == 0) divide_newest(group);
  }

 private:
  LATENTIA_HD Sequence sequence(int request) const {
    return request_of(*this, request, {0, kv_lengths.saturated(request)}, table_capacity).sequence;
  }

  // Padding is not, nor is a request that the latent path will find invalid.
  LATENTIA_HD static bool is_live(Sequence sequence) { return !sequence.keys.empty() && sequence.queries > 0; }

  LATENTIA_HD void set_part(int part, int group, Range keys) const {
    parts.set(part, keys);
    part_pages[2 * part] = part_pages[2 * part + 1] = group;
  }

  LATENTIA_HD void divide_newest(int request) const {
    const Sequence all = sequence(request);
    const Range wanted{larger(all.keys.end - expanded.length, 0), all.keys.end};
    const Range held = expanded.held[request];
    const bool is_missing = is_live(all) && !held.covers(wanted);
    const int first_row = wanted.begin % expanded.capacity;
    const Range rows = is_live(all) && !is_missing ? Range{first_row, first_row + wanted.size()} : Range{};
    set_part(request, request, rows);
    own.set(request, {0, is_missing ? kInvalidLength : is_live(all) ? wanted.begin : kv_lengths.saturated(request)});
    faults[request] = {is_missing ? DivisionFault::Kind::kNotHeld : DivisionFault::Kind::kNone, request, wanted, held};
  }

  // Whatever the offsets hold, every request is in some group.
  LATENTIA_HD int first_request(int group) const {
    if (group == 0) return 0;
    return group == expanded.groups ? batch : clamped(expanded.group_offsets.saturated(group), 0, batch);
  }

  LATENTIA_HD int first_token(int request) const {
    if (request == 0) return 0;
    return q_offsets && request < batch ? clamped(q_offsets.saturated(request), 0, tokens)
           : request < batch            ? request * max_q_len
                                        : tokens;
  }

  LATENTIA_HD DivisionFault group_fault(int group, Range held, int lane, int lanes, auto least) const {
    const Indices& offsets = expanded.group_offsets;
    int bad = expanded.groups;
    for (int other = lane; offsets && other < expanded.groups; other += lanes) {
      const Range given{offsets.saturated(other), offsets.saturated(other + 1)};
      if (given.end < given.begin || given != Range{first_request(other), first_request(other + 1)}) {
        bad = smaller(bad, other);
      }
    }
    if (offsets) bad = least(bad);
    if (bad < expanded.groups) {
      return {DivisionFault::Kind::kGroupOffsets, bad, {}, {offsets.saturated(bad), offsets.saturated(bad + 1)}};
    }
    if (held.begin == 0 && held.end >= 0 && held.end <= expanded.capacity) return {};
    return {DivisionFault::Kind::kNotHeld, first_request(group), {0, expanded.length}, held};
  }

  // The paths over a prefix have no mask, so they stop before the first key that some query does not see.
  LATENTIA_HD void divide_prefix(int group, int lane, int lanes, auto least) const {
    const Range members{first_request(group), first_request(group + 1)};
    const Range held = expanded.held ? expanded.held[group] : Range{};
    DivisionFault fault = group_fault(group, held, lane, lanes, least);
    const bool is_sound = fault.kind == DivisionFault::Kind::kNone;
    const int usable = is_sound ? smaller(held.end, expanded.length) : 0;
    const int prefix = larger(usable, shared_prefix);
    const auto is_short = [prefix](Sequence all) { return is_live(all) && all.keys.end < prefix; };

    int common = has_shared_path ? prefix : usable;
    int first_short = batch;
    for (int request = members.begin + lane; request < members.end; request += lanes) {
      const Sequence all = sequence(request);
      if (is_short(all)) {
        first_short = smaller(first_short, request);
      } else if (request == 0 && !is_live(all)) {
        common = smaller(common, usable);  // the shared path reads this request's pages
      } else if (is_live(all) && causal) {
        common = smaller(common, larger(all.keys.end - all.queries + 1, 0));
      }
    }
    first_short = least(first_short);
    common = least(first_short == 0 ? smaller(common, usable) : common);

    for (int request = members.begin + lane; request < members.end; request += lanes) {
      own.set(request,
              {common, is_sound && !is_short(sequence(request)) ? kv_lengths.saturated(request) : kInvalidLength});
    }
    const int expanded_end = smaller(usable, common);
    const int chunk_keys = ceil_div(expanded_end, chunks * kChunkMultiple) * kChunkMultiple;
    for (int chunk = lane; expanded.held && chunk < chunks; chunk += lanes) {
      const int part = chunk * expanded.groups + group;
      set_part(part, group, {chunk * chunk_keys, smaller((chunk + 1) * chunk_keys, expanded_end)});
      part_offsets[part] = chunk * tokens + first_token(members.begin);
    }
    if (lane != 0) return;
    if (is_sound && first_short < batch) {
      fault = {DivisionFault::Kind::kShorterThanPrefix, first_short, {0, prefix}, sequence(first_short).keys};
    }
    faults[group] = fault;
    if (group != 0) return;
    shared.set(0, {expanded_end, common});
    part_offsets[chunks * expanded.groups] = chunks * tokens;
  }
};

}  // namespace latentia::core

// What the mma.sync attention kernel is launched with, and the configurations that ship.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "core/attention.h"
#include "core/jobs.h"
#include "core/kernel.h"
#include "core/schedule.h"
#include "core/sink_mode.h"
#include "cuda/merge/partials.h"

namespace latentia::gpu::mma_attention {

inline constexpr int kWarpsLog2 = 2;
inline constexpr int kWarps = 1 << kWarpsLog2;
inline constexpr int kRows = 16;  // of one warp

struct Widths {
  int keys;
  int values;

  friend constexpr bool operator==(Widths, Widths) = default;
};

// A call takes the first that holds its keys and its values, and is padded with zeros in shared memory. Where the last
// does not fit, the one before it takes the values in two passes.
inline constexpr std::array<Widths, 4> kWidths{{{64, 64}, {128, 128}, {256, 128}, {256, 256}}};

inline constexpr int kTableBytes = 1024;     // of shared memory, for a stage's lookups
inline constexpr int kBookBytes = 11 << 10;  // for all that is not in a stage

// Of a warp's ring.
constexpr int most_stages(int compute_capability) { return compute_capability < 80 ? 1 : 2; }

struct Config {
  Widths widths;
  bool is_fp8;

  constexpr int row_bytes(int width) const { return is_fp8 ? width : 2 * width; }
  // Only such an instance is told at run time how many stages there is room for.
  constexpr bool is_wide() const { return widths.keys > 128; }
  // That a warp loads at a time.
  constexpr int step_keys() const { return row_bytes(widths.keys) <= 128 ? 32 : 16; }
  constexpr int step_bytes() const { return step_keys() * row_bytes(widths.keys + widths.values); }
  // It holds a step's keys and values, or a warp's sums. The widest instances keep some of their queries beside a step.
  constexpr int stage_bytes() const {
    return core::larger(step_bytes() + (widths.values == 256 ? 2048 : 0), kRows * widths.values * 4);
  }
  constexpr int shared_bytes(int stages) const { return kBookBytes + kWarps * stages * (stage_bytes() + kTableBytes); }
};

struct Params {
  Config config;
  int stages = 0;
  int team_blocks = 0;
  std::size_t shared_bytes = 0;

  core::AttentionProblem problem;
  // The page table, or the keys' offsets as a table of one entry a request, or neither.
  core::Indices key_indices;
  std::int64_t indices_per_request = 0;
  core::Divisor keys_per_index;

  core::Packing packing;
  core::Range query_counts;  // requests with another number of queries are left to another kernel
  core::Schedule schedule;   // a tile is a step of each warp of a pack
  Partials partials;
  int prefetched_steps = 0;  // of each warp, before the dependency wait; at most two for each stage
  int ways_log2 = 0;         // of the warps that have one pack, and each load a part of its keys: one, or all
  bool shares_keys = false;  // those warps have rows of their own, and each multiplies by the keys of all
  bool changes_logits = false;
  bool reads_once = false;   // no other warp wants these keys, so L2 need not keep them
  bool splits_keys = false;  // otherwise each cut moves to the nearer end of its unit
};

// Each mode is compiled in a file that CMake makes from instance.cu.in.
template <core::SinkMode kMode>
void launch(const Params& params, const core::Launch& launch);

}  // namespace latentia::gpu::mma_attention

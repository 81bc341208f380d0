// What an attention kernel is launched with, and the configurations that ship.
#pragma once

#include <array>
#include <cstdint>

#include "core/attention.h"
#include "core/jobs.h"
#include "core/kernel.h"
#include "core/schedule.h"
#include "core/sink_mode.h"
#include "cuda/attention/sliding/walk.h"
#include "cuda/merge/partials.h"
#include "cuda/tile/tensor_map.h"

namespace latentia::gpu {

struct HeadWidths {
  int keys;
  int values;
};

// A call takes the first that holds its widths, and is padded with zeros in shared memory.
inline constexpr std::array kHeadWidths{HeadWidths{64, 64}, HeadWidths{96, 96}, HeadWidths{128, 128},
                                        HeadWidths{192, 128}, HeadWidths{256, 256}};

enum class Family : std::uint8_t {
  kFull,     // whole jobs from a queue
  kWindow,   // the same, shaped for jobs of a tile or two; for the first widths only
  kGeneral,  // the same, with e4m3 caches, logit changes and dropout
  kDecode,   // equal shares of the keys, with every option
  kSliding,  // equal shares of the queries, with a narrow window's keys in a ring; for the first widths only
  kChunk,    // equal shares of the keys, for twice the rows; up to 128 wide, and without those options
};

constexpr bool has_every_option(Family family) { return family == Family::kGeneral || family == Family::kDecode; }
constexpr bool splits_keys(Family family) { return family == Family::kDecode || family == Family::kChunk; }

constexpr int width_count(Family family) {
  if (family == Family::kWindow || family == Family::kSliding) return 1;
  return family == Family::kChunk ? 3 : kHeadWidths.size();
}

struct AttentionConfig {
  int warpgroups;  // that multiply, 64 rows each
  int tile_keys;
  int stages;
  int registers;  // of a thread that multiplies
  int loader_registers;
  bool stages_results;  // in shared memory, for TMA

  constexpr int warps() const { return 4 * (warpgroups + 1); }
  constexpr int registers_at_launch() const { return (warpgroups * registers + loader_registers) / (warpgroups + 1); }
};

constexpr AttentionConfig config_of(Family family, int width_index) {
  using Row = std::array<AttentionConfig, kHeadWidths.size()>;
  constexpr Row kFull{{{3, 96, 6, 152, 56, true},
                       {2, 128, 2, 232, 40, true},
                       {2, 128, 2, 232, 40, true},
                       {2, 128, 2, 232, 40, false},
                       {2, 80, 2, 232, 40, false}}};
  constexpr Row kWindow{{{3, 160, 3, 152, 56, true}}};
  constexpr Row kGeneral{{{2, 128, 4, 216, 72, false},
                          {2, 96, 4, 216, 72, false},
                          {2, 96, 4, 216, 72, false},
                          {2, 64, 4, 216, 72, false},
                          {2, 32, 4, 224, 56, false}}};
  // These take three quarters of the registers, which leaves room for a block of the merge kernel.
  constexpr Row kDecode{{{1, 144, 4, 248, 136, false},
                         {1, 128, 3, 248, 136, false},
                         {1, 128, 3, 248, 136, false},
                         {1, 64, 4, 248, 136, false},
                         {1, 48, 3, 248, 136, false}}};
  constexpr Row kSliding{{{3, sliding::kTileKeys, sliding::kStages, 152, 56, true}}};
  constexpr Row kChunk{{{2, 128, 4, 216, 72, false}, {2, 128, 2, 216, 72, false}, {2, 128, 2, 216, 72, false}}};
  return std::array{kFull, kWindow, kGeneral, kDecode, kSliding, kChunk}[static_cast<int>(family)][width_index];
}

LATENTIA_HD bool has_lengths(const core::AttentionProblem& problem) {
  return problem.q_offsets || problem.kv_offsets || problem.kv_lengths || problem.kv_starts;
}

// The coordinates are (column, row, head, page).
struct PageMaps {
  CUtensorMap boxes;
  CUtensorMap tiles;
};

// The jobs of the families that do not split keys.
struct JobOrder {
  core::Divisor job_tokens;
  core::Divisor packs;  // of all the KV heads
  int section_streams = 1;
  unsigned* taken = nullptr;  // counts the jobs taken after each block's first. Without it, blocks take turns
};

struct AttentionParams {
  CUtensorMap queries;  // (column, head, token, request)
  CUtensorMap results;  // the same
  PageMaps maps[2];     // of the keys and the values
  bool has_maps = false;
  bool has_result_map = false;
  bool reads_once = false;  // no other block wants these keys, so L2 need not keep them
  core::AttentionProblem problem;
  core::Packing packing;
  core::Range query_counts;  // requests with another number of queries are left to another kernel

  JobOrder order;
  int most_tiles = 0;  // of a sliding step

  core::Schedule schedule;   // its tiles are boxes
  bool splits_keys = false;  // otherwise each cut moves to the nearer end of its unit
  Partials partials;
};

// Each pair is compiled in a file that CMake makes from instance.cu.in.
template <Family kFamily, core::SinkMode kMode>
void launch_attention(const AttentionParams& params, int width_index, int blocks, const core::Launch& launch);

// Zeroes JobOrder::taken.
void reset_queue(unsigned* taken, void* stream);

}  // namespace latentia::gpu

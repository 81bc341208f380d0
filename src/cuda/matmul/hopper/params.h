// The configurations of the Hopper Q8_0 kernel, and what the host gives it.
#pragma once

#include <cuda.h>

#include <array>
#include <cstdint>

#include "core/divisor.h"
#include "core/q8.h"

namespace latentia::gpu {

inline constexpr int kTilePanels = 8;  // one for each multiplying warp
inline constexpr int kTileRows = kTilePanels * core::kQ8PanelRows;
inline constexpr int kSliceColumns = 64;  // of weights and activations: what one TMA box holds
inline constexpr int kSliceBlocks = kSliceColumns / core::kQ8Block;
inline constexpr int kMostExperts = 4096;
inline constexpr std::int64_t kMostGatheredBytes = std::int64_t{16} << 32;  // chunks of x are numbered in 32 bits
inline constexpr int kMostSplits = 8;                                       // a portable cluster

struct Q8Config {
  int tokens;  // of a tile
  int slices;  // in a stage
  int stages;
  bool stores_by_tma;  // it has shared memory for a tile of 16-bit results

  constexpr int stage_columns() const { return slices * kSliceColumns; }
};

inline constexpr std::array kQ8Configs{Q8Config{.tokens = 32, .slices = 2, .stages = 8},
                                       Q8Config{.tokens = 64, .slices = 2, .stages = 6},
                                       Q8Config{.tokens = 96, .slices = 2, .stages = 5},
                                       Q8Config{.tokens = 128, .slices = 2, .stages = 4},
                                       Q8Config{.tokens = 192, .slices = 1, .stages = 5, .stores_by_tma = true},
                                       Q8Config{.tokens = 256, .slices = 1, .stages = 4, .stores_by_tma = true}};

// How a product is divided among blocks.
struct Q8Division {
  int blocks = 0;
  int splits = 1;       // blocks in a cluster, which share the columns of its only tile
  int steps = 0;        // stages in a whole row
  int group_tiles = 1;  // row tiles that a block takes for each list of an expert's tokens
  int row_groups = 0;
  int token_tiles = 0;  // without experts
};

struct Q8Params {
  CUtensorMap codes;
  CUtensorMap scales;
  CUtensorMap x;    // without experts
  CUtensorMap out;  // if stores_by_tma
  core::Q8Problem problem;
  core::Rows factors;  // see NarrowProblem
  core::Divisor slots;
  core::Divisor splits;
  Q8Division division;
  bool stores_by_tma;
  bool stores_pairs;  // two adjacent rows' results are aligned together
  bool reads_weights_once;
};

// Instantiated for each configuration, in a file of its own.
template <int kConfigIndex>
void launch_hopper_q8(const Q8Params& params, const core::Launch& launch);

}  // namespace latentia::gpu

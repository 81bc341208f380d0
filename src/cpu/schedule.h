// Cuts a batch into blocks of query rows, and each block's keys into splits.
#pragma once

#include <vector>

#include "core/kernel.h"
#include "core/mask.h"
#include "core/problems.h"
#include "cpu/routines.h"
#include "cpu/rows.h"

namespace latentia::cpu {

inline constexpr int kMaxSplits = 128;

// Consecutive rows of one request, which read each key once between them.
struct Block {
  int request_index = 0;
  core::Request request;
  core::Range rows;
  core::Range queries;  // the tokens that the rows belong to
  core::KeySet keys;    // those that any of the rows sees
  core::KeyTiles tiles;
  int splits = 1;

  core::Range tiles_of_split(int split) const;
  RowIndex index_of(int row_in_block, int heads) const;
};

struct Schedule {
  std::vector<Block> blocks;
  int threads = 1;
};

// Under batch_invariant a request's blocks and splits depend on nothing but that request.
Schedule make_schedule(const core::MlaProblem& problem, const core::Launch& launch, const Blocking& blocking);

}  // namespace latentia::cpu

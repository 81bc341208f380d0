// What a dense MLA kernel is launched with, and the configurations that ship.
#pragma once

#include "core/kernel.h"
#include "core/problems.h"
#include "core/schedule.h"
#include "cuda/merge/partials.h"
#include "cuda/tile/key_source.h"

namespace latentia::gpu {

struct MlaConfig {
  int rows;  // query rows in a block
  int tile_keys;
  int cluster;    // blocks that fetch each key tile once between them
  int stages;     // key tiles in shared memory
  int registers;  // a thread; 128 leaves room for a block of the merge kernel beside this one

  constexpr bool has_few_rows() const { return rows < 64; }
};

// The configurations are types because nvcc cannot launch a kernel whose template argument is a struct.
struct Rows16 {
  static constexpr MlaConfig kValue{.rows = 16, .tile_keys = 64, .cluster = 1, .stages = 2, .registers = 128};
};
struct Rows32 {
  static constexpr MlaConfig kValue{.rows = 32, .tile_keys = 64, .cluster = 1, .stages = 2, .registers = 128};
};
struct Rows64 {
  static constexpr MlaConfig kValue{.rows = 64, .tile_keys = 48, .cluster = 1, .stages = 4, .registers = 168};
};
struct Rows64Paired {
  static constexpr MlaConfig kValue{.rows = 64, .tile_keys = 48, .cluster = 2, .stages = 4, .registers = 168};
};

// A team is a row of the grid: its blocks take consecutive rows of a unit, and walk the same keys in step.
struct MlaParams {
  KeySource keys;
  core::MlaProblem problem;
  core::Schedule schedule;
  Partials partials;
};

// Each configuration is compiled in its own file under instances/.
template <class Config>
void launch_mla(const MlaParams& params, const core::Launch& launch);

}  // namespace latentia::gpu

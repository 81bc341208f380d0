// What an MLA kernel is launched with, and the configurations that ship.
#pragma once

#include "core/kernel.h"
#include "core/problems.h"
#include "core/schedule.h"
#include "cuda/merge/partials.h"
#include "cuda/tile/key_source.h"

namespace latentia::gpu {

// Registers a thread. A block starts with `each` in every warpgroup, and those that name another count trade for it.
struct Registers {
  int each;  // three quarters of the multiprocessor's in all leave room for a block of the merge kernel
  int value = each;
  int score = each;
  int loader = 0;  // without a warpgroup of loaders, the value warps load
};

enum class Stored { kPlain, kUniform, kPacked };  // the kinds of cache format

struct MlaConfig {
  int rows;  // query rows in a block
  int tile_keys;
  int stages;       // key tiles in shared memory
  int cluster = 1;  // blocks that fetch each key tile once between them
  Registers registers;
  Stored keys = Stored::kPlain;
  int query_bytes = 2;
  // Value warps that load do so while their product runs, into the stage before. It pays when a load is many copies.
  bool loads_during_product = false;
  bool uses_mma_sync = false;

  constexpr bool has_few_rows() const { return rows < 64; }
  constexpr bool has_loaders() const { return registers.loader > 0; }
  constexpr int warps() const { return has_loaders() ? 16 : 12; }
  constexpr int loading_warps() const { return has_loaders() ? 4 : 8; }
  constexpr int warp_keys() const { return has_loaders() ? tile_keys / 4 : kGroupKeys; }  // that a warp loads of a tile
};

// The configurations are types because nvcc cannot launch a kernel whose template argument is a struct.
// wgmma operands cannot use a thread's first 24 registers.
struct Rows16 {
  static constexpr MlaConfig kValue{.rows = 16, .tile_keys = 64, .stages = 2, .registers = {128}};
};
struct Rows32 {
  static constexpr MlaConfig kValue{.rows = 32, .tile_keys = 64, .stages = 2, .registers = {128}};
};
struct Rows64 {
  static constexpr MlaConfig kValue{.rows = 64, .tile_keys = 48, .stages = 4, .registers = {168, 160, 184}};
};
struct Rows64Paired {
  static constexpr MlaConfig kValue{
      .rows = 64, .tile_keys = 48, .stages = 4, .cluster = 2, .registers = {168, 160, 184}};
};
struct Rows16Listed {
  static constexpr MlaConfig kValue{.rows = 16, .tile_keys = 64, .stages = 2, .registers = {96, 120, 96, 48}};
};
struct Rows32Listed {
  static constexpr MlaConfig kValue{.rows = 32, .tile_keys = 64, .stages = 2, .registers = {96, 120, 96, 48}};
};
struct Rows64Listed {
  static constexpr MlaConfig kValue{
      .rows = 64, .tile_keys = 48, .stages = 4, .registers = {168, 160, 184}, .loads_during_product = true};
};
struct Rows16Fp8 {
  static constexpr MlaConfig kValue{
      .rows = 16, .tile_keys = 64, .stages = 4, .registers = {96, 120, 104, 40}, .keys = Stored::kPacked};
};
struct Rows32Fp8 {
  static constexpr MlaConfig kValue{
      .rows = 32, .tile_keys = 64, .stages = 3, .registers = {96, 128, 96, 32}, .keys = Stored::kPacked};
};
struct Rows64Fp8 {
  static constexpr MlaConfig kValue{
      .rows = 64, .tile_keys = 64, .stages = 3, .registers = {128, 176, 128, 32}, .keys = Stored::kPacked};
};

inline constexpr int kMostIntegerRows = 32;  // more leave no registers for scales and zeros

// For a dense cache in a uniform format.
template <int kRows, int kQueryBytes>
struct RowsCoded {
  static constexpr MlaConfig kValue{.rows = kRows,
                                    .tile_keys = 64,
                                    .stages = kRows < 64         ? 4
                                              : kQueryBytes == 1 ? 5
                                                                 : 3,
                                    .registers = kRows == 16   ? Registers{96, 112, 112, 48}
                                                 : kRows == 32 ? Rows32Fp8::kValue.registers
                                                               : Rows64Fp8::kValue.registers,
                                    .keys = Stored::kUniform,
                                    .query_bytes = kQueryBytes};
};

// int4 at 16 rows is limited by the score warps. Two blocks of keys share each of their steps, votes and hand-overs.
struct Rows16Int4 {
  static constexpr MlaConfig kValue{
      .rows = 16, .tile_keys = 128, .stages = 4, .registers = {96, 104, 120, 56}, .keys = Stored::kUniform};
};

// A team is a row of the grid: its blocks take consecutive rows of a unit, and walk the same keys in step.
struct MlaParams {
  KeySource keys;
  core::MlaProblem problem;
  core::Schedule schedule;
  Partials partials;
};

struct SparseMlaParams {
  core::SparseMlaProblem problem;
  core::Schedule schedule;
  Partials partials;
};

// Where the widths and the format are.
LATENTIA_HD const core::PagedCache& cache_of(const core::MlaProblem& problem) { return problem.cache; }
LATENTIA_HD const core::PagedCache& cache_of(const core::SparseMlaProblem& problem) { return problem.cache(); }

LATENTIA_HD int query_bytes(const core::MlaProblem& problem) { return problem.q_is_e4m3 ? 1 : 2; }
LATENTIA_HD int query_bytes(const core::SparseMlaProblem& /*problem*/) { return 2; }

// Each configuration is compiled in its own file under instances/.
template <class Config>
void launch_mla(const MlaParams& params, const core::Launch& launch);

template <int kRows>
void launch_mla_coded(const MlaParams& params, const core::Launch& launch);

template <class Config>
void launch_sparse_mla(const SparseMlaParams& params, const core::Launch& launch);

template <class Config, class Params>
void launch_mla_packed(const Params& params, const core::Launch& launch);

}  // namespace latentia::gpu

// Which values of a wgmma accumulator a thread holds, by query row. Columns are keys in a score tile and channels in
// an output. Softmax, rescaling and stores are written once against these layouts.
//
// An output's softmax states are not repeated in every thread that has a part of the row. A thread keeps kStates of
// them, for the rows `state_row`, and `of_row` fetches what the keeper of row i has worked out.
#pragma once

#include "cuda/tile/threads.cuh"

namespace latentia::gpu {

// 64 query rows on the M side, kColumns on the N side.
template <int kColumns>
struct RowsOnM {
  static constexpr int kRows = 2;
  static constexpr int kPerRow = kColumns / 4;
  static constexpr int kAdjacent = 2;  // the thread's columns come in runs of this many
  static constexpr int kWarpsPerRow = 1;

  float values[kRows * kPerRow];

  __device__ __forceinline__ float& at(int i, int k) { return values[k / 2 * 4 + i * 2 + k % 2]; }
  __device__ __forceinline__ static int row(unsigned thread, int i) {
    return warp_in_group(thread) * 16 + thread % kWarpSize / 4 + row_offset(i);
  }
  __device__ __forceinline__ static constexpr int row_offset(int i) { return i * 8; }
  __device__ __forceinline__ static int first_column(unsigned thread) { return thread % 4 * 2; }
  __device__ __forceinline__ static constexpr int column_offset(int k) { return k / 2 * 8 + k % 2; }

  // True in one lane of those in the warp that share a row.
  __device__ __forceinline__ static bool leads_row(unsigned thread) { return thread % 4 == 0; }

  template <class Combine>
  __device__ __forceinline__ static float reduce_row(float value, Combine combine) {
    return reduce_lanes<1, 2>(value, combine);
  }

  static constexpr int kStates = kRows;
  __device__ __forceinline__ static int state_row(unsigned thread, int j) { return row(thread, j); }
  __device__ __forceinline__ static bool leads_states(unsigned thread) { return leads_row(thread); }
  __device__ __forceinline__ static float of_row(const float (&kept)[kStates], int i) { return kept[i]; }
};

// The transpose: kBlocks accumulators of 64 columns on the M side, with kQueryRows on the N side.
template <int kQueryRows, int kBlocks>
struct RowsOnN {
  static constexpr int kRows = kQueryRows / 4;
  static constexpr int kPerRow = 2 * kBlocks;
  static constexpr int kAdjacent = 1;
  static constexpr int kWarpsPerRow = kWarpgroupWarps;
  static constexpr int kPerBlock = kQueryRows / 2;

  float values[kRows * kPerRow];

  __device__ __forceinline__ float& at(int i, int k) {
    return values[k / 2 * kPerBlock + i / 2 * 4 + k % 2 * 2 + i % 2];
  }
  __device__ __forceinline__ static int row(unsigned thread, int i) { return thread % 4 * 2 + row_offset(i); }
  __device__ __forceinline__ static constexpr int row_offset(int i) { return i / 2 * 8 + i % 2; }
  __device__ __forceinline__ static int first_column(unsigned thread) {
    return warp_in_group(thread) * 16 + thread % kWarpSize / 4;
  }
  __device__ __forceinline__ static constexpr int column_offset(int k) { return k / 2 * 64 + k % 2 * 8; }

  __device__ __forceinline__ static bool leads_row(unsigned thread) { return thread % kWarpSize < 4; }

  template <class Combine>
  __device__ __forceinline__ static float reduce_row(float value, Combine combine) {
    return reduce_lanes<4, 16>(value, combine);
  }

  static constexpr int kStates = core::ceil_div(kQueryRows, kWarpSize);
  __device__ __forceinline__ static int state_row(unsigned thread, int j) {
    const unsigned i = thread / 4 % core::smaller(kRows, 8);
    return thread % 4 * 2 + i / 2 * 8 + i % 2 + row_offset(8 * j);
  }
  __device__ __forceinline__ static bool leads_states(unsigned thread) { return thread % kWarpSize < kQueryRows; }
  __device__ __forceinline__ static float of_row(const float (&kept)[kStates], int i) {
    return value_in_kindred_lane<3>(kept[i / 8], i % 8 * 4);
  }
};

// The same, when the operand on the M side is arranged so that a thread's columns are adjacent.
template <int kQueryRows, int kBlocks>
struct RowsOnNAdjacent : RowsOnN<kQueryRows, kBlocks> {
  static constexpr int kAdjacent = 2 * kBlocks;

  __device__ __forceinline__ static int first_column(unsigned thread) {
    return thread % kWarpgroupSize / 4 * kAdjacent;
  }
  __device__ __forceinline__ static constexpr int column_offset(int k) { return k; }
};

}  // namespace latentia::gpu

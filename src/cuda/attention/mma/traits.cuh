// What one instance of the mma.sync kernel knows at compile time, and a warp's place in its block.
#pragma once

#include <cuda_fp16.h>
#include <cuda_fp8.h>

#include <type_traits>

#include "cuda/attention/mma/instructions.cuh"
#include "cuda/tile/fragment.cuh"

namespace latentia::gpu::mma_attention {

// The keys of a stage, or its values: rows of kRowBytes, from kFirstByte on.
template <int kFirstByte, int kRowBytes>
struct StageRows {
  static constexpr int kChunks = kRowBytes / sizeof(uint4);

  // Where a chunk of 16 bytes lies among them. Chunks are permuted within 128 bytes, so that neither 4 chunks of 2 rows
  // nor 1 chunk of 8 rows meet in a bank.
  __device__ __forceinline__ static constexpr unsigned offset_of(unsigned row, unsigned chunk) {
    const unsigned turn = (kChunks < 8 ? 0 : row % 2 * 4) + row / 2 % 4;
    return ((row * kChunks + chunk) ^ turn) * sizeof(uint4);
  }

  // The place of a further row and chunk, which share no bit with those of `offset`. Constants cost few registers.
  template <class Address>
  __device__ __forceinline__ static Address moved(Address stage, unsigned offset, unsigned rows, unsigned chunks) {
    const unsigned step = kFirstByte + offset_of(rows, chunks);
    return stage + static_cast<int>(step / 128 * 128) + static_cast<int>(offset ^ step % 128);
  }
};

// `Stored` is the type of the cache's values.
template <int kWidthIndex, class Stored, core::SinkMode kMode>
struct InstanceTraits {
  static constexpr bool kIsFp8 = std::is_same_v<Stored, __nv_fp8_e4m3>;
  static constexpr Config kConfig{kWidths[kWidthIndex], kIsFp8};
  static constexpr int kKeyWidth = kConfig.widths.keys;
  static constexpr int kValueWidth = kConfig.widths.values;
  static constexpr int kStepKeys = kConfig.step_keys();
  static constexpr int kStageBytes = kConfig.stage_bytes();
  static constexpr int kChunkValues = sizeof(uint4) / sizeof(Stored);
  static constexpr bool kHasSinkTokens = core::has_sink_tokens(kMode);
  static constexpr bool kHasSinkLogits = core::has_sink_logits(kMode);

  using Keys = StageRows<0, kConfig.row_bytes(kKeyWidth)>;
  using Values = StageRows<kStepKeys * kConfig.row_bytes(kKeyWidth), kConfig.row_bytes(kValueWidth)>;

  // Of both products. fp16 is the only type to which the hardware converts e4m3.
  using Operand = std::conditional_t<kIsFp8, __half, Stored>;
  using Scores = RowsOnM<kStepKeys>;
  using Sums = RowsOnM<kValueWidth>;

  __device__ __forceinline__ static int stages(const Params& params) {
    constexpr bool kVaries = kConfig.is_wide() && kMostStages > 1;
    return kVaries && params.stages == 1 ? 1 : kMostStages;
  }
};

// For a value that every lane holds. Unlike a shuffle's, this result is not in a thread's own registers.
__device__ __forceinline__ int in_uniform_register(int value) { return __reduce_max_sync(kAllLanes, value); }

// A zero that the compiler cannot see.
__device__ __forceinline__ unsigned opaque_zero(const Params& params) { return params.ways_log2 / kWarps; }

// A value of the caller's, in two parts so that nothing waits for it until it is used.
__device__ __forceinline__ std::uint32_t read_bits(const std::byte* value, core::Dtype dtype, bool exists) {
  std::uint32_t bits = 0;
  if (exists && dtype == core::Dtype::kFloat32) bits = *reinterpret_cast<const std::uint32_t*>(value);
  if (exists && dtype != core::Dtype::kFloat32) bits = *reinterpret_cast<const std::uint16_t*>(value);
  return bits;
}

__device__ __forceinline__ float float_of_bits(std::uint32_t bits, core::Dtype dtype) {
  if (dtype == core::Dtype::kFloat16) return __half2float(__ushort_as_half(bits));
  return __uint_as_float(dtype == core::Dtype::kFloat32 ? bits : bits << 16);
}

// A team's blocks lie along the grid's x. The warps that have one pack are its ways.
struct Seat {
  int warp;
  int way;
  int pack;
  int first_row;  // of the pack's

  __device__ __forceinline__ explicit Seat(const Params& params)
      : warp(in_uniform_register(threadIdx.x / kWarpSize)),
        way(warp & ((1 << params.ways_log2) - 1)),
        pack((blockIdx.x * kWarps + warp) >> params.ways_log2),
        first_row(params.shares_keys ? warp * kRows : 0) {}
};

// One of a warp's kRows rows. A row that is not live has a query of zeros, and is never stored.
struct Row {
  int query;  // these two exist even if the row is not live
  int head;
  bool is_live;

  __device__ __forceinline__ Row(const Params& params, const Seat& seat, core::Range queries, int in_warp) {
    const core::Packing& packing = params.packing;
    const core::Range heads = packing.heads_of(seat.pack);
    const int row = seat.first_row + in_warp;
    query = queries.begin + packing.heads.quotient(row);
    head = heads.begin + packing.heads.remainder(row);
    is_live = query < queries.end && head < heads.end;
    query = min(query, queries.end - 1);
    head = min(head, heads.end - 1);
  }
};

// The row of an accumulator that a thread has as its i-th.
__device__ __forceinline__ int own_row(unsigned thread, int i) { return thread % kWarpSize / 4 + 8 * i; }

}  // namespace latentia::gpu::mma_attention

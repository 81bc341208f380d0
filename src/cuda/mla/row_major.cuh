// Score warps with 64 query rows on wgmma's M side, so that each warp has whole rows and needs no other for its
// softmax.
//
// They hold the latent part of Q in registers. That keeps shared memory traffic under the tensor time, and frees the
// room for a deep ring of key tiles.
#pragma once

#include <cute/arch/copy_sm75.hpp>
#include <cute/arch/copy_sm90.hpp>

#include "cuda/mla/block.cuh"
#include "cuda/tile/fragment.cuh"
#include "cuda/tile/key_tile.cuh"

namespace latentia::gpu {

template <class Element, class Tile>
class RowMajorScoreWarps : public WholeRowWarps {
  static constexpr int kRows = 64;
  static constexpr int kRopeSteps = kSlabSteps * sizeof(Element) / 2;

 public:
  using Scores = RowsOnM<Tile::kKeys>;

  struct Storage {
    Slab<kRows> rope_queries;
  };

  __device__ __forceinline__ explicit RowMajorScoreWarps(Storage& storage) : storage_(storage) {}

  // Each warp reads its 16 rows in whole lines, then turns them into wgmma operands, a slab at a time, by way of its
  // own rows of the rotary slab.
  template <class Callback>
  __device__ __forceinline__ void load_queries(auto rows, Callback requested) {
    const auto& problem = rows.params.problem;
    const unsigned thread = late_thread_index();
    const int chunk = thread % kSlabChunks;
    const auto row = [&](int pass) { return warp_in_group(thread) * 16 + pass * 4 + thread % kWarpSize / kSlabChunks; };
    uint4 rope[kSlabSteps];
#pragma unroll
    for (int pass = 0; pass < kSlabSteps; ++pass) {
      const bool live = rows.is_live(row(pass));
      const uint4* latent = rows.chunks(problem.q_latent, row(pass)) + chunk;
#pragma unroll
      for (int slab = 0; slab < Tile::kSlabs; ++slab) {
        queries_[slab][pass] = live ? __ldcg(latent + slab * kSlabChunks) : uint4{};
      }
      const bool has_rope = live && chunk * int{sizeof(uint4) / sizeof(Element)} < cache_of(problem).rope.width;
      rope[pass] = has_rope ? __ldcg(rows.chunks(problem.q_rope, row(pass)) + chunk) : uint4{};
    }
    requested();
    const auto stage = [&](const uint4(&lines)[kSlabSteps]) {
      __syncwarp();
#pragma unroll
      for (int pass = 0; pass < kSlabSteps; ++pass) storage_.rope_queries.chunk(row(pass), chunk) = lines[pass];
      __syncwarp();
    };
#pragma unroll
    for (auto& slab : queries_) {
      stage(slab);
#pragma unroll
      for (int step = 0; step < kSlabSteps; ++step) {
        uint4& operand = slab[step];
        cute::SM75_U32x4_LDSM_N::copy(matrix_row(storage_.rope_queries, thread, step), operand.x, operand.y, operand.z,
                                      operand.w);
      }
    }
    stage(rope);
    cutlass::arch::fence_view_async_shared();
    cutlass::arch::NamedBarrier::sync(kWarpgroupSize, kScoreWarpsBarrier);
  }

  // Calls `queued` once the tensor cores have enough work to cover it, and `issued` once they have all of it.
  template <class Queued, class Issued>
  __device__ __forceinline__ bool multiply(const Tile& tile, Scores& scores, Queued queued, Issued issued) {
    using Product = Wgmma<Element, Tile::kKeys>;
    constexpr int kStepsToCover = 7;
    constexpr int kLatentSteps = Tile::kSlabs * kSlabSteps;
    const SharedOperand latent = tile.latent_operand();
    const SharedOperand rope(tile.rope);
    const SharedOperand rope_queries(storage_.rope_queries);
    begin_products(scores.values);
#pragma unroll
    for (int step = 0; step < kRopeSteps; ++step) {
      Product::multiply(scores.values, rope_queries.slab_step(step), rope.slab_step(step), step > 0);
    }
#pragma unroll
    for (int step = 0; step < kLatentSteps; ++step) {
      Product::multiply(scores.values, queries_[step / kSlabSteps][step % kSlabSteps],
                        latent.slab_step(step, sizeof(Atom)));
      if (step == kStepsToCover) queued();
    }
    issued();
    await_products(scores.values);
    // The weights will take the place of keys that the other warps may still be reading.
    cutlass::arch::NamedBarrier::sync(kWarpgroupSize, kScoreWarpsBarrier);
    return true;
  }

  // Stores 16 rows by 16 keys of weights.
  __device__ __forceinline__ static void store_weights(Tile& tile, int index, const uint4& pairs) {
    cute::SM90_U32x4_STSM_N::copy(pairs.x, pairs.y, pairs.z, pairs.w, matrix_row(tile.weights, threadIdx.x, index));
  }

 private:
  // This lane's address when its warp moves 16 rows by 16 columns as four 8 x 8 matrices.
  template <class Operand>
  __device__ __forceinline__ static cute::uint128_t& matrix_row(Operand& operand, unsigned thread, int step) {
    return reinterpret_cast<cute::uint128_t&>(
        operand.chunk(warp_in_group(thread) * 16 + thread % 16, step * 2 + thread / 16 % 2));
  }

  Storage& storage_;
  uint4 queries_[Tile::kSlabs][kSlabSteps];
};

}  // namespace latentia::gpu

// Attention in a narrow window on Hopper. A persistent block walks along the sequence (walk.h) with the keys in a ring,
// so that each is loaded once, and its warpgroups take the steps in turn.
//
// Three warpgroups multiply, and touch nothing but shared memory. In the fourth, a warp serves each of them (desk.cuh),
// and the last warp fills the ring (key_ring.cuh).
//
//   ready     a server -> its warpgroup    the desk has a step and its queries
//   done      a warpgroup -> its server    the desk has the step's results
//   loaded    the loader -> multipliers    a stage of the ring holds its keys and values
//   drained   multipliers -> the loader    every window has passed the stage
//   turn      a warpgroup -> the next      a named barrier, once a step (turns.cuh)
#pragma once

#include "cuda/attention/job_output.cuh"
#include "cuda/attention/sliding/desk.cuh"
#include "cuda/attention/sliding/edges.cuh"
#include "cuda/attention/turns.cuh"
#include "cuda/attention/weigher.cuh"
#include "cuda/tile/pipeline.cuh"

namespace latentia::gpu::sliding {

// The object is the block's shared memory.
template <class Traits>
class Attention {
  static constexpr AttentionConfig kConfig = Traits::kConfig;
  static constexpr int kDesks = kConfig.warpgroups * kDesksEach;

  using Element = typename Traits::Element;
  using Scores = typename Traits::Scores;
  using Sums = typename Traits::Sums;
  using Weights = typename Traits::Weights;
  using States = OnlineSoftmax<Scores>;
  using Ring = KeyRing<Traits>;
  using Turn = Turns<kConfig.warpgroups>;

 public:
  __device__ __forceinline__ void run(const AttentionParams& params) {
    cudaTriggerProgrammaticLaunchCompletion();
    set_up(params);
    const int helper = warp_index() - kConfig.warpgroups * kWarpgroupWarps;
    if (helper < 0) {
      trade_registers<kConfig.registers_at_launch(), kConfig.registers>();
      multiply(params, warp_index() / kWarpgroupWarps);
    } else {
      trade_registers<kConfig.registers_at_launch(), kConfig.loader_registers>();
      // Without lengths to read, each role finds its first boxes and brings them to L2 before it waits.
      if (has_lengths(params.problem)) cudaGridDependencySynchronize();
      if (helper < kConfig.warpgroups) {
        Server<Traits>(params, desks_, slabs_, helper).run();
      } else {
        ring_.fill(params);
      }
    }
  }

 private:
  __device__ __forceinline__ void set_up(const AttentionParams& params) {
    ring_.set_up();
    if (threadIdx.x < kDesks) {
      desks_[threadIdx.x].ready.init(kWarpSize);
      desks_[threadIdx.x].done.init(kWarpgroupSize);
    }
    cutlass::arch::fence_barrier_init();
    if (threadIdx.x == kWarpSize) {
      cute::prefetch_tma_descriptor(&params.queries);
      if (params.has_result_map) cute::prefetch_tma_descriptor(&params.results);
      if (params.has_maps) cute::prefetch_tma_descriptor(&params.maps[0].boxes);
      if (params.has_maps) cute::prefetch_tma_descriptor(&params.maps[1].boxes);
    }
    __syncthreads();
  }

  __device__ __forceinline__ void multiply(const AttentionParams& params, int warpgroup) {
    const SharedOperand all_queries(slabs_[0]);
    const SharedOperand keys = ring_.keys();
    const SharedOperand values = ring_.values();
    typename Ring::Reader reader;
    Turn::begin(warpgroup);
    StepTiles next = open(warpgroup, 0);
#pragma unroll 1
    for (unsigned n = 0;; ++n) {
      const StepTiles tiles = next;
      ring_.advance(reader, tiles.first_stage, tiles.end_stage);
      if (tiles.count == 0) return;
      const int index = desk_index(warpgroup, n);
      const SharedOperand queries = all_queries.moved(index * sizeof(DeskSlab));
      States states;
      Sums sums;
      float factor;
      int row = tiles.first_row;

      const auto take_tile = [&](auto is_first, int tile) {
        constexpr bool kHasAtomApart = is_first && Traits::kHasSinkTokens;
        const int atom_row = kHasAtomApart ? tiles.first_atom_row : row;
        Scores scores;
        if (is_first) Turn::await(warpgroup);
        multiply_keys<kHasAtomApart>(queries, keys, atom_row, row, scores);
        const Edges<Traits> edges(desks_[index].mask, tile);
        await_batches(scores.values);
        if (is_first) Turn::pass(warpgroup);

        Weights weights;
        edges.hide(scores, is_first);
        Weigher<Traits>::weigh(scores, states, weights, sums, is_first, params.problem.scale * core::kLog2E);

        multiply_values(weights, values, atom_row, row, sums, !is_first);
        // What needs no sums runs beside the last value product.
        if (tile + 1 == tiles.count) {
          factor = finish(params, desks_[index], states);
          next = open(warpgroup, n + 1);
        }
        row = Ring::next_tile(row);
        await_batches(sums.values);
      };
      take_tile(std::true_type{}, 0);
#pragma unroll 1
      for (int tile = 1; tile < tiles.count; ++tile) take_tile(std::false_type{}, tile);
      stage_results<Element>(sums, factor, threadIdx.x, &slabs_[index]);
      desks_[index].done.arrive();
    }
  }

  __device__ __forceinline__ StepTiles open(int warpgroup, unsigned n) const {
    const Desk& desk = desks_[desk_index(warpgroup, n)];
    desk.ready.wait(n / kDesksEach % 2);
    const StepTiles& tiles = desk.tiles;
    return {warp_uniform(tiles.count), warp_uniform(tiles.first_row), warp_uniform(tiles.first_stage),
            warp_uniform(tiles.end_stage), Traits::kHasSinkTokens ? warp_uniform(tiles.first_atom_row) : 0};
  }

  // Leaves the LSE on the desk, and gives the factor for the sums of the lane's own row.
  __device__ __forceinline__ static float finish(const AttentionParams& params, Desk& desk, const States& states) {
    float& scalar = desk.scalars[Scores::row(threadIdx.x, threadIdx.x % 2)];
    const core::Softmax state = own_state(states, threadIdx.x, desk.is_valid);
    const core::Finished finished =
        Traits::kHasSinkLogits ? core::finish(state, scalar, params.problem.results.sinks.in_lse) : core::finish(state);
    __syncwarp();
    if (threadIdx.x % 4 < 2) scalar = finished.lse;
    __syncwarp();
    return finished.factor;
  }

  // A tile begins at `row` of the ring, but its first atom is the one at `atom_row`.
  template <bool kHasAtomApart>
  __device__ __forceinline__ static void multiply_keys(SharedOperand queries, SharedOperand ring, int atom_row, int row,
                                                       Scores& scores) {
    constexpr int kApart = kHasAtomApart ? kAtomKeys : 0;
    const SharedOperand atom = ring.moved(atom_row * kLineBytes);
    const SharedOperand rest = ring.moved((row + kApart) * kLineBytes);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kSlabSteps; ++step) {
      const std::uint64_t rows = queries.slab_step(step);
      if constexpr (kHasAtomApart)
        Wgmma<Element, kApart>::multiply(scores.values, rows, atom.slab_step(step), step > 0);
      Wgmma<Element, kTileKeys - kApart>::multiply(scores.values + kApart / 2, rows, rest.slab_step(step), step > 0);
    }
    cute::warpgroup_commit_batch();
  }

  __device__ __forceinline__ static void multiply_values(const Weights& weights, SharedOperand ring, int atom_row,
                                                         int row, Sums& sums, bool adds) {
    // A box is two atoms, and a descriptor's upper word has their distance in units of 16 bytes.
    const std::uint64_t gap = std::uint64_t{static_cast<unsigned>(row - atom_row) * (kLineBytes / 16)} << 32;
    const std::uint64_t first_box = ring.moved(atom_row * kLineBytes).at(0) + gap;
    const SharedOperand tile = ring.moved(row * kLineBytes);
    cute::warpgroup_arrive();
#pragma unroll
    for (int box = 0; box < Traits::kTileBoxes; ++box) {
      Wgmma<Element, kSlabColumns, Major::K, Major::MN>::multiply(
          sums.values, weights[box], box == 0 ? first_box : tile.at(box * sizeof(Slab<core::kBoxKeys>)),
          adds || box > 0);
    }
    cute::warpgroup_commit_batch();
  }

  DeskSlab slabs_[kDesks];
  Ring ring_;
  Desk desks_[kDesks];
};

}  // namespace latentia::gpu::sliding

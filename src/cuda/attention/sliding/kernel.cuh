// Attention in a narrow window on Hopper. A persistent block walks along the sequence with the keys in a ring, and its
// warpgroups take the steps (strips.cuh) in turn. A step has up to three tiles, placed so that only their ends are masked.
//
// Three warpgroups multiply, and touch nothing but shared memory. In the fourth, a warp serves each of them
// (desk.cuh), and the last warp fills the ring (key_ring.cuh).
//
//   ready     a server -> its warpgroup    the desk has a step and its queries
//   done      a warpgroup -> its server    a named barrier: the desk has the step's results
//   loaded    the loader -> multipliers    a stage of the ring holds its keys and values
//   drained   multipliers -> the loader    every window has passed the stage
#pragma once

#include "cuda/attention/job_output.cuh"
#include "cuda/attention/sliding/desk.cuh"
#include "cuda/attention/tile_softmax.cuh"
#include "cuda/tile/pipeline.cuh"

#ifndef XTURN
#define XTURN 8
#endif
#ifndef XSTRACE
#define XSTRACE 0
#endif
#if 1
#define TURN_WAIT(b) if (is_first && (XTURN & b)) asm volatile("bar.sync %0, 256;" :: "r"(1 + warpgroup));
#define TURN_PASS(b) if (is_first && (XTURN & b)) asm volatile("bar.arrive %0, 256;" :: "r"(warpgroup == 2 ? 1 : 2 + warpgroup));
#define TRACE_BEGIN if (XTURN && warpgroup == 2) asm volatile("bar.arrive 1, 256;");
#define TRACE(i) if constexpr (XSTRACE) { if ( threadIdx.x % 128 == 0 && blockIdx.x == 5 && n < 64) params.trace[(warpgroup * 64 + n) * 16 + (i)] = clock64(); __syncwarp(); }
#else
#define TRACE_BEGIN
#define TRACE(i)
#endif
namespace latentia::gpu::sliding {

// The object is the block's shared memory.
template <class Traits>
class Attention {
  static constexpr AttentionConfig kConfig = Traits::kConfig;
  static constexpr int kDesks = kConfig.warpgroups * kDesksEach;
  static constexpr int kTileKeys = Traits::kTileKeys;
  static constexpr int kBoxKeys = core::kBoxKeys;

  using Element = typename Traits::Element;
  using Scores = typename Traits::Scores;
  using Sums = typename Traits::Sums;
  using Weights = typename Traits::Weights;
  using States = OnlineSoftmax<Scores>;
  using Ring = KeyRing<Traits>;

  static constexpr int kPerBox = Scores::kPerRow / Traits::kTileBoxes;

 public:
  __device__ __forceinline__ void run(const AttentionParams& params) {
    cudaTriggerProgrammaticLaunchCompletion();
    ring_.set_up();
    if (threadIdx.x < kDesks) desks_[threadIdx.x].ready.init(kWarpSize);
    cutlass::arch::fence_barrier_init();
    if (threadIdx.x == kWarpSize) {
      cute::prefetch_tma_descriptor(&params.queries);
      if (params.has_result_map) cute::prefetch_tma_descriptor(&params.results);
      if (params.has_maps) cute::prefetch_tma_descriptor(&params.maps[0].boxes);
      if (params.has_maps) cute::prefetch_tma_descriptor(&params.maps[1].boxes);
    }
    __syncthreads();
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
  struct Opened {
    int tiles;
    int first_row;
    int sink_row;
    unsigned first_stage;
    unsigned end_stage;
  };

  __device__ __forceinline__ void multiply(const AttentionParams& params, int warpgroup) {
    const SharedOperand all_queries(slabs_[0]);
    const SharedOperand keys = ring_.keys();
    const SharedOperand values = ring_.values();
    const bool has_sinks = Strip<Traits>::sink_columns(params) > 0;
    const int tokens[] = {params.packing.heads.quotient(Scores::row(threadIdx.x, 0)),
                          params.packing.heads.quotient(Scores::row(threadIdx.x, 1))};
    typename Ring::Reader reader;
    TRACE_BEGIN
    Sums sums;
    float factor;
    Opened next = open(warpgroup, 0);
#pragma unroll 1
    for (unsigned n = 0;; ++n) {
      TRACE(0)
      const int index = desk_index(warpgroup, n);
      const int tiles = next.tiles;
      int row = next.first_row;
      const int sink_row = has_sinks ? next.sink_row : row;
      ring_.await_stages(reader, next.first_stage, next.end_stage);
      TRACE(1)

      const SharedOperand queries = all_queries.moved(index * sizeof(DeskSlab));
      States states;
      const auto take_tile = [&](auto is_first, int column) {
        const int first_box_row = is_first ? sink_row : row;
        Scores scores;
        if (tiles > 0) { TURN_WAIT(12) }
        multiply_keys<is_first && Traits::kHasSinkTokens>(queries, keys.moved(first_box_row * kLineBytes),
                                                          keys.moved(row * kLineBytes), scores);
        if (is_first) {
          if (n > 0) hand_back(desk_index(warpgroup, n - 1), sums, factor);
          ring_.release_stages(reader, next.first_stage);
          TRACE(2)
        }
        const Edges edges(params, desks_[index].step, tokens, column, is_first && has_sinks);
        await_batches(scores.values);
        if (is_first && tiles == 0) return;
        TRACE(is_first ? 3 : 7)
        TURN_PASS(4)
        edges.hide(scores);
        TURN_WAIT(48)
        TURN_PASS(32)
        Weights weights;
        Weigher<Traits>::weigh_carefully(scores, states, weights, sums, is_first, params.problem.scale * core::kLog2E,
                                         [](Scores&) {});
        TRACE(is_first ? 4 : 8)
        multiply_values(weights, values.moved(first_box_row * kLineBytes), values.moved(row * kLineBytes), sums,
                        !is_first);
        TURN_PASS(24)
        if (column + kTileKeys == tiles * kTileKeys) {
          factor = finish(params, desks_[index], states);
          next = open(warpgroup, n + 1);
        }
        row += row + kTileKeys < Ring::kRows ? kTileKeys : kTileKeys - Ring::kRows;
        await_batches(sums.values);
        TRACE(is_first ? 5 : 9)
      };
      take_tile(std::true_type{}, 0);
      if (tiles == 0) return;
#pragma unroll 1
      for (int tile = 1; tile < tiles; ++tile) take_tile(std::false_type{}, tile * kTileKeys);
    }
  }

  __device__ __forceinline__ static int desk_index(int warpgroup, unsigned n) {
    return warpgroup * kDesksEach + n % kDesksEach;
  }

  __device__ __forceinline__ Opened open(int warpgroup, unsigned n) const {
    const Desk& desk = desks_[desk_index(warpgroup, n)];
    desk.ready.wait(n / kDesksEach % 2);
    const Step& step = desk.step;
    return {warp_uniform(step.tiles), warp_uniform(step.first_row), warp_uniform(step.sink_row),
            warp_uniform(step.first_stage), warp_uniform(step.end_stage)};
  }

  __device__ __forceinline__ void hand_back(int index, Sums& sums, float factor) {
    stage_results<Element>(sums, factor, threadIdx.x, &slabs_[index]);
    cutlass::arch::NamedBarrier::arrive(kDeskThreads, index);
  }

  // A tile's mask, in columns from the thread's first. It is worked out while the tensor cores compute the scores.
  class Edges {
   public:
    __device__ __forceinline__ Edges(const AttentionParams& params, const Step& step, const int (&tokens)[2], int column,
                                     bool has_sinks)
        : unmasked_(warp_uniform(core::Range{step.unmasked.begin - column, step.unmasked.end - column})) {
      const int own = Scores::first_column(threadIdx.x);
#pragma unroll
      for (int i = 0; i < Scores::kRows; ++i) {
        const core::KeySet seen = params.problem.mask.visible(step.sequence, step.first_query + tokens[i]);
        const core::Range window = past_sinks<Traits>(seen.window, seen.sinks);
        seen_[i] = {window.begin - column - own, window.end - column - own};
        first_box_[i] = has_sinks ? core::Range{0, seen.sinks.end - seen.sinks.begin - own} : seen_[i];
      }
    }

    __device__ __forceinline__ void hide(Scores& scores) const {
      hide_in_box(scores, 0, [&](int i, int column) { return column < first_box_[i].begin | column >= first_box_[i].end; });
#pragma unroll
      for (int box = 1; box < Traits::kTileBoxes; ++box) {
        if (box * kBoxKeys >= unmasked_.begin) break;
        hide_in_box(scores, box * kPerBox, [&](int i, int column) { return column < seen_[i].begin; });
      }
#pragma unroll
      for (int box = Traits::kTileBoxes - 1; box > 0; --box) {
        if ((box + 1) * kBoxKeys <= unmasked_.end) break;
        hide_in_box(scores, box * kPerBox, [&](int i, int column) { return column >= seen_[i].end; });
      }
    }

   private:
    core::Range unmasked_;  // from the tile's first column
    core::Range seen_[Scores::kRows];
    core::Range first_box_[Scores::kRows];
  };

  // Leaves the LSE on the desk, and gives the factor for the sums of the lane's own row.
  __device__ __forceinline__ static float finish(const AttentionParams& params, Desk& desk, const States& states) {
    float& scalar = desk.scalars[Scores::row(threadIdx.x, threadIdx.x % 2)];
    const core::Softmax state = own_state(states, threadIdx.x, desk.step.is_valid);
    const core::Finished finished =
        Traits::kHasSinkLogits ? core::finish(state, scalar, params.problem.results.sinks.in_lse) : core::finish(state);
    __syncwarp();
    if (threadIdx.x % 4 < 2) scalar = finished.lse;
    __syncwarp();
    return finished.factor;
  }

  template <bool kSplitsFirstBox>
  __device__ __forceinline__ static void multiply_keys(SharedOperand queries, SharedOperand first_box, SharedOperand keys,
                                                       Scores& scores) {
    constexpr int kApart = kSplitsFirstBox ? kBoxKeys : 0;
    const SharedOperand rest = keys.moved(kApart * kLineBytes);
    cute::warpgroup_arrive();
#pragma unroll
    for (int step = 0; step < kSlabSteps; ++step) {
      if constexpr (kSplitsFirstBox) {
        Wgmma<Element, kApart>::multiply(scores.values, queries.slab_step(step), first_box.slab_step(step), step > 0);
      }
      Wgmma<Element, kTileKeys - kApart>::multiply(scores.values + kApart / 2, queries.slab_step(step),
                                                   rest.slab_step(step), step > 0);
    }
    cute::warpgroup_commit_batch();
  }

  __device__ __forceinline__ static void multiply_values(const Weights& weights, SharedOperand first_box,
                                                         SharedOperand values, Sums& sums, bool adds) {
    cute::warpgroup_arrive();
#pragma unroll
    for (int box = 0; box < Traits::kTileBoxes; ++box) {
      Wgmma<Element, kSlabColumns, Major::K, Major::MN>::multiply(
          sums.values, weights[box], (box == 0 ? first_box : values).at(box * kBoxKeys * kLineBytes), adds || box > 0);
    }
    cute::warpgroup_commit_batch();
  }

  DeskSlab slabs_[kDesks];
  Ring ring_;
  Desk desks_[kDesks];
};

}  // namespace latentia::gpu::sliding

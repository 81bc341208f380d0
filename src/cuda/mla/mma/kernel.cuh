// MLA by mma.sync, dense and sparse, for every GPU from Turing on: one persistent block a multiprocessor.
//
// Warps 0-7 multiply. Each has an eighth of the channels of every query, key and output of the block, so a byte of a
// key is read from shared memory once, by one warp, which keeps it in registers for both products.
// Warps 8-11 load. They run ahead by a ring of stages, into the next segments too.
//
// For each tile, the multipliers:
//
//   wait for `loaded`, which the loaders complete with the tile and its marks
//   decode the keys, store their parts of the scores, and arrive on `drained`, at which the loaders wait for the stage
//   --- await_scores
//   add up the parts, and store the weights and the rows' states
//   --- await_weights
//   add the weighted values
//
// The first loader lists the block's segments, 32 at a time, between two sync_roles.
#pragma once

#include "cuda/mla/mma/uniform.cuh"
// That has to come first.
#include "cuda/launch.cuh"
#include "cuda/mla/mma/quad_softmax.cuh"
#include "cuda/mla/share.cuh"
#include "cuda/mla/stack.cuh"

namespace latentia::gpu::latent_mma {

// The object is the start of the block's shared memory, and the stages follow it.
template <Isa kIsa, class Element, int kRows, int kKeys, class Call>
class alignas(128) Block {
  using Rows = BlockRows<Call, kRows>;
  using Mainloop = Products<kIsa, Element, kRows, kKeys>;
  using Output = Accumulator<Mainloop, Rows>;
  using Softmax = QuadSoftmax<Element, kRows, kKeys>;

 public:
  __device__ __forceinline__ void run(const Params<Call>& params) {
    const Call& call = params.call;
    ring_.set_up();
    if (threadIdx.x == kBlockThreads - 1) read_scales(call);
    find_cuts(call);
    Turn turn;
    if (warp_uniform(threadIdx.x < kThreads)) {
      if (keeps_books()) clear_leftovers(call.partials);
      Stack<Mainloop, Rows> stack;
      for_each_segment<false>(call, [&](const core::Segment& segment) {
        if (keeps_books() && !segment.is_whole()) record_leftover(call.partials, segment, stack.slots);
        attend(params, segment, turn, stack);
      });
    } else {
      for_each_segment<true>(call, [&](const core::Segment& segment) { load(params, segment, turn); });
      ring_.finish_loading();
    }
  }

 private:
  __device__ __forceinline__ static bool keeps_books() { return late_thread_index() == 0 && blockIdx.x == 0; }

  __device__ __forceinline__ void read_scales(const Call& call) {
    const float gain = KeyFinder<Call>::gain(call);
    sum_gain_ = gain * (1 / Softmax::kWeightGain);
    scale_log2_ = call.problem.scale * core::kLog2E * gain;
    if constexpr (!Rows::kIsOneToken) scale_log2_ *= call.problem.q_is_e4m3 ? call.problem.q_scale.read() : 1;
  }

  __device__ __forceinline__ void find_cuts(const Call& call) {
    if (!Rows::kIsOneToken || !call.schedule.has_equal_units()) return finder_.find(call.problem, call.schedule, cuts_);
    if (threadIdx.x < 2) cuts_[threadIdx.x] = call.schedule.cut_of_equal_units(team_index() + threadIdx.x);
    __syncthreads();
  }

  template <bool kLists>
  __device__ __forceinline__ void for_each_segment(const Call& call, auto action) {
    for (int first = cuts_[0].unit; warp_uniform(first <= cuts_[1].unit); first = next_unit_) {
      sync_roles<Meeting::kListLeft>();
      if constexpr (kLists) list_segments(call, first);
      sync_roles<Meeting::kListed>();
#pragma unroll 1
      for (int n = 0; warp_uniform(n < listed_); ++n) {
        const core::Segment& segment = segments_[n];
        // A block without rows still takes its slots of a shared unit, since its team numbers them alike.
        const bool is_idle = segment.tiles.empty() || (segment.is_whole() && !Rows{call, segment.unit}.is_live(0));
        if (!warp_uniform(is_idle)) action(segment);
      }
    }
  }

  __device__ __forceinline__ void list_segments(const Call& call, int first) {
    const int count = min(cuts_[1].unit + 1 - first, kWarpSize);
    if (const int n = threadIdx.x - kThreads; n < count) {
      const core::Request request = call.problem.request(call.schedule.request_of(first + n));
      segments_[n] = call.schedule.segment(call.problem, first + n, request, cuts_[0], cuts_[1]);
      if (n + 1 == count) {
        listed_ = count;
        next_unit_ = call.schedule.after(first + n, request);
      }
    }
    __syncwarp();
  }

  __device__ __forceinline__ void load(const Params<Call>& params, const core::Segment& segment, Turn& turn) {
    Loader<kIsa, kKeys, Call> loader(params, segment);
    Mainloop::prefetch_queries(Rows{params.call, segment.unit}, threadIdx.x - kThreads);
    const core::Range tiles{warp_uniform(segment.tiles.begin), warp_uniform(segment.tiles.end)};
#pragma unroll 1
    for (int tile = tiles.begin; tile < tiles.end; ++tile, turn.advance(params.stages)) {
      loader.load(tile, stage_at(params, turn), marks_[turn.slot()], [&] {
        __syncwarp();
        ring_.await_drained(turn);
      });
      __syncwarp();
      ring_.announce_loaded(turn);
    }
  }

  __device__ __forceinline__ void attend(const Params<Call>& params, const core::Segment& segment, Turn& turn,
                                         Stack<Mainloop, Rows>& stack) {
    const Call& call = params.call;
    const Rows rows{call, segment.unit};
    const Mainloop products(rows, params.stages >> 8);
    for (ResultWalk walk(segment); walk.begin_result(call);) {
      Output output;
      quad_states_[late_thread_index()] = {};
      for (; walk.has_tile(); ++walk.tile, turn.advance(params.stages)) {
        ring_.await_loaded(turn);
        typename Mainloop::Keys keys;
        with_decoder<Element, kKeys>(params.stored, stage_at(params, turn),
                                     [&](const auto& decoder) { products.score(decoder, keys, scores_); });
        ring_.announce_drained(turn);
        ring_.await_scores();

        if (Softmax softmax(quad_states_); softmax.has_quad()) {
          softmax.weigh(rows, walk.tile, scores_, marks_[turn.slot()], scale_log2_, weights_);
          if (walk.is_last_tile()) softmax.announce(states_);
        }
        __syncwarp();
        ring_.await_weights();

        Mainloop::add_values(weights_, keys, output.sums);
      }
      // Warps past a narrow cache's width have no output.
      if (warp_uniform(late_thread_index() / kWarpSize >= params.stored.slices)) continue;
#pragma unroll
      for (int j = 0; j < output.sums.kStates; ++j) output.states[j] = states_[output.sums.row(late_thread_index(), j)];
      output.sums.scale([gain = sum_gain_](int) { return gain; });
      stack.retire(output, call, segment, walk.end_leaf);
    }
  }

  __device__ __forceinline__ std::byte* stage_at(const Params<Call>& params, Turn turn) {
    return reinterpret_cast<std::byte*>(this + 1) + turn.stage() * kKeys * params.layout.key_bytes();
  }

  union {
    CutFinder<kWarps + kLoaderWarps> finder_;
    PartialScores<kRows, kKeys> scores_;
  };
  Weights<kRows, kKeys> weights_;
  Marks<kKeys> marks_[2 * kMaxStages];  // a tile's are still read while its stage is refilled
  Ring<kIsa> ring_;
  core::Softmax quad_states_[kThreads];  // here to spare registers
  core::Softmax states_[kRows];
  float scale_log2_;
  float sum_gain_;
  core::Segment segments_[kWarpSize];
  core::Cut cuts_[2];
  int listed_;
  int next_unit_;
};

template <Isa kIsa, class Element, int kRows, int kKeys, class Call>
__global__ void __launch_bounds__(kBlockThreads, 1) mma_mla(const __grid_constant__ Params<Call> params) {
  extern __shared__ __align__(1024) std::byte shared[];
  reinterpret_cast<Block<kIsa, Element, kRows, kKeys, Call>*>(shared)->run(params);
}

template <Isa kIsa, class Element, int kRows, int kKeys, class Call>
void launch_instance(const Params<Call>& params, const core::Launch& launch) {
  constexpr TileShape kShape{kRows, kKeys};
  static_assert(sizeof(Block<kIsa, Element, kRows, kKeys, Call>) <= kShape.book_bytes());
  const std::size_t shared_bytes = kShape.shared_bytes(params.stages, cache_of(params.call.problem).format);
  constexpr auto kKernel = mma_mla<kIsa, Element, kRows, kKeys, Call>;
  const core::Schedule& schedule = params.call.schedule;
  const Grid grid{.blocks = dim3(schedule.unit_rows / kRows, schedule.teams),
                  .threads = kBlockThreads,
                  .shared_bytes = shared_bytes};
  allow_shared_memory<kKernel>(launch.device.shared_bytes, launch.device.index);
  gpu::launch(kKernel, grid, launch.stream, params);
}

template <Isa kIsa, class Element, class Call>
void launch_shape(const Params<Call>& params, TileShape shape, const core::Launch& launch) {
  if constexpr (kIsa != Isa::kTuring) {
    if (shape.rows == 32) return launch_instance<kIsa, Element, 32, kShortTileKeys>(params, launch);
    if (shape.keys == kLongTileKeys) return launch_instance<kIsa, Element, 16, kLongTileKeys>(params, launch);
  }
  launch_instance<kIsa, Element, 16, kShortTileKeys>(params, launch);
}

template <Isa kIsa, class Call>
void launch(const Params<Call>& params, TileShape shape, const core::Launch& launch) {
  if constexpr (kIsa != Isa::kTuring) {
    if (operand_dtype(params.call.problem) == core::Dtype::kBfloat16) {
      return launch_shape<kIsa, __nv_bfloat16>(params, shape, launch);
    }
  }
  launch_shape<kIsa, __half>(params, shape, launch);
}

}  // namespace latentia::gpu::latent_mma

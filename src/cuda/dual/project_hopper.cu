// Absorption and the output projection on Hopper, with 16-bit results. project.cu has the rest.
//
// A persistent block takes tiles of one head's tokens and outputs. Each warpgroup multiplies 64 of the tokens, and one
// more warp loads slices of 64 inputs into a ring:
//
//   loaded    the loader -> multipliers    a stage holds its slice
//   drained   multipliers -> the loader    the stage can be loaded again
//
// An absorption's results leave by TMA. Its warpgroups each meet twice a tile: when the previous tile's have been read,
// and when this one's are written.
#include <cutlass/arch/barrier.h>

#include <algorithm>
#include <cute/arch/copy_sm90_tma.hpp>

#include "cuda/dual/steps.h"
#include "cuda/launch.cuh"
#include "cuda/tile/bits.cuh"
#include "cuda/tile/elements.cuh"
#include "cuda/tile/fragment.cuh"
#include "cuda/tile/pipeline.cuh"
#include "cuda/tile/stage_rows.cuh"
#include "cuda/tile/tensor_map.h"
#include "cuda/tile/wgmma.cuh"

namespace latentia::gpu {
namespace hopper_projection {

constexpr int kBox = 64;  // rows and columns

struct Params {
  CUtensorMap tokens;   // (input, token, head)
  CUtensorMap weights;  // (input, output, head) or (output, input, head)
  CUtensorMap results;  // of an absorption: (output, token, head)
  core::Projection projection;
  core::Divisor across{1};  // tiles
  core::Divisor down{1};
  int tiles = 0;
  int slices = 0;
};

// The object is the block's shared memory. A tile is kBoxes boxes each way.
template <class Element, int kBoxes, Major kMajor, bool kMerges>
class Projector {
  // A small absorption fits beside an output projection, and so starts early after one.
  static constexpr int kStages = kBoxes == 1 ? (kMerges ? 8 : 5) : 6;
  static constexpr int kSide = kBoxes * kBox;
  static constexpr int kMultiplyingWarps = kBoxes * kWarpgroupWarps;
  static constexpr int kRun = 4;  // adjacent outputs of a thread, once lanes have traded
  static constexpr int kRuns = kSide / kStepDepth;
  static constexpr int kPartsAtOnce = kBoxes == 1 ? 4 : 1;

  using Sums = RowsOnM<kSide>;
  using Stage = RingStage<kStages>;

  struct Place {
    int head;
    int first_token;
    int first_output;
  };

  // One of a thread's two rows.
  struct Row {
    core::Passage passage;
    float peak;  // of all its parts
    float factor;
    float own_factor;
  };

  struct Parts {
    float factors[kPartsAtOnce][Sums::kRows];
    uint2 runs[kPartsAtOnce][Sums::kRows][kRuns];
  };

 public:
  static constexpr int kThreads = (kMultiplyingWarps + 1) * kWarpSize;
  static constexpr int kRegisters = !kMerges ? 96 : kBoxes == 1 ? 255 : 168;

  __device__ __forceinline__ void run(const Params& params) {
    const bool loads = warp_index() == kMultiplyingWarps;
    if (threadIdx.x < kStages) {
      loaded_[threadIdx.x].init(1);
      drained_[threadIdx.x].init(kMultiplyingWarps);
    }
    cutlass::arch::fence_barrier_init();
    // The weights are not prefetched: TMA takes longer over that than over loading them, and the loads queue behind it.
    if (loads && lane_index() < (kMerges ? 2 : 3)) cute::prefetch_tma_descriptor(&params.tokens + lane_index());
    __syncthreads();
    cudaGridDependencySynchronize();
    cudaTriggerProgrammaticLaunchCompletion();  // after the wait, which divide_keys_kernel relies on
    if (!loads) return multiply(params);
    if (cute::elect_one_sync()) load(params);
  }

 private:
  __device__ __forceinline__ static Place place_of(const Params& params, int tile) {
    const int row = params.across.quotient(tile);
    return {params.down.quotient(row), params.down.remainder(row) * kSide, params.across.remainder(tile) * kSide};
  }

  __device__ __forceinline__ static int4 weight_box(Place place, int slice, int box) {
    const int output = place.first_output + box * kBox;
    return kMajor == Major::K ? int4{slice * kBox, output, place.head} : int4{output, slice * kBox, place.head};
  }

  __device__ __forceinline__ void load(const Params& params) {
    using enum cute::TMA::CacheHintSm90;
    Stage stage{.phase = 1};  // a barrier that has never completed counts as having completed phase 1
    const auto copy = [&](const CUtensorMap& map, int4 at, bool is_read_once, Slab<kBox>& to) {
      cute::SM90_TMA_LOAD_4D::copy(&map, reinterpret_cast<std::uint64_t*>(&loaded_[stage.index]),
                                   static_cast<std::uint64_t>(is_read_once ? EVICT_FIRST : EVICT_NORMAL), &to, at.x,
                                   at.y, at.z, 0);
    };
#pragma unroll 1
    for (int tile = blockIdx.x; tile < params.tiles; tile += gridDim.x) {
      const Place place = place_of(params, tile);
#pragma unroll 1
      for (int slice = 0; slice < params.slices; ++slice, stage.advance()) {
        drained_[stage.index].wait(stage.phase);
        loaded_[stage.index].arrive_and_expect_tx(sizeof(tokens_[0]) + sizeof(weights_[0]));
#pragma unroll
        for (int box = 0; box < kBoxes; ++box) {
          copy(params.tokens, {slice * kBox, place.first_token + box * kBox, place.head}, params.across.value() == 1,
               tokens_[stage.index][box]);
          copy(params.weights, weight_box(place, slice, box), params.down.value() == 1, weights_[stage.index][box]);
        }
      }
    }
  }

  __device__ __forceinline__ void multiply(const Params& params) {
    const core::Projection& projection = params.projection;
    const int warpgroup = warp_index() / kWarpgroupWarps;
    Stage stage;
#pragma unroll 1
    for (int tile = blockIdx.x; tile < params.tiles; tile += gridDim.x) {
      const Place place = place_of(params, tile);
      Row rows[Sums::kRows];
      Parts parts;
      if constexpr (kMerges) {
#pragma unroll
        for (int i = 0; i < Sums::kRows; ++i) {
          const int token = place.first_token + warpgroup * kBox + Sums::row(threadIdx.x, i);
          rows[i].passage = projection.route.passage_of_query(token);
        }
        weigh(projection, place, rows);
        load_parts(projection, place, rows, 0, parts);
      }
      __syncwarp();

      Sums sums;
#pragma unroll 1
      for (int slice = 0; slice < params.slices; ++slice, stage.advance()) {
        const SharedOperand tokens(tokens_[stage.index][warpgroup]);
        const SharedOperand weights(weights_[stage.index]);
        loaded_[stage.index].wait(stage.phase);
        begin_products(sums.values);
#pragma unroll
        for (int step = 0; step < kSlabSteps; ++step) {
          Wgmma<Element, kSide, Major::K, kMajor>::multiply(
              sums.values, tokens.slab_step(step),
              kMajor == Major::K ? weights.slab_step(step) : weights.at(step * sizeof(Slab<kStepDepth>)),
              slice > 0 || step > 0);
        }
        await_products(sums.values);
        if (cute::elect_one_sync()) drained_[stage.index].arrive();
        __syncwarp();
      }

      if constexpr (kMerges) {
        merge_and_store(projection, place, rows, parts, sums);
      } else {
        store(params, place, warpgroup, sums);
      }
    }
    if constexpr (!kMerges) cute::tma_store_wait<0>();
  }

  __device__ __forceinline__ void store(const Params& params, Place place, int warpgroup, const Sums& sums) {
    auto& slabs = results_[warpgroup];
    cute::tma_store_wait<0>();
    cutlass::arch::NamedBarrier::sync(kWarpgroupSize, warpgroup);
    stage_rows<Element>(sums, threadIdx.x, slabs);
    cutlass::arch::fence_view_async_shared();
    cutlass::arch::NamedBarrier::sync(kWarpgroupSize, warpgroup);
    if (threadIdx.x % kWarpgroupSize == 0) {
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        cute::SM90_TMA_STORE_4D::copy(&params.results, &slabs[box], place.first_output + box * kBox,
                                      place.first_token + warpgroup * kBox, place.head, 0);
      }
      cute::tma_store_arrive();
    }
    __syncwarp();
  }

  __device__ __forceinline__ static Element* out_of(const core::Projection& projection, Place place, const Row& row) {
    return reinterpret_cast<Element*>(row_at(projection.results.out, row.passage.to, place.head)) + place.first_output;
  }

  // The four lanes that share a row each read a quarter of its parts' LSEs. A skipped row reads the first token's.
  __device__ __forceinline__ static void weigh(const core::Projection& projection, Place place, Row (&rows)[2]) {
    constexpr int kEach = core::kMaxChunks / 4;
    const core::OtherParts& others = projection.others;
    core::Softmax states[Sums::kRows][1 + kEach];
#pragma unroll
    for (int i = 0; i < Sums::kRows; ++i) {
      states[i][kEach] = others.own_state(rows[i].passage, place.head);
#pragma unroll
      for (int j = 0; j < kEach; ++j) states[i][j] = state_of(others, place, rows[i], 4 * j + threadIdx.x % 4);
    }
#pragma unroll
    for (int i = 0; i < Sums::kRows; ++i) {
      const core::Softmax own = states[i][kEach];
      float peak = own.peak;
#pragma unroll
      for (int j = 0; j < kEach; ++j) peak = fmaxf(peak, states[i][j].peak);
      peak = Sums::reduce_row(peak, kLarger);
      float mass = 0;
#pragma unroll
      for (int j = 0; j < kEach; ++j) mass += core::decay(states[i][j].peak, peak);
      const float own_weight = core::decay(own.peak, peak);
      const core::Passage& passage = rows[i].passage;
      const ResultRow result{projection.results, passage.to.request, passage.to.token, place.head};
      const bool stores_lse = passage.reads() && place.first_output == 0 && Sums::leads_row(threadIdx.x);
      rows[i].peak = peak;
      rows[i].factor = result.finish({peak, Sums::reduce_row(mass, kSum) + own_weight}, stores_lse);
      rows[i].own_factor = own_weight * rows[i].factor;
      __syncwarp();
    }
  }

  __device__ __forceinline__ static core::Softmax state_of(const core::OtherParts& others, Place place, const Row& row,
                                                           int part) {
    return part < others.count ? others.state(row.passage, place.head, part) : core::Softmax{};
  }

  __device__ __forceinline__ static int first_column() {
    const unsigned thread = late_thread_index();
    return thread % 2 * 2 * kRun + thread / 2 % 2 * kRun;
  }

  // An empty part may hold anything, and is not read.
  __device__ __forceinline__ static void load_parts(const core::Projection& projection, Place place,
                                                    const Row (&rows)[2], int first, Parts& parts) {
#pragma unroll
    for (int j = 0; j < kPartsAtOnce; ++j) {
#pragma unroll
      for (int i = 0; i < Sums::kRows; ++i) {
        parts.factors[j][i] = core::decay(state_of(projection.others, place, rows[i], first + j).peak, rows[i].peak);
        const std::byte* part = projection.others.values(rows[i].passage.to, place.head, first + j);
        const auto* values = reinterpret_cast<const Element*>(part) + place.first_output + first_column();
#pragma unroll
        for (int run = 0; run < kRuns; ++run) {
          parts.runs[j][i][run] = {};
          if (parts.factors[j][i] > 0)
            parts.runs[j][i][run] = *reinterpret_cast<const uint2*>(values + run * kStepDepth);
        }
      }
    }
  }

  __device__ __forceinline__ static void merge_and_store(const core::Projection& projection, Place place,
                                                         const Row (&rows)[2], Parts& parts, Sums& sums) {
    const bool is_odd = threadIdx.x % 2 == 1;
    Packet<float, kRun> runs[Sums::kRows][kRuns];
#pragma unroll
    for (int i = 0; i < Sums::kRows; ++i) {
#pragma unroll
      for (int k = 0; k < Sums::kPerRow / 2; ++k) {
        const float low = sums.at(i, k / 2 * kRun + k % 2) * rows[i].own_factor;
        const float high = sums.at(i, k / 2 * kRun + k % 2 + 2) * rows[i].own_factor;
        const float traded = __shfl_xor_sync(kAllLanes, is_odd ? low : high, 1);
        runs[i][k / 2].values[k % 2] = is_odd ? traded : low;
        runs[i][k / 2].values[k % 2 + 2] = is_odd ? high : traded;
      }
    }
#pragma unroll 1
    for (int next = kPartsAtOnce;; next += kPartsAtOnce) {
#pragma unroll
      for (int j = 0; j < kPartsAtOnce; ++j) {
#pragma unroll
        for (int i = 0; i < Sums::kRows; ++i) {
          const float factor = parts.factors[j][i] * rows[i].factor;
#pragma unroll
          for (int k = 0; k < Sums::kPerRow; ++k) {
            const uint2& words = parts.runs[j][i][k / kRun];
            const float2 pair = floats_of<Element>(k % kRun < 2 ? words.x : words.y);
            float& sum = runs[i][k / kRun].values[k % kRun];
            sum = fmaf(k % 2 == 0 ? pair.x : pair.y, factor, sum);
          }
        }
      }
      if (next >= projection.others.count) break;
      load_parts(projection, place, rows, next, parts);
    }
#pragma unroll
    for (int i = 0; i < Sums::kRows; ++i) {
      Element* out = out_of(projection, place, rows[i]) + first_column();
#pragma unroll
      for (int run = 0; run < kRuns; ++run) {
        const float* values = runs[i][run].values;
        const uint2 words{pack_pair<Element>(values[0], values[1]), pack_pair<Element>(values[2], values[3])};
        if (rows[i].passage.reads()) *reinterpret_cast<uint2*>(out + run * kStepDepth) = words;
      }
    }
  }

  Slab<kBox> tokens_[kStages][kBoxes];
  Slab<kBox> weights_[kStages][kBoxes];
  struct Nothing {};
  [[no_unique_address]] std::conditional_t<kMerges, Nothing, Slab<kBox>[kBoxes][kBoxes]> results_;
  cutlass::arch::ClusterTransactionBarrier loaded_[kStages];
  cutlass::arch::ClusterBarrier drained_[kStages];
};

template <class Kernel>
__global__ void __maxnreg__(Kernel::kRegisters) project_heads_hopper(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) std::byte shared[];
  reinterpret_cast<Kernel*>(shared)->run(params);
}

template <class Kernel>
void launch_instance(const Params& params, const core::Launch& launch, bool may_start_early) {
  const Grid grid{.blocks = dim3(std::min(params.tiles, launch.device.processors)),
                  .threads = Kernel::kThreads,
                  .shared_bytes = sizeof(Kernel),
                  .starts_early = may_start_early};
  allow_shared_memory<project_heads_hopper<Kernel>>(grid.shared_bytes, launch.device.index);
  gpu::launch(project_heads_hopper<Kernel>, grid, launch.stream, params);
}

// Calls `action` with the value as a type.
void with_bool(bool value, auto action) { value ? action(std::true_type{}) : action(std::false_type{}); }

}  // namespace hopper_projection

bool project_heads_on_hopper(const core::Projection& projection, const core::Launch& launch, bool may_start_early) {
  using namespace hopper_projection;
  const core::HeadWeights& weights = projection.weights;
  const core::Route& route = projection.route;
  const bool is_by_output = weights.output_stride != core::size_of(projection.dtype);
  const std::int64_t row_stride = is_by_output ? weights.output_stride : weights.input_stride;
  const auto from = core::as_one_request(projection.from, route.q_len.quotient(route.tokens), route.q_len.value());
  if (launch.device.compute_capability != 90 || route.expansion.held || projection.results.dtype != projection.dtype ||
      weights.outputs % kBox != 0 || !from || !is_mappable(*from) ||
      !is_mappable({nullptr, 0, row_stride, weights.head_stride})) {
    return false;
  }

  Params params{.projection = projection, .slices = core::ceil_div(weights.inputs, kBox)};
  const auto set_tiles = [&](int side) {
    params.across = core::Divisor(core::ceil_div(weights.outputs, side));
    params.down = core::Divisor(core::ceil_div(route.tokens, side));
    params.tiles = projection.heads * params.down.value() * params.across.value();
  };
  set_tiles(kBox);
  const bool merges = projection.others.own_lse.data != nullptr;
  const bool is_large =
      route.tokens > kBox && params.tiles > launch.device.processors && weights.outputs % (2 * kBox) == 0;
  // A small output projection that waits beside the merge of splits slows that by more than it gains.
  const bool starts_early = may_start_early && (is_large || !merges);
  if (is_large) set_tiles(2 * kBox);
  encode_map(params.tokens, from->data, weights.inputs,
             {{{route.tokens, from->token_stride, kBox}, {projection.heads, from->head_stride}, {}}});
  encode_map(params.weights, const_cast<std::byte*>(weights.data), is_by_output ? weights.inputs : weights.outputs,
             {{{is_by_output ? weights.outputs : weights.inputs, row_stride, kBox},
               {projection.heads, weights.head_stride},
               {}}});
  if (!merges) {
    const core::Rows& out = projection.results.out;  // the call's own, with its tokens evenly spaced
    encode_map(params.results, out.data, weights.outputs,
               {{{route.tokens, out.token_stride, kBox}, {projection.heads, out.head_stride}, {}}});
  }
  with_bool(projection.dtype == core::Dtype::kFloat16, [&](auto is_half) {
    with_bool(is_large, [&](auto large) {
      with_bool(is_by_output, [&](auto by_output) {
        with_bool(merges, [&](auto merging) {
          using Element = std::conditional_t<decltype(is_half)::value, __half, __nv_bfloat16>;
          constexpr int kBoxes = decltype(large)::value ? 2 : 1;
          constexpr Major kMajor = decltype(by_output)::value ? Major::K : Major::MN;
          launch_instance<Projector<Element, kBoxes, kMajor, decltype(merging)::value>>(params, launch, starts_early);
        });
      });
    });
  });
  return true;
}

}  // namespace latentia::gpu

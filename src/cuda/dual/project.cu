// Multiplies each head's rows by that head's matrix, with mma.sync, and merges other parts into the product.
// It serves absorption, expansion and the output projection.
//
// A block takes some tokens and some outputs of one head. Every warp loads and multiplies. Slices of 64 inputs pass
// through a ring of stages, with one __syncthreads for each: after it that slice has arrived, and the stage of the one
// before is free. The sums then leave through the same memory, so that rows are written in whole sectors.
#include <cutlass/arch/memory_sm80.h>

#include <cstdint>
#include <cute/arch/copy_sm75.hpp>

#include "cuda/dual/steps.h"
#include "cuda/launch.cuh"
#include "cuda/matmul/mma/multiply.cuh"
#include "cuda/tile/early_start.cuh"
#include "cuda/tile/elements.cuh"
#include "cuda/tile/l2.cuh"

namespace latentia::gpu {
namespace projection_kernel {

constexpr int kSlice = 64;
constexpr int kValueBytes = 2;
constexpr int kVector = 8;  // values in 16 bytes
constexpr int kRowChunks = kSlice / kVector;
constexpr int kStep = 16;
constexpr int kWarpColumns = 2;

#if defined(__CUDA_ARCH__) && __CUDA_ARCH__ < 800
constexpr mma::Isa kIsa = mma::Isa::kTuring;
#else
constexpr mma::Isa kIsa = mma::Isa::kAmpere;
#endif

struct ProjectionTile {
  int tokens;
  int outputs;
  int warps;
  int stages;
};

struct Large {
  static constexpr ProjectionTile kValue{.tokens = 128, .outputs = 128, .warps = 8, .stages = 3};
};

struct Small {
  static constexpr ProjectionTile kValue{.tokens = 32, .outputs = 64, .warps = 4, .stages = 5};
};

// The object is the block's shared memory. With kByOutput, each output's weights are contiguous.
template <class Tile, class Element, bool kByOutput>
class HeadProjector {
  static constexpr ProjectionTile kTile = Tile::kValue;
  static constexpr int kThreads = kTile.warps * kWarpSize;
  static constexpr int kRowsAtOnce = kThreads / kRowChunks;
  static constexpr int kWarpTokens = kTile.tokens / (kTile.warps / kWarpColumns);
  static constexpr int kWarpOutputs = kTile.outputs / kWarpColumns;
  using Sums = mma::Sums[kWarpTokens / kStep][kWarpOutputs / kVector];

  template <int kRows>
  struct Swizzled {
    uint4 chunks[kRows][kRowChunks];

    __device__ __forceinline__ uint4& chunk(int row, int index) { return chunks[row][index ^ row % kRowChunks]; }
  };

  // Without kByOutput, the weights' rows are the slice's inputs, for each 64 outputs in turn.
  struct Stage {
    Swizzled<kTile.tokens> tokens;
    Swizzled<kTile.outputs> weights;
  };

  struct Place {
    int head;
    int first_token;
    int first_output;
  };

  struct Cell {
    int input;
    int output;
  };

 public:
  __device__ __forceinline__ void run(const core::Projection& projection) {
    const unsigned across = core::ceil_div(projection.weights.outputs, kTile.outputs);
    const unsigned down = core::ceil_div(projection.route.tokens, kTile.tokens);
    const Place place{static_cast<int>(blockIdx.x / across / down),
                      static_cast<int>(blockIdx.x / across % down * kTile.tokens),
                      static_cast<int>(blockIdx.x % across * kTile.outputs)};
    const int slices = core::ceil_div(projection.weights.inputs, kSlice);
    if (place.first_token == 0) prefetch_weights(projection.weights, place, slices);
    wait_for_previous_kernel();
    let_next_kernel_start();  // after the wait, which divide_keys_kernel relies on

    const core::Passage passage = threadIdx.x < kTile.tokens ? find_rows(projection, place) : core::Passage{};
    __syncthreads();
    for (int slice = 0; slice < kTile.stages - 1; ++slice) load(projection.weights, place, slice, slices);
    if (threadIdx.x < kTile.tokens) weigh(projection, place, passage);

    Sums sums = {};
    for (int slice = 0; slice < slices; ++slice) {
      cutlass::arch::cp_async_wait<kTile.stages - 2>();
      __syncthreads();
      load(projection.weights, place, slice + kTile.stages - 1, slices);
      multiply(stages_[slice % kTile.stages], sums);
    }
    __syncthreads();
    set_down(sums);
    __syncthreads();
    write(projection, place);
  }

 private:
  // Of the first weight in a chunk of a stage.
  __device__ __forceinline__ static Cell cell_of(Place place, int slice, int row, int chunk) {
    return {slice * kSlice + (kByOutput ? chunk * kVector : row % kSlice),
            place.first_output + (kByOutput ? row : row / kSlice * kSlice + chunk * kVector)};
  }

  __device__ __forceinline__ static void prefetch_weights(const core::HeadWeights& weights, Place place, int slices) {
    for (int line = threadIdx.x; line < slices * kTile.outputs; line += kThreads) {
      const auto [input, output] = cell_of(place, line / kTile.outputs, line % kTile.outputs, 0);
      if (input < weights.inputs && output < weights.outputs) prefetch_line(weights.at(place.head, input, output));
    }
  }

  // A thread finds its token's rows, so that the loops need no address arithmetic.
  __device__ __forceinline__ core::Passage find_rows(const core::Projection& projection, Place place) {
    const core::Passage passage = projection.route.passage(place.first_token + threadIdx.x);
    const bool is_written = passage.kind != core::Passage::Kind::kSkipped;
    sources_[threadIdx.x] = passage.reads() ? row_at(projection.from, passage.from, place.head) : nullptr;
    targets_[threadIdx.x] = is_written ? row_at(projection.results.out, passage.to, place.head) : nullptr;
    parts_[threadIdx.x] = projection.others.values(passage.to, place.head, 0);  // a skipped token has the first's
    return passage;
  }

  __device__ __forceinline__ void load(const core::HeadWeights& weights, Place place, int slice, int slices) {
    if (slice < slices) {
      Stage& stage = stages_[slice % kTile.stages];
      const auto copy = [&](uint4& to, const std::byte* from, bool exists) {
        cutlass::arch::cp_async_zfill<sizeof(uint4), cutlass::arch::CacheOperation::Global>(&to, from, exists);
      };
      const unsigned thread = late_thread_index();  // so that no address is kept in a register
      const int row = thread / kRowChunks;
      const int chunk = thread % kRowChunks;
      const Cell own = cell_of(place, slice, row, chunk);
      const std::byte* own_weights = weights.at(place.head, own.input, own.output);
#pragma unroll
      for (int first = 0; first < kTile.outputs; first += kRowsAtOnce) {
        const Cell step = cell_of({}, 0, first, 0);
        const std::int64_t offset = kByOutput ? step.output * weights.output_stride
                                              : step.input * weights.input_stride + step.output * kValueBytes;
        copy((&stage.weights.chunk(row, chunk))[first * kRowChunks], own_weights + offset,
             own.input + step.input < weights.inputs && own.output + step.output < weights.outputs);
      }
      const int input = slice * kSlice + chunk * kVector;
#pragma unroll
      for (int first = 0; first < kTile.tokens; first += kRowsAtOnce) {
        const std::byte* from = sources_[first + row];
        copy((&stage.tokens.chunk(row, chunk))[first * kRowChunks], from + input * kValueBytes,
             from != nullptr && input < weights.inputs);
      }
    }
    cutlass::arch::cp_async_fence();
  }

  // A thread works out what its token's product and other parts are multiplied by.
  __device__ __forceinline__ void weigh(const core::Projection& projection, Place place, const core::Passage& passage) {
    const core::OtherParts& others = projection.others;
    float* factors = factors_[threadIdx.x];
    factors[0] = passage.kind == core::Passage::Kind::kLost ? core::kNaN : 1;
    if (!others.own_lse.data || !passage.reads()) return;
    const core::Softmax own = others.own_state(passage, place.head);
    core::Softmax all = own;
    factors[0] = own.peak;
#pragma unroll 4
    for (int part = 0; part < others.count; ++part) {
      const core::Softmax other = others.state(passage, place.head, part);
      factors[1 + part] = other.peak;
      all = core::merge(all, other).state;
    }
    const ResultRow result{projection.results, passage.to.request, passage.to.token, place.head};
    const float factor = result.finish(all, place.first_output == 0);
    for (int part = 0; part <= others.count; ++part) factors[part] = core::decay(factors[part], all.peak) * factor;
  }

  template <bool kTransposes>
  __device__ __forceinline__ static uint4 matrices_at(const uint4& row) {
    using Instruction = std::conditional_t<kTransposes, cute::SM75_U16x8_LDSM_T, cute::SM75_U32x4_LDSM_N>;
    uint4 words;
    Instruction::copy(reinterpret_cast<const cute::uint128_t&>(row), words.x, words.y, words.z, words.w);
    return words;
  }

  __device__ __forceinline__ static int warp_token() { return threadIdx.x / kWarpSize / kWarpColumns * kWarpTokens; }
  __device__ __forceinline__ static int warp_output() { return threadIdx.x / kWarpSize % kWarpColumns * kWarpOutputs; }

  __device__ __forceinline__ static void multiply(Stage& stage, Sums& sums) {
    const int lane = lane_index();
#pragma unroll 2  // all four would spill
    for (int step = 0; step < kSlice / kStep; ++step) {
      uint4 tokens[kWarpTokens / kStep];
#pragma unroll
      for (int i = 0; i < kWarpTokens / kStep; ++i) {
        tokens[i] = matrices_at<false>(stage.tokens.chunk(warp_token() + i * kStep + lane % 16, 2 * step + lane / 16));
      }
#pragma unroll
      for (int j = 0; j < kWarpOutputs / kStep; ++j) {
        const int output = warp_output() + j * kStep;
        const uint4 weights = matrices_at<!kByOutput>(
            kByOutput ? stage.weights.chunk(output + lane / 16 * 8 + lane % 8, 2 * step + lane / 8 % 2)
                      : stage.weights.chunk(output / kSlice * kSlice + step * kStep + lane % 16,
                                            output % kSlice / kVector + lane / 16));
#pragma unroll
        for (int i = 0; i < kWarpTokens / kStep; ++i) {
          mma::add_product<Element, kIsa>(sums[i][2 * j], tokens[i], {weights.x, weights.y});
          mma::add_product<Element, kIsa>(sums[i][2 * j + 1], tokens[i], {weights.z, weights.w});
        }
      }
    }
  }

  __device__ __forceinline__ void set_down(const Sums& sums) {
#pragma unroll
    for (int i = 0; i < kWarpTokens / kStep; ++i) {
#pragma unroll
      for (int j = 0; j < kWarpOutputs / kVector; ++j) {
        const int row = warp_token() + i * kStep + lane_index() / 4;
        const int column = warp_output() + j * kVector + lane_index() % 4 * 2;
        reinterpret_cast<float2&>(products_[row][column]) = {sums[i][j].x, sums[i][j].y};
        reinterpret_cast<float2&>(products_[row + 8][column]) = {sums[i][j].z, sums[i][j].w};
      }
    }
  }

  // A thread takes 8 outputs of several rows, so that it has several loads of each other part in flight.
  __device__ __forceinline__ void write(const core::Projection& projection, Place place) {
    constexpr int kAcross = kTile.outputs / kVector;
    constexpr int kDown = kThreads / kAcross;
    constexpr int kRows = core::smaller(kTile.tokens / kDown, 4);
    const int column = threadIdx.x % kAcross * kVector;
    const int output = place.first_output + column;
    if (output >= projection.weights.outputs) return;
    const core::Results& results = projection.results;
    with_result_type(results.dtype, [&](core::Dtype dtype) {
#pragma unroll 1
      for (int first = threadIdx.x / kAcross; first < kTile.tokens; first += kRows * kDown) {
        Packet<float, kVector> sums[kRows];
#pragma unroll
        for (int i = 0; i < kRows; ++i) {
          sums[i] = reinterpret_cast<const Packet<float, kVector>&>(products_[first + i * kDown][column]);
#pragma unroll
          for (float& value : sums[i].values) value *= factors_[first + i * kDown][0];
        }
#pragma unroll 2
        for (int part = 0; part < projection.others.count; ++part) {
#pragma unroll
          for (int i = 0; i < kRows; ++i) {
            // An empty part may hold anything, and the first is read in its place to save a trip to memory.
            const float factor = factors_[first + i * kDown][1 + part];
            const std::byte* row = parts_[first + i * kDown] + (factor == 0 ? 0 : part) * projection.others.out_stride;
            const auto other = load_floats<kVector>(row, output, dtype);
#pragma unroll
            for (int k = 0; k < kVector; ++k) {
              sums[i].values[k] = fmaf(factor == 0 ? 0 : other.values[k], factor, sums[i].values[k]);
            }
          }
        }
#pragma unroll
        for (int i = 0; i < kRows; ++i) {
          if (std::byte* row = targets_[first + i * kDown]) store_floats(row, output, dtype, sums[i], 1);
        }
      }
    });
  }

  // Makes the dtype a constant, which keeps its branches out of the loops.
  __device__ __forceinline__ static void with_result_type(core::Dtype dtype, auto action) {
    if (dtype == core::Dtype::kFloat32) return action(core::Dtype::kFloat32);
    action(std::is_same_v<Element, __half> ? core::Dtype::kFloat16 : core::Dtype::kBfloat16);
  }

  union {
    Stage stages_[kTile.stages];
    float products_[kTile.tokens][kTile.outputs + kVector];
  };
  const std::byte* sources_[kTile.tokens];
  const std::byte* parts_[kTile.tokens];
  std::byte* targets_[kTile.tokens];
  float factors_[kTile.tokens][1 + core::kMaxChunks];
};

template <class Tile, class Element, bool kByOutput>
__global__ void __launch_bounds__(Tile::kValue.warps* kWarpSize, 2)
    project_heads_kernel(const __grid_constant__ core::Projection projection) {
  extern __shared__ __align__(128) std::byte shared[];
  // The runtime refuses bf16 on Turing.
  if constexpr (kIsa == mma::Isa::kAmpere || std::is_same_v<Element, __half>) {
    reinterpret_cast<HeadProjector<Tile, Element, kByOutput>*>(shared)->run(projection);
  }
}

template <class Tile>
std::int64_t blocks_of(const core::Projection& projection) {
  return std::int64_t{projection.heads} * core::ceil_div(projection.route.tokens, Tile::kValue.tokens) *
         core::ceil_div(projection.weights.outputs, Tile::kValue.outputs);
}

template <class Tile, class Element, bool kByOutput>
void launch_instance(const core::Projection& projection, const core::Launch& launch, bool may_start_early) {
  constexpr auto kKernel = project_heads_kernel<Tile, Element, kByOutput>;
  const Grid grid{.blocks = dim3(blocks_of<Tile>(projection)),
                  .threads = Tile::kValue.warps * kWarpSize,
                  .shared_bytes = sizeof(HeadProjector<Tile, Element, kByOutput>),
                  .starts_early = may_start_early && can_start_early(launch.device)};
  allow_shared_memory<kKernel>(grid.shared_bytes, launch.device.index);
  gpu::launch(kKernel, grid, launch.stream, projection);
}

template <class Element, bool kByOutput>
void launch_best_tile(const core::Projection& projection, const core::Launch& launch, bool may_start_early) {
  static_assert(sizeof(HeadProjector<Small, Element, kByOutput>) <= 64 * 1024, "a Turing block's shared memory");
  const bool is_large =
      projection.route.tokens > Large::kValue.tokens / 2 &&
      4 * blocks_of<Large>(projection) >= 3 * launch.device.processors &&
      static_cast<int>(sizeof(HeadProjector<Large, Element, kByOutput>)) <= launch.device.shared_bytes;
  if (is_large) return launch_instance<Large, Element, kByOutput>(projection, launch, may_start_early);
  launch_instance<Small, Element, kByOutput>(projection, launch, may_start_early);
}

}  // namespace projection_kernel

void project_heads(const core::Projection& projection, const core::Launch& launch, bool may_start_early) {
  using projection_kernel::launch_best_tile;
  const bool is_by_output = projection.weights.output_stride != core::size_of(projection.dtype);
  const auto launch_with = [&]<class Element>(Element) {
    (is_by_output ? launch_best_tile<Element, true> : launch_best_tile<Element, false>)(projection, launch,
                                                                                        may_start_early);
  };
  if (projection.dtype == core::Dtype::kFloat16) return launch_with(__half{});
  launch_with(__nv_bfloat16{});
}

}  // namespace latentia::gpu

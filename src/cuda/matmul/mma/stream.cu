// The kernel for few tokens, which reads weights straight into registers at the speed of memory.
//
// A block takes a few panels and up to 16 tokens. Its warps take turns along the columns, in steps of four 16-byte
// loads a lane, and then add their sums in a fixed order. With few rows, the blocks of a cluster share the columns too.
//
// Nothing is prefetched while the previous kernel runs: loads queue behind prefetches, which costs as much as it saves.
//
// Barriers: one after the first warps have listed the tile's tokens, and one before the sums are added.
#include <bit>
#include <cstdint>

#include "cuda/launch.cuh"
#include "cuda/matmul/mma/cluster_sum.cuh"
#include "cuda/matmul/mma/results.cuh"
#include "cuda/matmul/mma/stream_step.cuh"
#include "cuda/matmul/mma/token_tile.cuh"
#include "cuda/tile/early_start.cuh"

namespace latentia::gpu::mma {
namespace {

constexpr std::size_t kMostScratchBytes = 47 * 1024;  // more would need a call to the driver, and shrink L1

struct Params {
  StreamPlan plan;
  int cluster_bits;
  BlockOrder order;
  Product product;
};

template <class Element, int kShapeIndex>
struct StreamBlock {
  static constexpr StreamShape kShape = kStreamShapes[kShapeIndex];
  static constexpr int kPanels = kShape.panels;
  static constexpr int kTokens = kShape.tokens;
  static constexpr int kDepth = kShape.depth;
  static constexpr int kMostThreads = kShape.most_warps() * kWarpSize;
#if __CUDA_ARCH__ == 750
  static constexpr int kResidentBlocks = 2 / kDepth;  // its instructions need more registers
#else
  static constexpr int kResidentBlocks = 2;
#endif
  using Step = StreamStep<Element, kPanels, kTokens>;
  using WarpSums = typename Step::WarpSums;
  using WarpStash = Stash<kPanels, kTokens>;
  static constexpr Isa kIsa = Step::Operand::kIsa;

  struct Shared {
    ClusterSum cluster_sum;
    // The results need these again, and the mainloop has no registers to keep them in.
    int row_tile;
    RoutedTile tile;
    int pairs[kTokens];
  };

  static std::size_t scratch_bytes(const StreamPlan& plan, int experts) {
    return core::larger((plan.warps + plan.cluster - 1) * sizeof(WarpStash), router_ints(experts) * sizeof(int));
  }

  const Params& params;
  Shared& shared;
  Quad* scratch;  // for routing, and then a stash for each warp and the cluster's inbox
  const Product& product = params.product;
  const core::Q8Weights& weights = product.problem.weights;
  const StreamPlan& plan = params.plan;
  int rank = blockIdx.x & (plan.cluster - 1);
  int tile_index = params.order.token_tile(blockIdx.x >> params.cluster_bits);
  int row_tile = params.order.row_tile(blockIdx.x >> params.cluster_bits);
  int warp = warp_index();
  int first_block = (rank * plan.warps + warp) * Step::kBlocks;
  int stride = plan.cluster * plan.warps * Step::kBlocks;

  __device__ __forceinline__ void run() const {
    if (product.problem.expert_ids) {
      route();
    } else {
      list_plain_tile();
    }
    if (threadIdx.x == 0) shared.row_tile = row_tile;
    __syncthreads();
    const RoutedTile tile{warp_uniform(shared.tile.expert), warp_uniform(shared.tile.count)};
    if (tile.count <= 0) return;
    if (plan.cluster > 1) shared.cluster_sum.open();
    WarpSums sums = {};
    if (tile.is_live(weights.experts)) multiply(tile, sums);
    write(sums);
  }

  __device__ __forceinline__ void list_plain_tile() const {
    if (threadIdx.x < kTokens) shared.pairs[threadIdx.x] = tile_index * kTokens + threadIdx.x;
    if (threadIdx.x == 0) shared.tile = plain_tile<kTokens>(product, tile_index);
  }

  __device__ __forceinline__ void route() const {
    wait_for_previous_kernel();
    RoutedTile tile{};
    if (product.pairs() > kWarpSize) {
      if (warp < kRoutingWarps) {
        tile = route_tile<kTokens, kRoutingWarps * kWarpSize>(product, tile_index, reinterpret_cast<int*>(scratch),
                                                              shared.pairs);
      }
    } else if (warp == 0) {
      tile = route_few_pairs<kTokens>(product, tile_index, shared.pairs);
    }
    if (threadIdx.x == 0) shared.tile = tile;
  }

  __device__ __forceinline__ void multiply(RoutedTile tile, WarpSums& sums) const {
    WeightCursor<kPanels> cursor(weights, tile.expert, row_tile, first_block);
    typename Step::TokenCursors x;
#pragma unroll
    for (int group = 0; group < Step::kGroups; ++group) {
      x[group] = {product, shared.pairs[min(Step::own_token(group), tile.count - 1)], first_block + Step::own_block()};
    }
    const auto load_next = [&](Step& step) {
      step.load(cursor, x, tile.count);
      cursor.advance(stride);
#pragma unroll
      for (auto& group : x) group.advance(stride);
    };
    wait_for_previous_kernel();
    let_next_kernel_start();

    // The first round only loads. Were it written apart, ptxas would be free to load the first step last.
    const int all_blocks = cursor.blocks_left;
    Step steps[kDepth];
    while (true) {
#pragma unroll
      for (int i = 0; i < kDepth; ++i) {
        const int blocks_left = cursor.blocks_left + kDepth * stride;
        if (blocks_left <= 0) return;
        if (blocks_left <= all_blocks) steps[i].add_products(sums, blocks_left);
        load_next(steps[i]);
      }
    }
  }

  // A thread takes four rows of a token.
  __device__ __forceinline__ void write(const WarpSums& sums) const {
    const unsigned thread = late_thread_index();
    const RoutedTile tile = shared.tile;
    auto* stashes = reinterpret_cast<WarpStash*>(scratch);
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) {
#pragma unroll
      for (int group = 0; group < Step::kGroups; ++group) {
        stashes[thread / kWarpSize].put(panel, group, Step::unfolded(sums[panel][group]));
      }
    }
    const int token = thread / WarpStash::kQuads;
    const int quad = thread % WarpStash::kQuads;
    QuadWriter writer{};
    Quad addends{};
    if (token < tile.count && rank == 0) {
      const int row = (shared.row_tile * WarpStash::kQuads + quad) * kQuadRows;
      writer = {product, shared.pairs[token], row};
      addends = load_addends(product.problem, tile, row);
    }
    if (plan.cluster > 1) ClusterSum::wait_until_open();
    __syncthreads();
    if (token >= tile.count) return;

    Quad total{};
#pragma unroll 4
    for (int i = 0; i < plan.warps; ++i) add_quad(total, stashes[i].quads[token][quad]);
    if (plan.cluster > 1)
      shared.cluster_sum.add(total, stashes[plan.warps].quads[0], rank, plan.cluster, tile.count * WarpStash::kQuads);
    if (rank == 0) writer.write(product, total, addends);
  }
};

template <class Block>
__global__ void __launch_bounds__(Block::kMostThreads, Block::kResidentBlocks)
    stream_kernel(const __grid_constant__ Params params) {
#ifdef __CUDA_ARCH__
  if constexpr (__CUDA_ARCH__ >= 10 * static_cast<int>(Block::kIsa)) {
    extern __shared__ Quad scratch[];
    __shared__ typename Block::Shared shared;
    Block{params, shared, scratch}.run();
  }
#endif
}

template <class Block>
void launch_blocks(const Params& params, const core::Launch& launch) {
  const StreamPlan& plan = params.plan;
  const Grid grid{.blocks = dim3(params.order.blocks() * plan.cluster),
                  .threads = plan.warps * kWarpSize,
                  .shared_bytes = Block::scratch_bytes(plan, params.product.problem.weights.experts),
                  .cluster = plan.cluster,
                  .starts_early = can_start_early(launch.device)};
  gpu::launch(stream_kernel<Block>, grid, launch.stream, params);
}

template <int kShapeIndex>
void launch_shape(const Params& params, const core::Launch& launch) {
  const core::Q8Problem& problem = params.product.problem;
  if (problem.int8_activations) return launch_blocks<StreamBlock<Int8, kShapeIndex>>(params, launch);
  if (problem.dtype == core::Dtype::kFloat16) return launch_blocks<StreamBlock<__half, kShapeIndex>>(params, launch);
  launch_blocks<StreamBlock<__nv_bfloat16, kShapeIndex>>(params, launch);
}

}  // namespace

bool stream_can_route(const core::Q8Problem& problem) {
  return router_ints(problem.weights.experts) * sizeof(int) <= kMostScratchBytes;
}

void launch_stream(const Product& product, const StreamPlan& plan, const core::Launch& launch) {
  const core::Q8Problem& problem = product.problem;
  const StreamShape shape = kStreamShapes[plan.shape];
  const Params params{
      .plan = plan,
      .cluster_bits = std::countr_zero(static_cast<unsigned>(plan.cluster)),
      .order = {token_tiles(problem, shape.tokens), core::ceil_div(problem.weights.panels(), shape.panels)},
      .product = product};
  constexpr std::array kLaunches{launch_shape<0>, launch_shape<1>, launch_shape<2>, launch_shape<3>};
  static_assert(kLaunches.size() == kStreamShapes.size());
  kLaunches[plan.shape](params, launch);
}

}  // namespace latentia::gpu::mma

// Adds the tiled kernel's splits in their order. A thread takes four rows of a token, and there are no barriers.
#include <cstdint>

#include "cuda/launch.cuh"
#include "cuda/matmul/mma/results.cuh"
#include "cuda/tile/early_start.cuh"

namespace latentia::gpu::mma {
namespace {

constexpr int kThreads = 128;

struct Params {
  Product product;
  TiledPlan plan;
  core::Divisor token_quads;
  int split_quads;
};

__global__ void __launch_bounds__(kThreads) sum_splits_kernel(const __grid_constant__ Params params) {
  let_next_kernel_start();
  wait_for_previous_kernel();
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= params.split_quads) return;
  const int row = params.token_quads.remainder(index) * kQuadRows;
  const QuadWriter writer(params.product, params.token_quads.quotient(index), row);
  const Quad addends = load_addends(params.product.problem, RoutedTile{}, row);
  const Quad* partials = reinterpret_cast<const Quad*>(params.plan.partials) + index;
  Quad total{};
#pragma unroll 8
  for (int split = 0; split < params.plan.splits; ++split) {
    add_quad(total, partials[std::int64_t{split} * params.split_quads]);
  }
  writer.write(params.product, total, addends);
}

}  // namespace

void sum_splits(const Product& product, const TiledPlan& plan, const core::Launch& launch) {
  const int token_quads = product.problem.weights.panels() * core::kQ8PanelRows / kQuadRows;
  const Params params{.product = product,
                      .plan = plan,
                      .token_quads = core::Divisor(token_quads),
                      .split_quads = product.pairs() * token_quads};
  const Grid grid{.blocks = dim3(core::ceil_div(params.split_quads, kThreads)),
                  .threads = kThreads,
                  .starts_early = can_start_early(launch.device)};
  gpu::launch(sum_splits_kernel, grid, launch.stream, params);
}

}  // namespace latentia::gpu::mma

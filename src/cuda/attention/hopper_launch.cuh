// The instances that one family and sink mode ship, and their launch.
#pragma once

#include <algorithm>

#include "cuda/attention/traits.cuh"
#include "cuda/launch.cuh"

namespace latentia::gpu {

// A source includes the one that its family runs.
template <class Traits>
class HopperAttention;
namespace sliding {
template <class Traits>
class Attention;
}

template <class Traits>
using AttentionBlock = std::conditional_t<Traits::kSlides, sliding::Attention<Traits>, HopperAttention<Traits>>;

template <Family kFamily, int kWidthIndex, class Element, core::SinkMode kMode>
__global__ void __maxnreg__(config_of(kFamily, kWidthIndex).registers_at_launch())
    hopper_attention(const __grid_constant__ AttentionParams params) {
  extern __shared__ __align__(1024) std::byte shared[];
  reinterpret_cast<AttentionBlock<AttentionTraits<kFamily, kWidthIndex, Element, kMode>>*>(shared)->run(params);
}

template <Family kFamily, int kWidthIndex, class Element, core::SinkMode kMode>
void launch_attention_instance(const AttentionParams& params, int blocks, const core::Launch& launch) {
  using Traits = AttentionTraits<kFamily, kWidthIndex, Element, kMode>;
  constexpr std::size_t kSharedBytes = sizeof(AttentionBlock<Traits>);
  static_assert(kSharedBytes <= 227 * 1024, "a Hopper block's shared memory");
  constexpr auto kKernel = hopper_attention<kFamily, kWidthIndex, Element, kMode>;
  // Teams without work fill the other multiprocessors, or the merge kernel's blocks would crowd onto those.
  const int teams = Traits::kSplitsKeys ? std::max(launch.device.processors / blocks, 1) : 1;
  const Grid grid{.blocks = dim3(blocks, teams),
                  .threads = Traits::kConfig.warps() * kWarpSize,
                  .shared_bytes = kSharedBytes,
                  .starts_early = true};
  allow_shared_memory<kKernel>(grid.shared_bytes, launch.device.index);
  gpu::launch(kKernel, grid, launch.stream, params);
}

template <Family kFamily, core::SinkMode kMode, int kWidthIndex = 0>
void launch_from_width(const AttentionParams& params, int width_index, int blocks, const core::Launch& launch) {
  if constexpr (kWidthIndex + 1 < width_count(kFamily)) {
    if (width_index > kWidthIndex) {
      return launch_from_width<kFamily, kMode, kWidthIndex + 1>(params, width_index, blocks, launch);
    }
  }
  if (params.problem.q_dtype == core::Dtype::kFloat16) {
    return launch_attention_instance<kFamily, kWidthIndex, __half, kMode>(params, blocks, launch);
  }
  launch_attention_instance<kFamily, kWidthIndex, __nv_bfloat16, kMode>(params, blocks, launch);
}

template <Family kFamily, core::SinkMode kMode>
void launch_attention(const AttentionParams& params, int width_index, int blocks, const core::Launch& launch) {
  launch_from_width<kFamily, kMode>(params, width_index, blocks, launch);
}

}  // namespace latentia::gpu

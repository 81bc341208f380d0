// The instances of the Hopper kernel that one configuration ships, and their launch.
#pragma once

#include <algorithm>

#include "cuda/launch.cuh"
#include "cuda/mla/hopper_kernel.cuh"

namespace latentia::gpu {

// The object is the block's shared memory.
template <class Config, class Element, int kLatent>
__global__ void __maxnreg__(Config::kValue.registers) hopper_mla(const __grid_constant__ MlaParams params) {
  extern __shared__ __align__(1024) std::byte shared[];
  reinterpret_cast<HopperMla<Config, Element, kLatent>*>(shared)->run(params);
}

template <class Config, class Element, int kLatent>
void launch_instance(const MlaParams& params, const core::Launch& launch) {
  static_assert(sizeof(HopperMla<Config, Element, kLatent>) <= 227 * 1024, "a Hopper block's shared memory");
  constexpr auto kKernel = hopper_mla<Config, Element, kLatent>;
  // Teams without work fill the other multiprocessors, or the merge kernel's blocks would crowd onto those.
  const int team_blocks = params.schedule.unit_rows / Config::kValue.rows;
  const Grid grid{.blocks = dim3(team_blocks, std::max(launch.device.processors / team_blocks, 1)),
                  .threads = kBlockThreads,
                  .shared_bytes = sizeof(HopperMla<Config, Element, kLatent>),
                  .cluster = Config::kValue.cluster,
                  .starts_early = true};
  allow_shared_memory<kKernel>(grid.shared_bytes, launch.device.index);
  gpu::launch(kKernel, grid, launch.stream, params);
}

template <class Config, class Element>
void launch_width(const MlaParams& params, const core::Launch& launch) {
  if (params.problem.cache.latent.width == 512) return launch_instance<Config, Element, 512>(params, launch);
  launch_instance<Config, Element, 256>(params, launch);
}

template <class Config>
void launch_mla(const MlaParams& params, const core::Launch& launch) {
  if (params.problem.cache.dtype == core::Dtype::kFloat16) return launch_width<Config, __half>(params, launch);
  launch_width<Config, __nv_bfloat16>(params, launch);
}

}  // namespace latentia::gpu

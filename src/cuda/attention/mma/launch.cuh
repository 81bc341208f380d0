// The instances of the mma.sync kernel that one sink mode ships, and their launch.
#pragma once

#include "cuda/attention/mma/kernel.cuh"
#include "cuda/device.h"
#include "cuda/launch.cuh"

namespace latentia::gpu::mma_attention {

// With 168, two blocks and one of the merge kernel fit a multiprocessor.
constexpr int most_registers(Config config) {
  if (kCapability < 90 || config.is_wide()) return 255;
  return config.widths.keys == 128 && config.is_fp8 ? 192 : 168;
}

template <int kWidthIndex, class Stored, core::SinkMode kMode>
__global__ void __maxnreg__(most_registers(InstanceTraits<kWidthIndex, Stored, kMode>::kConfig))
    attend(const __grid_constant__ Params params) {
  extern __shared__ __align__(1024) std::byte shared[];
  using Shared = Block<InstanceTraits<kWidthIndex, Stored, kMode>>;
  static_assert(sizeof(Shared) <= kBookBytes);
  if constexpr (kIsTuring && (std::is_same_v<Stored, __nv_bfloat16> || kWidthIndex + 1 == kWidths.size())) {
    __trap();  // bf16 is refused, and the widest does not fit
  } else {
    reinterpret_cast<Shared*>(shared)->run(params);
  }
}

template <int kWidthIndex, class Stored, core::SinkMode kMode>
void launch_instance(const Params& params, const core::Launch& launch) {
  constexpr auto kKernel = attend<kWidthIndex, Stored, kMode>;
  const Grid grid{.blocks = dim3(params.team_blocks, params.schedule.teams),
                  .threads = kWarps * kWarpSize,
                  .shared_bytes = params.shared_bytes,
                  .starts_early = can_start_early(launch.device)};
  // A forced kernel's launch may understate the device.
  allow_shared_memory<kKernel>(device(launch.device.index).shared_bytes, launch.device.index);
  gpu::launch(kKernel, grid, launch.stream, params);
}

template <core::SinkMode kMode, int kWidthIndex = 0>
void launch_from_width(const Params& params, const core::Launch& launch) {
  if constexpr (kWidthIndex + 1 < kWidths.size()) {
    if (params.config.widths != kWidths[kWidthIndex]) return launch_from_width<kMode, kWidthIndex + 1>(params, launch);
  }
  if (params.config.is_fp8) return launch_instance<kWidthIndex, __nv_fp8_e4m3, kMode>(params, launch);
  if (params.problem.q_dtype == core::Dtype::kFloat16) {
    return launch_instance<kWidthIndex, __half, kMode>(params, launch);
  }
  launch_instance<kWidthIndex, __nv_bfloat16, kMode>(params, launch);
}

template <core::SinkMode kMode>
void launch(const Params& params, const core::Launch& launch) {
  launch_from_width<kMode>(params, launch);
}

}  // namespace latentia::gpu::mma_attention

// Programmatic dependent launch, for kernels that are also built for GPUs that lack it.
#pragma once

#include <cuda_runtime.h>

#include "core/kernel.h"

namespace latentia::gpu {

// Later GPUs run PTX for earlier ones, which has no wait.
inline bool can_start_early(const core::Device& device) { return device.compute_capability == 90; }

__device__ __forceinline__ void let_next_kernel_start() {
#if __CUDA_ARCH__ >= 900
  cudaTriggerProgrammaticLaunchCompletion();
#endif
}

__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  cudaGridDependencySynchronize();
#endif
}

}  // namespace latentia::gpu

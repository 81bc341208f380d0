// Launching kernels.
#pragma once

#include <cuda_runtime.h>

#include <atomic>
#include <cstddef>
#include <cstdint>

#include "cuda/check.h"

namespace latentia::gpu {

struct Grid {
  dim3 blocks;
  int threads = 0;
  std::size_t shared_bytes = 0;
  int cluster = 1;  // blocks along x
  // Programmatic dependent launch, from Hopper on: the kernel may start before the previous one ends. It must call
  // cudaGridDependencySynchronize() before it writes to memory, or reads anything that its results depend on.
  bool starts_early = false;
};

// Raises a kernel's limit on shared memory. The driver call is slow, so the first 64 devices make it only once.
template <auto kKernel>
void allow_shared_memory(std::size_t bytes, int device) {
  static std::atomic<std::uint64_t> devices_done;
  const std::uint64_t bit = device < 64 ? std::uint64_t{1} << device : 0;
  if (devices_done & bit) return;
  check(cudaFuncSetAttribute(kKernel, cudaFuncAttributeMaxDynamicSharedMemorySize, static_cast<int>(bytes)),
        "reserving shared memory");
  // The least that fits the kernel could leave no room for a block of the next one.
  check(cudaFuncSetAttribute(kKernel, cudaFuncAttributePreferredSharedMemoryCarveout, cudaSharedmemCarveoutMaxShared),
        "reserving shared memory");
  devices_done |= bit;
}

template <class Params>
void launch(void (*kernel)(Params), const Grid& grid, void* stream, const Params& params) {
  cudaLaunchAttribute attributes[2];
  unsigned count = 0;
  if (grid.starts_early) {
    attributes[count++] = {.id = cudaLaunchAttributeProgrammaticStreamSerialization,
                           .val = {.programmaticStreamSerializationAllowed = 1}};
  }
  if (grid.cluster > 1) {
    attributes[count++] = {.id = cudaLaunchAttributeClusterDimension,
                           .val = {.clusterDim = {static_cast<unsigned>(grid.cluster), 1, 1}}};
  }
  const cudaLaunchConfig_t config{.gridDim = grid.blocks,
                                  .blockDim = dim3(grid.threads),
                                  .dynamicSmemBytes = grid.shared_bytes,
                                  .stream = static_cast<cudaStream_t>(stream),
                                  .attrs = attributes,
                                  .numAttrs = count};
  void* arguments[] = {const_cast<Params*>(&params)};
  check(cudaLaunchKernelExC(&config, reinterpret_cast<const void*>(kernel), arguments), "launching a kernel");
}

}  // namespace latentia::gpu

// A workspace may hold anything, so the queue's counter is zeroed before each call. Unlike a memset, a kernel lets the
// next one start early.
#include "cuda/attention/params.h"
#include "cuda/launch.cuh"

namespace latentia::gpu {
namespace {

__global__ void reset_queue_kernel(unsigned* taken) {
  cudaTriggerProgrammaticLaunchCompletion();
  cudaGridDependencySynchronize();
  *taken = 0;
}

}  // namespace

void reset_queue(unsigned* taken, void* stream) {
  launch(reset_queue_kernel, {.blocks = 1, .threads = 1, .starts_early = true}, stream, taken);
}

}  // namespace latentia::gpu

#include "cuda/backend.h"

namespace latentia::gpu {

std::span<const core::AttentionKernel> attention_kernels() { return {}; }

}  // namespace latentia::gpu

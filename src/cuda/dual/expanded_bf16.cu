#include "cuda/dual/expanded_kernel.cuh"

template void latentia::gpu::launch_expanded<latentia::core::Dtype::kBfloat16>(const ExpandedParams&,
                                                                               const core::Launch&);

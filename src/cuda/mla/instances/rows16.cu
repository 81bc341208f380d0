#include "cuda/mla/hopper_kernel.cuh"

template void latentia::gpu::launch_mla<latentia::gpu::Rows16>(const MlaParams&, const core::Launch&);

#include "cuda/mla/hopper_kernel.cuh"

template void latentia::gpu::launch_mla<latentia::gpu::Rows32>(const MlaParams&, const core::Launch&);

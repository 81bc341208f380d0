#include "cuda/mla/hopper_launch.cuh"

template void latentia::gpu::launch_mla<latentia::gpu::Rows64Paired>(const MlaParams&, const core::Launch&);

#include "cuda/mla/hopper_launch.cuh"

template void latentia::gpu::launch_mla<latentia::gpu::Rows16>(const MlaParams&, const core::Launch&);

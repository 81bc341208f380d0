#include "cuda/mla/hopper_launch.cuh"

template void latentia::gpu::launch_mla_packed<latentia::gpu::Rows32Fp8>(const MlaParams&, const core::Launch&);

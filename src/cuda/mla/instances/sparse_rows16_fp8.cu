#include "cuda/mla/hopper_launch.cuh"

template void latentia::gpu::launch_mla_packed<latentia::gpu::Rows16Fp8>(const SparseMlaParams&, const core::Launch&);

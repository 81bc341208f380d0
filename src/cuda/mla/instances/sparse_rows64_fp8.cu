#include "cuda/mla/hopper_launch.cuh"

template void latentia::gpu::launch_mla_packed<latentia::gpu::Rows64Fp8>(const SparseMlaParams&, const core::Launch&);

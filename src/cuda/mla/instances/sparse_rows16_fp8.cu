#include "cuda/mla/hopper_launch.cuh"

template void latentia::gpu::launch_sparse_mla_fp8<latentia::gpu::Rows16Fp8>(const SparseMlaParams&,
                                                                             const core::Launch&);

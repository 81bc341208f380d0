#include "cuda/mla/hopper_launch.cuh"

template void latentia::gpu::launch_sparse_mla_fp8<latentia::gpu::Rows64Fp8>(const SparseMlaParams&,
                                                                             const core::Launch&);

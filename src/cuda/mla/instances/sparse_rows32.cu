#include "cuda/mla/hopper_launch.cuh"

template void latentia::gpu::launch_sparse_mla<latentia::gpu::Rows32Listed>(const SparseMlaParams&,
                                                                            const core::Launch&);

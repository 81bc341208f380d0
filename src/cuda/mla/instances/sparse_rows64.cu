#include "cuda/mla/hopper_launch.cuh"

template void latentia::gpu::launch_sparse_mla<latentia::gpu::Rows64Listed>(const SparseMlaParams&,
                                                                            const core::Launch&);

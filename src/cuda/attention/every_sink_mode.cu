// Compiled with the tests and never linked: it shows that the modes which a default build leaves out still compile.
#include "cuda/attention/hopper_kernel.cuh"
#include "cuda/attention/hopper_launch.cuh"
#include "cuda/attention/mma/launch.cuh"
#include "cuda/attention/sliding/kernel.cuh"

namespace latentia::gpu {

template <core::SinkMode... kModes>
void launch_each(const AttentionParams& params, const core::Launch& launch) {
  (launch_attention_instance<Family::kFull, 0, __nv_bfloat16, kModes>(params, 1, launch), ...);
  (launch_attention_instance<Family::kWindow, 0, __nv_bfloat16, kModes>(params, 1, launch), ...);
  (launch_attention_instance<Family::kGeneral, 0, __nv_bfloat16, kModes>(params, 1, launch), ...);
  (launch_attention_instance<Family::kDecode, 0, __nv_bfloat16, kModes>(params, 1, launch), ...);
  (launch_attention_instance<Family::kSliding, 0, __nv_bfloat16, kModes>(params, 1, launch), ...);
  (launch_attention_instance<Family::kChunk, 0, __nv_bfloat16, kModes>(params, 1, launch), ...);
}

template void launch_each<core::SinkMode::kTokens, core::SinkMode::kLogits>(const AttentionParams&,
                                                                            const core::Launch&);

template void mma_attention::launch_instance<0, __nv_bfloat16, core::SinkMode::kTokens>(const Params&,
                                                                                        const core::Launch&);
template void mma_attention::launch_instance<0, __nv_bfloat16, core::SinkMode::kLogits>(const Params&,
                                                                                        const core::Launch&);

}  // namespace latentia::gpu

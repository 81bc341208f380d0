"""A vLLM platform that needs none of its compiled extensions.

Only child processes import this, because it sets the environment. LATENTIA_TEST_DEVICE puts their tensors on a GPU.
"""

import os

DEVICE = os.environ.get("LATENTIA_TEST_DEVICE", "cpu")
os.environ |= {
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_OFFLINE": "1",
    "GLOO_SOCKET_IFNAME": "lo",
}
if DEVICE == "cpu":  # vLLM's Triton kernels are then interpreted
    os.environ |= {"CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "1"}

from triton.runtime import interpreter, jit  # noqa: E402
from vllm.platforms.interface import DeviceCapability, Platform, PlatformEnum  # noqa: E402


class BarePlatform(Platform):
    """It accepts a back end as the CUDA platform does."""

    _enum = PlatformEnum.OOT
    device_name = device_type = DEVICE
    dispatch_key = DEVICE.upper()
    dist_backend = "gloo"

    @classmethod
    def get_attn_backend_cls(cls, selected_backend, attn_selector_config, num_heads=None):
        options = attn_selector_config._asdict() | {"device_capability": DeviceCapability(9, 0)}
        reasons = selected_backend.get_class().validate_configuration(**options)
        if DEVICE == "cpu":  # the build may have no GPU kernels
            reasons = [reason for reason in reasons if "compute capability" not in reason]
        if reasons:
            raise ValueError(reasons)
        return selected_backend.get_path()

    @classmethod
    def get_mla_prefill_backend_cls(cls, selector_config):
        from vllm.v1.attention.backends.mla.prefill.cpu_sdpa import CPUSDPAMLAPrefillBackend

        return CPUSDPAMLAPrefillBackend

    @classmethod
    def opaque_attention_op(cls):
        return True

    @classmethod
    def support_hybrid_kv_cache(cls):
        return True

    @classmethod
    def is_pin_memory_available(cls):
        return False


# vLLM reads this attribute of compiled kernels, which interpreted ones lack.
interpreter.InterpretedFunction.constexprs = property(lambda kernel: jit.JITFunction(kernel.fn).constexprs)


def load_under_boolean_mask(builder, pointers, mask, *rest, load=interpreter.InterpreterBuilder.create_masked_load):
    """The interpreter joins a scalar condition and a vector into integers, which its own load then refuses."""
    return load(builder, pointers, interpreter.TensorHandle(mask.data.astype(bool), mask.dtype), *rest)


interpreter.InterpreterBuilder.create_masked_load = load_under_boolean_mask

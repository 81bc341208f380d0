"""A layer hands views to the operators: PyTorch computes nothing on the way, and so copies no cache."""

import pytest
from layers import int32, normal, shuffled_table, torch
from tiny_models import eager_model, enabled_copy
from torch.utils._python_dispatch import TorchDispatchMode

from latentia.compat import flash_attn, flash_mla
from latentia.integrations.transformers._attention import attend
from latentia.integrations.transformers._masks import key_ranges


class Launches(TorchDispatchMode):
    """The names of PyTorch's operations that would launch a kernel on a GPU."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        if not (operation.is_view or "empty" in operation.name()):
            self.names.append(operation.name())
        return operation(*arguments, **options or {})


def launches_of(function, *arguments, **options):
    with torch.no_grad(), Launches() as launches:
        function(*arguments, **options)
    return launches.names


@pytest.mark.parametrize("kv_heads", [1, 2])
def test_flash_mla_dense_decode(kv_heads):
    inputs = normal(2, 1, 4, 576), normal(4, 64, kv_heads, 576), shuffled_table(2, 2), int32([5, 100]), 512
    assert launches_of(flash_mla.flash_mla_with_kvcache, *inputs, *flash_mla.get_mla_metadata()) == []


def test_flash_mla_sparse():
    q, indices = normal(2, 1, 4, 576), int32([[[0, 70]], [[3, -1]]])
    decode = q, torch.zeros(2, 64, 1, 656, dtype=torch.uint8), None, None, 512, *flash_mla.get_mla_metadata()
    assert launches_of(flash_mla.flash_mla_with_kvcache, *decode, is_fp8_kvcache=True, indices=indices) == []
    assert launches_of(flash_mla.flash_mla_sparse_fwd, q[:, 0], normal(128, 1, 576), indices, 0.1) == []


def test_flash_attn():
    q, new, caches = normal(2, 1, 4, 64), normal(2, 2, 1, 2, 64), normal(2, 2, 16, 2, 64)
    assert launches_of(flash_attn.flash_attn_func, q, *caches, causal=True, return_attn_probs=True) == []
    packed = q[:, 0], *caches[:, 0], int32([0, 1, 2]), int32([0, 5, 16]), 1, 11
    assert launches_of(flash_attn.flash_attn_varlen_func, *packed, causal=True) == []
    assert launches_of(flash_attn.flash_attn_with_kvcache, q, *caches, *new, cache_seqlens=int32([3, 15])) == []


def test_only_lengths_that_are_not_a_tensor_take_a_launch():
    q, caches = normal(2, 1, 4, 64), normal(2, 2, 16, 2, 64)
    assert launches_of(flash_attn.flash_attn_with_kvcache, q, *caches, cache_seqlens=3) == ["aten::new_full"]


@pytest.mark.parametrize(
    ("model_type", "q_width", "kv_heads", "kv_widths"),
    [("deepseek_v3", 80, 1, (512, 32)), ("gpt_oss", 32, 2, (32, 32))],
)
def test_transformers_attention(model_type, q_width, kv_heads, kv_widths):
    layer = enabled_copy(eager_model(model_type), dtype=torch.bfloat16).model.layers[0].self_attn
    q, cached = normal(2, 4, 1, q_width), [normal(2, kv_heads, 50, width) for width in kv_widths]
    mask, sinks = key_ranges(2, 50, None, "cpu"), getattr(layer, "sinks", None)
    assert launches_of(attend, layer, q, *cached, mask, layer.scaling, s_aux=sinks) == []

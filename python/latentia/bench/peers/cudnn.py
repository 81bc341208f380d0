"""cuDNN, through PyTorch's scaled_dot_product_attention, which takes neither pages nor lengths nor a window."""

from collections.abc import Iterator

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from latentia.bench.attention import AttentionWorkload
from latentia.bench.machines import Call, Tensor
from latentia.bench.workload import Contender

BACKEND = SDPBackend.CUDNN_ATTENTION


def _attention_forms(work: AttentionWorkload) -> Iterator[Contender]:
    shape = work.shape
    is_causal = shape.causal and work.max_q_len > 1
    is_ragged = shape.page_size or work.has_packed_queries or work.has_packed_keys
    is_plain = not (shape.window or shape.has_sinks or shape.softcap or shape.alibi or shape.kv_dtype == "e4m3")
    if is_ragged or not is_plain or (is_causal and work.max_q_len < work.max_length):  # it aligns masks top left
        return
    options = {"is_causal": is_causal, "scale": shape.scale, "enable_gqa": shape.heads != shape.kv_heads}

    def new_call(_: int) -> Call:
        inputs = [tensor.transpose(1, 2) for tensor in work.new_inputs()]

        def call() -> Tensor:
            with sdpa_kernel(BACKEND):
                return torch.nn.functional.scaled_dot_product_attention(*inputs, **options)

        return call

    yield Contender("scaled_dot_product_attention", new_call, lambda out: out.transpose(1, 2))


FORMS = {"attention": _attention_forms}

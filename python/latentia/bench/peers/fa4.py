"""FlashAttention-4, which has sink logits. It compiles each kernel at its first call, which is the check."""

import functools
from collections.abc import Iterator
from typing import Any

from flash_attn.cute import flash_attn_varlen_func

from latentia.bench.attention import AttentionWorkload
from latentia.bench.machines import Call
from latentia.bench.workload import Contender


def _forms(work: AttentionWorkload) -> Iterator[Contender]:
    shape = work.shape
    if shape.sink_tokens or shape.alibi or shape.kv_dtype == "e4m3":
        return
    options: dict[str, Any] = {
        "softmax_scale": shape.scale,
        "causal": shape.causal,
        "window_size": (shape.window - 1, 0) if shape.window else (None, None),
        "softcap": float(shape.softcap),
        "learnable_sink": work.sink_logits,
        "max_seqlen_q": work.max_q_len,
        "max_seqlen_k": work.max_length,
        "cu_seqlens_q": work.q_offsets if work.has_packed_queries else None,
        "cu_seqlens_k": work.kv_offsets if work.has_packed_keys else None,
        "seqused_k": work.kv_lengths if shape.page_size else None,
    }

    def new_call(_: int) -> Call:
        page_table = None if work.page_table is None else work.machine.copy(work.page_table)
        return functools.partial(flash_attn_varlen_func, *work.new_inputs(), page_table=page_table, **options)

    yield Contender("flash_attn_varlen_func", new_call, lambda results: results[0])


FORMS = {"attention": _forms}

"""FlashAttention-3 as engines call it: the rotary part as query and key, the latent part as `qv` and value."""

import functools
from collections.abc import Iterator

import flash_attn_interface

from latentia.bench.dense import DenseWorkload
from latentia.bench.machines import Call
from latentia.bench.workload import Contender


def _dense_forms(work: DenseWorkload) -> Iterator[Contender]:
    shape = work.shape
    if shape.rope_dim != 64:
        return
    mask = {"causal": True, "window_size": (shape.window - 1, 0) if shape.window else (-1, -1)}
    schedule = flash_attn_interface.get_scheduler_metadata(
        batch_size=shape.batch,
        max_seqlen_q=shape.q_len,
        max_seqlen_k=work.page_table.shape[1] * shape.page_size,
        num_heads_q=shape.heads,
        num_heads_kv=1,
        headdim=shape.rope_dim,
        headdim_v=shape.latent_dim,
        cache_seqlens=work.kv_lengths,
        qkv_dtype=work.q.dtype,
        page_size=shape.page_size,
        **mask,
    )

    def new_call(_: int) -> Call:
        q, pages, page_table = work.new_inputs()
        q_latent, q_rope = (part.contiguous() for part in work.split(q))
        latent, rope = work.split(pages.unsqueeze(2))
        return functools.partial(
            flash_attn_interface.flash_attn_with_kvcache,
            q_rope,
            rope,
            latent,
            qv=q_latent,
            cache_seqlens=work.kv_lengths,
            page_table=page_table,
            softmax_scale=shape.scale,
            scheduler_metadata=schedule,
            **mask,
        )

    yield Contender("flash_attn_with_kvcache", new_call)


FORMS = {"mla": _dense_forms}

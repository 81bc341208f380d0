"""FlashAttention-3 as engines call it, with its own choice of splits."""

import functools
from collections.abc import Iterator
from typing import Any

import flash_attn_interface

from latentia.bench.attention import AttentionWorkload
from latentia.bench.dense import DenseWorkload
from latentia.bench.machines import Call, Tensor
from latentia.bench.shapes import DenseShape, LatentShape
from latentia.bench.workload import Contender, LatentWorkload


def _mask(shape: DenseShape) -> dict[str, Any]:
    return {"causal": shape.causal, "window_size": (shape.window - 1, 0) if shape.window else (-1, -1)}


def mla_schedule(shape: LatentShape, q: Tensor, page_size: int, table: Tensor, lengths: Tensor, **mask: Any) -> Tensor:
    return flash_attn_interface.get_scheduler_metadata(
        batch_size=len(q),
        max_seqlen_q=q.shape[1],
        max_seqlen_k=table.shape[1] * page_size,
        num_heads_q=shape.heads,
        num_heads_kv=1,
        headdim=shape.rope_dim,
        headdim_v=shape.latent_dim,
        cache_seqlens=lengths,
        qkv_dtype=q.dtype,
        page_size=page_size,
        **mask,
    )


def mla_call(work: LatentWorkload, q: Tensor, pages: Tensor, page_table: Tensor, **options: Any) -> Call:
    """The rotary part is its query and key, and the latent part its `qv` and value."""
    q_latent, q_rope = (part.contiguous() for part in work.split(q))
    latent, rope = work.split(pages.unsqueeze(2))
    return functools.partial(
        flash_attn_interface.flash_attn_with_kvcache,
        q_rope,
        rope,
        latent,
        qv=q_latent,
        page_table=page_table,
        softmax_scale=work.shape.scale,
        **options,
    )


def _dense_forms(work: DenseWorkload) -> Iterator[Contender]:
    shape, lengths = work.shape, work.kv_lengths
    if shape.rope_dim != 64:
        return
    mask = _mask(shape)
    schedule = functools.cache(lambda: mla_schedule(shape, work.q, shape.page_size, work.page_table, lengths, **mask))

    def new_call(_: int) -> Call:
        return mla_call(work, *work.new_inputs(), cache_seqlens=lengths, scheduler_metadata=schedule(), **mask)

    yield Contender("flash_attn_with_kvcache", new_call)


def _paged_options(work: AttentionWorkload) -> dict[str, Any]:
    shape, page_table = work.shape, work.page_table
    assert page_table is not None
    q_offsets = work.q_offsets if work.has_packed_queries else None
    schedule = flash_attn_interface.get_scheduler_metadata(
        batch_size=len(page_table),
        max_seqlen_q=work.max_q_len,
        max_seqlen_k=page_table.shape[1] * shape.page_size,
        num_heads_q=shape.heads,
        num_heads_kv=shape.kv_heads,
        headdim=shape.width,
        headdim_v=shape.value_dim,
        cache_seqlens=work.kv_lengths,
        qkv_dtype=work.q.dtype,
        cu_seqlens_q=q_offsets,
        page_size=shape.page_size,
        has_softcap=shape.softcap > 0,
        **_mask(shape),
    )
    packing = {} if q_offsets is None else {"cu_seqlens_q": q_offsets, "max_seqlen_q": work.max_q_len}
    return packing | {"cache_seqlens": work.kv_lengths, "scheduler_metadata": schedule}


def _attention_forms(work: AttentionWorkload) -> Iterator[Contender]:
    shape = work.shape
    if shape.has_sinks or shape.alibi or shape.kv_dtype == "e4m3":  # its e4m3 kernels need e4m3 queries
        return
    name = "flash_attn_func"
    options = _mask(shape) | {"softmax_scale": shape.scale, "softcap": float(shape.softcap), "num_splits": 0}
    if work.page_table is not None:
        name = "flash_attn_with_kvcache"
    elif work.has_packed_queries or work.has_packed_keys:
        name = "flash_attn_varlen_func"
        options |= {"cu_seqlens_q": work.q_offsets, "max_seqlen_q": work.max_q_len}
        options |= {"cu_seqlens_k": work.kv_offsets, "max_seqlen_k": work.max_length}

    paged_options = functools.cache(lambda: _paged_options(work))  # left to the first call, where a refusal is caught

    def new_call(_: int) -> Call:
        inputs = work.new_inputs()
        packed = [tensor.flatten(0, -3) for tensor in inputs] if "cu_seqlens_k" in options else inputs
        paging = {} if work.page_table is None else {"page_table": work.machine.copy(work.page_table)} | paged_options()
        return functools.partial(getattr(flash_attn_interface, name), *packed, **paging, **options)

    yield Contender(name, new_call, lambda out: out.reshape(*work.q.shape[:-1], -1))


FORMS = {"mla": _dense_forms, "attention": _attention_forms}

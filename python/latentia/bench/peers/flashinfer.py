"""FlashInfer, planned once for every buffer set. It compiles each kernel at its first call, which is the check."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import flashinfer
import torch

from latentia.bench.attention import AttentionWorkload
from latentia.bench.dense import DenseWorkload
from latentia.bench.machines import Call, Tensor
from latentia.bench.workload import Contender

WORKSPACE_BYTES = 256 << 20


def _new_workspace(work: DenseWorkload | AttentionWorkload) -> Tensor:
    return torch.zeros(WORKSPACE_BYTES, dtype=torch.uint8, device=work.q.device)


def _page_lists(table: Tensor, lengths: Tensor, page_size: int) -> tuple[Tensor, Tensor]:
    """Where each request's pages start, and the pages of all requests end to end."""
    is_used = torch.arange(table.shape[1], device=table.device) * page_size < lengths[:, None]
    return torch.nn.functional.pad(is_used.sum(1).cumsum(0), (1, 0)).int(), table[is_used]


def _mla_forms(work: DenseWorkload) -> Iterator[Contender]:
    shape = work.shape
    if shape.window:
        return

    @functools.cache
    def planned() -> Any:
        wrapper = flashinfer.mla.BatchMLAPagedAttentionWrapper(_new_workspace(work))
        q_offsets = torch.arange(shape.batch + 1, dtype=torch.int32, device=work.q.device) * shape.q_len
        pages = _page_lists(work.page_table, work.kv_lengths, shape.page_size)
        wrapper.plan(
            metadata=flashinfer.mla.MLAPlanMetadata.csr(q_offsets, *pages, work.kv_lengths),
            num_heads=shape.heads,
            head_dim_ckv=shape.latent_dim,
            head_dim_kpe=shape.rope_dim,
            page_size=shape.page_size,
            causal=shape.q_len > 1,
            sm_scale=shape.scale,
            q_data_type=work.q.dtype,
            kv_data_type=work.q.dtype,
        )
        return wrapper

    def new_call(_: int) -> Call:
        q, pages, _table = work.new_inputs()
        return functools.partial(planned().run, query=q.flatten(0, 1), kv_cache=pages)

    yield Contender("BatchMLAPagedAttentionWrapper", new_call, lambda out: out.unflatten(0, shape.token_shape))


def _plan_options(work: AttentionWorkload) -> dict[str, Any]:
    shape = work.shape
    logits = {"sm_scale": shape.scale, "logits_soft_cap": float(shape.softcap)}
    return logits | {"window_left": shape.window - 1, "q_data_type": work.q.dtype}


def _prefill(work: AttentionWorkload) -> Callable[[int], Call]:
    shape = work.shape

    @functools.cache
    def planned() -> Any:
        wrapper = flashinfer.BatchPrefillWithRaggedKVCacheWrapper(_new_workspace(work))
        sizes = shape.heads, shape.kv_heads, shape.width, shape.value_dim
        wrapper.plan(work.q_offsets, work.kv_offsets, *sizes, causal=shape.causal, **_plan_options(work))
        return wrapper

    return lambda _: functools.partial(planned().run, *(tensor.flatten(0, -3) for tensor in work.new_inputs()))


def _decode(work: AttentionWorkload) -> Callable[[int], Call]:
    shape = work.shape

    @functools.cache
    def planned() -> Any:
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(_new_workspace(work), use_tensor_cores=True)
        pages = _page_lists(work.page_table, work.kv_lengths, shape.page_size)
        last_page_lengths = (work.kv_lengths - 1) % shape.page_size + 1
        sizes = shape.heads, shape.kv_heads, shape.width, shape.page_size
        wrapper.plan(*pages, last_page_lengths, *sizes, **_plan_options(work))
        return wrapper

    def new_call(_: int) -> Call:
        q, k, v = work.new_inputs()
        return functools.partial(planned().run, q.flatten(0, 1), (k, v))

    return new_call


def _xqa(work: AttentionWorkload) -> Callable[[int], Call]:
    workspace = _new_workspace(work)

    def new_call(_: int) -> Call:
        q, k, v = work.new_inputs()
        return functools.partial(
            flashinfer.decode.xqa_batch_decode_with_kv_cache,
            q.flatten(0, 1),
            (k, v),
            workspace,
            work.machine.copy(work.page_table),
            work.kv_lengths,
            work.max_length,
            bmm1_scale=work.shape.scale,
            window_left=work.shape.window - 1,
            sinks=work.sink_logits,
        )

    return new_call


def _attention_forms(work: AttentionWorkload) -> Iterator[Contender]:
    shape = work.shape
    if shape.sink_tokens or shape.alibi or shape.kv_dtype == "e4m3":
        return
    is_paged_decode = shape.page_size > 0 and work.max_q_len == 1 and shape.value_dim == shape.width
    for form, new_calls, serves in (
        ("BatchPrefillWithRaggedKVCacheWrapper", _prefill, not shape.page_size and not shape.sink_logits),
        ("BatchDecodeWithPagedKVCacheWrapper", _decode, is_paged_decode and not shape.sink_logits),
        ("xqa_batch_decode_with_kv_cache", _xqa, is_paged_decode and not shape.softcap),
    ):
        if serves:
            yield Contender(form, new_calls(work), lambda out: out.view(*work.q.shape[:-1], -1))


FORMS = {"mla": _mla_forms, "attention": _attention_forms}

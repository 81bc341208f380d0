"""FlashMLA's dense decode, sparse decode and sparse prefill, with its own choice of splits."""

import functools
from collections.abc import Iterator

import flash_mla
import torch

from latentia.bench.dense import DenseWorkload
from latentia.bench.machines import Call, Tensor
from latentia.bench.shapes import SparseDecodeShape
from latentia.bench.sparse import SparseWorkload
from latentia.bench.workload import Contender

SPARSE_HEADS = 64  # its sparse kernels take 64 heads or 128


def _dense_forms(work: DenseWorkload) -> Iterator[Contender]:
    shape = work.shape
    if (shape.page_size, shape.latent_dim, shape.rope_dim, shape.window) != (64, 512, 64, 0):
        return
    # Recent versions fill the schedule in during the first call, which is the check, and so outside the graph.
    schedule = flash_mla.get_mla_metadata(work.kv_lengths, shape.q_len * shape.heads, 1)

    def new_call(_: int) -> Call:
        q, pages, page_table = work.new_inputs()
        return functools.partial(
            flash_mla.flash_mla_with_kvcache,
            q,
            pages.unsqueeze(2),
            page_table,
            work.kv_lengths,
            shape.latent_dim,
            *schedule,
            softmax_scale=shape.scale,
            causal=True,
        )

    yield Contender("flash_mla_with_kvcache", new_call, lambda results: results[0])


def _padded_inputs(work: SparseWorkload) -> tuple[Tensor, Tensor | None]:
    """The queries and the sink logits of another buffer set."""
    spare = -work.shape.heads % SPARSE_HEADS
    pad = torch.nn.functional.pad
    return pad(work.q, (0, 0, 0, spare)), None if work.sink_logits is None else pad(work.sink_logits, (0, spare))


def _sparse_decode(work: SparseWorkload) -> Contender:
    shape = work.shape
    schedule = flash_mla.get_mla_metadata()
    keys, *extra_keys = (pool.cache.data.unsqueeze(2) for pool in work.pools)

    def new_call(buffer_set: int) -> Call:
        q, sink_logits = _padded_inputs(work)
        indices, *extra_indices = work.lists[buffer_set]
        return functools.partial(
            flash_mla.flash_mla_with_kvcache,
            q,
            keys,
            None,
            None,
            shape.value_dim,
            *schedule,
            softmax_scale=shape.scale,
            is_fp8_kvcache=True,
            indices=indices,
            attn_sink=sink_logits,
            extra_k_cache=next(iter(extra_keys), None),
            extra_indices_in_kvcache=next(iter(extra_indices), None),
        )

    return Contender("flash_mla_with_kvcache", new_call, lambda results: results[0][:, :, : shape.heads])


def _sparse_prefill(work: SparseWorkload) -> Contender:
    shape = work.shape
    keys = work.pools[0].bf16_rows().unsqueeze(1)

    def new_call(buffer_set: int) -> Call:
        q, sink_logits = _padded_inputs(work)
        indices = work.lists[buffer_set][0].view(-1, 1, shape.topk)
        return functools.partial(
            flash_mla.flash_mla_sparse_fwd, q.flatten(0, 1), keys, indices, shape.scale, attn_sink=sink_logits
        )

    def to_out(results: tuple[Tensor, ...]) -> Tensor:
        return results[0][:, : shape.heads].unflatten(0, shape.token_shape)

    return Contender("flash_mla_sparse_fwd", new_call, to_out)


def _sparse_forms(work: SparseWorkload) -> Iterator[Contender]:
    if isinstance(work.shape, SparseDecodeShape) and work.shape.layout in ("fp8_656", "fp8_584"):
        yield _sparse_decode(work)
    elif not work.shape.extra_topk:
        yield _sparse_prefill(work)


FORMS = {"mla": _dense_forms, "sparse_mla": _sparse_forms}

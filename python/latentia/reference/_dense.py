"""Dense attention in latent form, and the merge of partial results."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ._attention import Arithmetic, Array, attend, joined, softmax
from ._tolerance import Expected

Window = int | tuple[int | None, int | None] | None


def own_keys(queries: int, length: int, start: int, align: str) -> Array:
    """The position of the key on which each query sits."""
    return np.arange(queries) + {"top_left": start, "bottom_right": length - queries}[align]


def request_tokens(batch: int, q_offsets: Array | None) -> Sequence[int | slice]:
    """For each request, the index of its tokens in the queries."""
    return range(batch) if q_offsets is None else [slice(begin, end) for begin, end in itertools.pairwise(q_offsets)]


def visible_keys(
    queries: int,
    length: int,
    *,
    start: int = 0,
    causal: bool = True,
    window: Window = None,
    sink_tokens: int = 0,
    align: str = "bottom_right",
) -> Array:
    """The mask of one request, `[queries, length]`: true where the query sees the key at that position."""
    key = np.arange(length)[None, :]
    own = own_keys(queries, length, start, align)[:, None]
    left, right = (window - 1, 0) if isinstance(window, int) else window or (None, None)
    visible = np.ones((queries, length), bool)
    if left is not None and left >= 0:
        visible &= own - key <= left
    if right is not None and right >= 0:
        visible &= key - own <= right
    visible |= key - start < sink_tokens
    visible &= key >= start
    if causal:
        visible &= key <= own
    return visible


def mla(
    q_latent: Array,
    q_rope: Array | None,
    latent_pages: Array,
    rope_pages: Array | None,
    page_table: Array,
    kv_lengths: Array,
    *,
    scale: float,
    causal: bool = True,
    window: Window = None,
    sink_tokens: int = 0,
    sink_logits: Array | None = None,
    lse_includes_sink: bool = True,
    align: str = "bottom_right",
    kv_starts: Array | None = None,
    q_offsets: Array | None = None,
    max_q_len: int | None = None,
    precision: DTypeLike | None = None,
) -> tuple[Array, Array]:
    """What `latentia.mla` computes, as float64 `(out, lse)`. The pages are `[pages, page_size, width]`.

    With `precision`, this is the plain computation in that type: logits, weights and output are each rounded to it.
    """
    arithmetic = Arithmetic(precision)
    if q_rope is None or rope_pages is None:
        q_rope = rope_pages = None
    page_size = latent_pages.shape[1]
    out = np.zeros(q_latent.shape)
    lse = np.full(q_latent.shape[:-1], -np.inf)
    for request, tokens in enumerate(request_tokens(len(kv_lengths), q_offsets)):
        queries = len(q_latent[tokens])
        if max_q_len is not None and queries > max_q_len:
            raise ValueError(f"max_q_len is {max_q_len}, but request {request} has {queries} query tokens")
        visible = visible_keys(
            queries,
            int(kv_lengths[request]),
            start=0 if kv_starts is None else int(kv_starts[request]),
            causal=causal,
            window=window,
            sink_tokens=sink_tokens,
            align=align,
        )
        # Keys that no query sees are never read: they may hold NaN, or have no page.
        positions = np.flatnonzero(visible.any(axis=0))
        slots = page_table[request, positions // page_size], positions % page_size
        keys = arithmetic.widen(joined(latent_pages[slots], None if rope_pages is None else rope_pages[slots]))
        out[tokens], lse[tokens], _ = attend(
            arithmetic,
            joined(q_latent[tokens], None if q_rope is None else q_rope[tokens]),
            keys,
            keys[:, : q_latent.shape[-1]],
            scale=scale,
            sink_logits=sink_logits,
            lse_includes_sink=lse_includes_sink,
            visible=visible[:, None, positions],
        )
    return out, lse


def merge(
    parts: Sequence[tuple[Array, Array]],
    *,
    sink_logits: Array | None = None,
    lse_includes_sink: bool = True,
    precision: DTypeLike | None = None,
) -> tuple[Array, Array]:
    """What `latentia.merge` computes, as float64 `(out, lse)`. A part's row is empty if its LSE is either infinity."""
    arithmetic = Arithmetic(precision)
    outs = np.stack([arithmetic.widen(out) for out, _ in parts], axis=-2)
    lses = np.stack([arithmetic.widen(lse) for _, lse in parts], axis=-1)
    empty = np.isinf(lses)
    weights, lse = softmax(np.where(empty, -np.inf, lses), sink_logits, lse_includes_sink)
    out = (weights[..., None] * np.where(empty[..., None], 0, outs)).sum(axis=-2)
    return arithmetic.round(out).astype(np.float64), lse.astype(np.float64)


def expect_mla(q_latent: Array, *arguments: Any, **options: Any) -> Expected:
    """The result of `mla` for these arguments, with the tolerance of the query's type."""
    plain_out, _ = mla(q_latent, *arguments, **options, precision=q_latent.dtype)
    return Expected(mla(q_latent, *arguments, **options), plain_out, q_latent.dtype)


def expect_merge(parts: Sequence[tuple[Array, Array]], **options: Any) -> Expected:
    """The result of `merge` for these arguments, with the tolerance of the parts' type."""
    precision = parts[0][0].dtype
    plain_out, _ = merge(parts, **options, precision=precision)
    return Expected(merge(parts, **options), plain_out, precision)

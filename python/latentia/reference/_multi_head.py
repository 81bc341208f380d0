"""Multi-head, grouped-query and multi-query attention."""

from __future__ import annotations

import functools
from dataclasses import KW_ONLY, dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from ._attention import Arithmetic, Array, attend
from ._dense import Window, own_keys, request_tokens, visible_keys
from ._dropout import dropout_keeps
from ._formats import Scale, code_values
from ._tolerance import Expected

# Query tokens are taken this many at a time, which bounds the logits in memory and skips most hidden keys.
_TOKENS_AT_ONCE = 64


@dataclass
class _Problem:
    """The arguments of `latentia.attention` that decide its result."""

    q: Array
    k: Array
    v: Array
    _: KW_ONLY
    scale: float | None = None
    causal: bool = False
    align: str = "bottom_right"
    window: Window = None
    sink_tokens: int = 0
    sink_logits: Array | None = None
    lse_includes_sink: bool = True
    page_table: Array | None = None
    kv_lengths: Array | None = None
    kv_starts: Array | None = None
    kv_offsets: Array | None = None
    q_offsets: Array | None = None
    softcap: float | None = None
    alibi_slopes: Array | None = None
    bias: Array | None = None
    dropout: float = 0.0
    dropout_seed: int | None = None
    dropout_offset: int = 0
    k_scale: Scale = None
    v_scale: Scale = None

    def __post_init__(self) -> None:
        self.batch = len(self.q) if self.q_offsets is None else len(self.q_offsets) - 1
        self.heads, self.kv_heads = self.q.shape[-2], self.k.shape[-2]

    def solve(self, precision: DTypeLike | None) -> tuple[Array, Array]:
        out = np.zeros((*self.q.shape[:-1], self.v.shape[-1]))
        lse = np.full(self.q.shape[:-1], -np.inf)
        for request, tokens in enumerate(request_tokens(self.batch, self.q_offsets)):
            self._solve_request(Arithmetic(precision), request, tokens, out[tokens], lse[tokens])
        return out, lse

    def _solve_request(self, arithmetic: Arithmetic, request: int, index: int | slice, out: Array, lse: Array) -> None:
        queries, length = self.q[index], self._length(request)
        start = 0 if self.kv_starts is None else int(self.kv_starts[request])
        mask: dict[str, Any] = {"causal": self.causal, "window": self.window, "sink_tokens": self.sink_tokens}
        visible = visible_keys(len(queries), length, start=start, align=self.align, **mask)
        own = own_keys(len(queries), length, start, self.align)
        # Keys that no query sees are never read: they may hold NaN, or have no page.
        live = np.flatnonzero(visible.any(axis=0))
        keys = arithmetic.widen(self._rows(self.k, self.k_scale, request, live))
        values = arithmetic.widen(self._rows(self.v, self.v_scale, request, live))
        sinks = None if self.sink_logits is None else self.sink_logits.reshape(self.kv_heads, 1, -1)
        bias = self._bias(index)

        for first in range(0, len(queries), _TOKENS_AT_ONCE):
            tokens = np.arange(first, min(first + _TOKENS_AT_ONCE, len(queries)))
            seen = visible[tokens[:, None], live].any(axis=0)
            positions = live[seen]
            places = tokens[:, None], positions
            rows = slice(None) if seen.all() else seen
            grouped_out, grouped_lse, _ = attend(
                arithmetic,
                self._grouped(queries[tokens]),
                keys[:, rows],
                values[:, rows],
                scale=self.q.shape[-1] ** -0.5 if self.scale is None else self.scale,
                sink_logits=sinks,
                lse_includes_sink=self.lse_includes_sink,
                visible=visible[places][:, None],
                change_logits=functools.partial(self._changed, request, own, bias, places),
                weight_gains=self._dropout_gains(request, tokens, positions),
            )
            out[tokens] = grouped_out.swapaxes(0, 1).reshape(len(tokens), *out.shape[1:])
            lse[tokens] = grouped_lse.swapaxes(0, 1).reshape(len(tokens), self.heads)

    def _grouped(self, rows: Array) -> Array:
        """`[tokens, heads, n]` as `[KV heads, tokens, heads of one, n]`."""
        return rows.reshape(len(rows), self.kv_heads, self.heads // self.kv_heads, rows.shape[-1]).swapaxes(0, 1)

    def _length(self, request: int) -> int:
        if self.kv_lengths is not None:
            return int(self.kv_lengths[request])
        if self.kv_offsets is not None:
            return int(self.kv_offsets[request + 1] - self.kv_offsets[request])
        return int(self.k.shape[1])

    def _rows(self, stored: Array, scale: Scale, request: int, positions: Array) -> Array:
        """What a request's keys or values are at these positions, as `[KV heads, positions, width]`."""
        if self.page_table is not None:
            rows: Array = stored[self.page_table[request, positions // stored.shape[1]], positions % stored.shape[1]]
        elif self.kv_offsets is not None:
            rows = stored[self.kv_offsets[request] + positions]
        else:
            rows = stored[request, positions]
        if stored.itemsize == 1:
            rows = code_values(rows) * self._per_head(1 if scale is None else scale, request, self.kv_heads)[:, None]
        return rows.swapaxes(0, 1)

    def _per_head(self, values: float | Array, request: int, heads: int) -> Array:
        array = np.asarray(values, np.float64)
        row: Array = np.broadcast_to(array.item() if array.size == 1 else array, (self.batch, heads))[request]
        return row

    def _bias(self, index: int | slice) -> Array | None:
        """One request's, as `[heads, tokens, positions]`."""
        if self.bias is None:
            return None
        *batch, tokens, heads, _ = self.q.shape
        bias = np.broadcast_to(self.bias, (*batch, heads, tokens, self.bias.shape[-1]))
        return bias[index] if batch else bias[:, index]

    def _changed(
        self, request: int, own: Array, bias: Array | None, places: tuple[Array, Array], logits: Array
    ) -> Array:
        tokens, positions = places
        if self.softcap is not None:
            logits = self.softcap * np.tanh(logits / self.softcap)
        if self.alibi_slopes is not None:
            slopes = self._per_head(self.alibi_slopes, request, self.heads)
            logits -= self._grouped(slopes[:, None] * np.abs(own[tokens] - positions)[:, None])
        if bias is not None:
            logits += self._grouped(bias[:, tokens, positions].swapaxes(0, 1).astype(logits.dtype))
        return logits

    def _dropout_gains(self, request: int, tokens: Array, positions: Array) -> Array | None:
        if not self.dropout:
            return None
        if self.dropout_seed is None:
            raise ValueError(f"dropout is {self.dropout}, which needs a dropout_seed")
        draw = self.dropout, self.dropout_seed, self.dropout_offset
        keeps = dropout_keeps(*draw, request=request, heads=self.heads, tokens=tokens, positions=positions)
        return self._grouped(keeps / (1 - self.dropout))


def attention(
    q: Array, k: Array, v: Array, *, precision: DTypeLike | None = None, **options: Any
) -> tuple[Array, Array]:
    """What `latentia.attention` computes, as float64 `(out, lse)`.

    The options are those of `latentia.attention` from `scale` to `v_scale`, without `max_q_len`. A token outside every
    request has output 0 and an LSE of -inf. With `precision`, this is the plain computation in that type: logits,
    weights and output are each rounded to it.
    """
    return _Problem(q, k, v, **options).solve(precision)


def expect_attention(q: Array, k: Array, v: Array, **options: Any) -> Expected:
    """The result of `attention` for these arguments, with the tolerance of the query's type."""
    problem = _Problem(q, k, v, **options)
    plain_out, _ = problem.solve(q.dtype)
    return Expected(problem.solve(None), plain_out, q.dtype)

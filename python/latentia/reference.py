"""Naive float64 answers in NumPy, and the rule that says how far a kernel may be from them.

Everything here follows from the definitions and uses nothing else of the library, so it cannot share its faults.

    expected = reference.expect_mla(q_latent, q_rope, latent_pages, rope_pages, page_table, kv_lengths, scale=scale)
    expected.check(out, lse)
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np
from numpy.typing import DTypeLike, NDArray

__all__ = ["Comparison", "Expected", "expect_merge", "expect_mla", "merge", "mla", "visible_keys"]

Array = NDArray[Any]
Window = int | tuple[int | None, int | None] | None

# A plain computation of a few rows can be exact by luck. It is never credited with less than fp32's usual noise.
_LEAST_PLAIN_ERROR = 2.0**-19
# The LSE is fp32 whatever the inputs are. These cover its dot products, and the steps that scale with its size.
_LSE_ABSOLUTE_ERROR = 2.0**-15
_LSE_RELATIVE_ERROR = 2.0**-19


@dataclass(frozen=True)
class _Arithmetic:
    """Float64 throughout, or a framework's way with a narrow type: compute each step in fp32, then round it."""

    precision: DTypeLike | None

    def widen(self, values: Array) -> Array:
        return np.asarray(values).astype(np.float64 if self.precision is None else np.float32, copy=False)

    def round(self, values: Array) -> Array:
        return values if self.precision is None else self.widen(values.astype(self.precision))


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
    own = np.arange(queries)[:, None] + {"top_left": start, "bottom_right": length - queries}[align]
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


def _softmax(logits: Array, sink_logits: Array | None, lse_includes_sink: bool) -> tuple[Array, Array]:
    """The weights and the LSE of `logits[..., heads, keys]`, in which -inf marks a key that does not count."""
    peak = logits.max(axis=-1, keepdims=True, initial=-np.inf)
    peak[np.isinf(peak)] = 0
    with np.errstate(divide="ignore"):
        lse = peak[..., 0] + np.log(np.exp(logits - peak).sum(axis=-1))
    total = lse if sink_logits is None else np.logaddexp(lse, np.asarray(sink_logits).astype(lse.dtype))
    weights = np.exp(logits - np.where(np.isneginf(total), 0, total)[..., None])
    return weights, total if lse_includes_sink else lse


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
    arithmetic = _Arithmetic(precision)
    page_size = latent_pages.shape[1]
    out = np.zeros(q_latent.shape)
    lse = np.full(q_latent.shape[:-1], -np.inf)
    requests: Sequence[int | slice] = range(len(kv_lengths))
    if q_offsets is not None:
        requests = [slice(begin, end) for begin, end in itertools.pairwise(q_offsets)]

    for request, tokens in enumerate(requests):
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
        latent = arithmetic.widen(latent_pages[slots])
        products = _product(arithmetic.widen(q_latent[tokens]), latent.T)
        if q_rope is not None and rope_pages is not None:
            products += _product(arithmetic.widen(q_rope[tokens]), arithmetic.widen(rope_pages[slots]).T)
        logits = np.where(visible[:, None, positions], arithmetic.round(products * float(scale)), -np.inf)
        weights, lse[tokens] = _softmax(logits, sink_logits, lse_includes_sink)
        out[tokens] = arithmetic.round(_product(arithmetic.round(weights), latent))
    return out, lse


def _product(rows: Array, matrix: Array) -> Array:
    """`rows[tokens, heads, k] @ matrix[k, n]` as one matrix product, which is far quicker than one per token."""
    return np.tensordot(rows, matrix, axes=1)


def merge(
    parts: Sequence[tuple[Array, Array]],
    *,
    sink_logits: Array | None = None,
    lse_includes_sink: bool = True,
    precision: DTypeLike | None = None,
) -> tuple[Array, Array]:
    """What `latentia.merge` computes, as float64 `(out, lse)`. A part's row is empty if its LSE is either infinity."""
    arithmetic = _Arithmetic(precision)
    outs = np.stack([arithmetic.widen(out) for out, _ in parts], axis=-2)
    lses = np.stack([arithmetic.widen(lse) for _, lse in parts], axis=-1)
    empty = np.isinf(lses)
    weights, lse = _softmax(np.where(empty, -np.inf, lses), sink_logits, lse_includes_sink)
    out = (weights[..., None] * np.where(empty[..., None], 0, outs)).sum(axis=-2)
    return arithmetic.round(out).astype(np.float64), lse.astype(np.float64)


@dataclass(frozen=True)
class Comparison:
    """The largest errors of a result, and their limits. A NaN in the result makes the error NaN, which fails."""

    out_error: float  # as a share of the largest exact value in the row
    out_limit: float
    lse_error: float
    lse_limit: float

    @property
    def passed(self) -> bool:
        return self.out_error <= self.out_limit and self.lse_error <= self.lse_limit

    def __str__(self) -> str:
        return (
            f"output error {self.out_error:.1e} (limit {self.out_limit:.1e}), "
            f"LSE error {self.lse_error:.1e} (limit {self.lse_limit:.1e})"
        )


class Expected:
    """An exact result, and the tolerance round it.

    The output's error may be twice that of the plain computation in the inputs' precision, plus one rounding to the
    output's type. Errors are measured against each row's largest value, because the average of a long context is so
    small that any absolute bound would pass it. The LSE has to be right to fp32 accuracy.
    """

    def __init__(self, exact: tuple[Array, Array], plain_out: Array, precision: DTypeLike) -> None:
        self.out, self.lse = exact
        self._row_sizes = np.abs(self.out).max(axis=-1, initial=float(_limits(precision).smallest_normal))
        self._plain_error = max(self._out_error(plain_out), _LEAST_PLAIN_ERROR)

    def compare(self, out: Array, lse: Array) -> Comparison:
        """Measures a result. `out` must still have the type that the kernel wrote, which sets the rounding allowed."""
        if (out.shape, lse.shape) != (self.out.shape, self.lse.shape):
            raise ValueError(f"out and lse are {out.shape} and {lse.shape}, not {self.out.shape} and {self.lse.shape}")
        differs = lse != self.lse  # equal infinities have no difference to take
        largest_lse = float(np.abs(self.lse[np.isfinite(self.lse)]).max(initial=0))
        return Comparison(
            out_error=self._out_error(out),
            out_limit=2 * self._plain_error + float(_limits(out.dtype).eps) / 2,
            lse_error=float(np.abs(lse[differs] - self.lse[differs]).max(initial=0)),
            lse_limit=_LSE_ABSOLUTE_ERROR + _LSE_RELATIVE_ERROR * largest_lse,
        )

    def check(self, out: Array, lse: Array) -> Comparison:
        """Like `compare`, but raises AssertionError if the result is out of tolerance."""
        comparison = self.compare(out, lse)
        if not comparison.passed:
            raise AssertionError(f"the result differs from the float64 reference: {comparison}")
        return comparison

    def _out_error(self, out: Array) -> float:
        row_errors = np.abs(out.astype(np.float64) - self.out).max(axis=-1, initial=0)
        return float((row_errors / self._row_sizes).max(initial=0))


def _limits(dtype: DTypeLike) -> Any:
    return ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]


def expect_mla(q_latent: Array, *arguments: Any, **options: Any) -> Expected:
    """The result of `mla` for these arguments, with the tolerance of the query's type."""
    plain_out, _ = mla(q_latent, *arguments, **options, precision=q_latent.dtype)
    return Expected(mla(q_latent, *arguments, **options), plain_out, q_latent.dtype)


def expect_merge(parts: Sequence[tuple[Array, Array]], **options: Any) -> Expected:
    """The result of `merge` for these arguments, with the tolerance of the parts' type."""
    precision = parts[0][0].dtype
    plain_out, _ = merge(parts, **options, precision=precision)
    return Expected(merge(parts, **options), plain_out, precision)

"""Joins the results of attention over disjoint sets of keys."""

import math
from collections.abc import Iterable
from typing import Any

from latentia._call import open_call, result_dtype
from latentia._frameworks import Tensor


def merge(
    parts: Iterable[tuple[Tensor, Tensor]],
    *,
    sink_logits: Tensor = None,
    lse_includes_sink: bool = True,
    empty_lse: float = -math.inf,
    out: Tensor = None,
    lse: Tensor = None,
    out_dtype: Any = None,
    stream: Any = None,
) -> tuple[Tensor, Tensor]:
    """Returns the `(out, lse)` of attention over all the keys of 1 to 32 `(out, lse)` parts.

    Give a sink logit either to one part or to `merge`. `out` and `lse` may be those of a part. fp32 parts may be
    merged into a 16-bit `out`.
    """
    pairs = _checked_pairs(parts)
    with open_call("parts[0].out", pairs[0][0], stream) as call:
        inputs = [
            call.read(f"parts[{index}].{field}", tensor)
            for index, pair in enumerate(pairs)
            for field, tensor in zip(("out", "lse"), pair, strict=True)
        ]
        shape = tuple(inputs[0].shape)
        dtype = result_dtype(inputs[0], call.read("out", out), out_dtype, may_narrow=True)
        out, native_out = call.result("out", out, shape, dtype)
        lse, native_lse = call.result("lse", lse, shape[:-1], "float32")
        sinks = call.read("sink_logits", sink_logits)
        call.library.merge(native_out, native_lse, empty_lse, sinks, lse_includes_sink, call.stream, *inputs)
    return out, lse


def _checked_pairs(parts: Iterable[tuple[Tensor, Tensor]]) -> list[tuple[Tensor, Tensor]]:
    if not isinstance(parts, Iterable):
        raise TypeError(f"parts is of type {type(parts).__name__}; it must be a sequence of (out, lse) pairs")
    pairs = list(parts)
    if not pairs:
        raise ValueError("parts is empty; it must hold at least one (out, lse) pair")
    for index, pair in enumerate(pairs):
        if not isinstance(pair, (tuple, list)) or len(pair) != 2:
            raise TypeError(f"parts[{index}] is of type {type(pair).__name__}; it must be an (out, lse) pair")
    return pairs

"""Sparse lists for PyTorch: gathers the selected tokens from the pools in place, and dequantises them."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from numpy.typing import NDArray
from torch import Tensor

from latentia.bench.pool import SCALE_BYTES_656, Pool
from latentia.bench.shapes import DTYPES
from latentia.bench.sparse import SparseWorkload

_E4M3_OVER_FP16 = 256  # the same exponent and mantissa bits are worth this much more in e4m3


def as_torch(array: NDArray[Any]) -> Tensor:
    """A view. PyTorch cannot take bf16 from NumPy, so that crosses as integers."""
    is_bf16 = array.dtype == DTYPES["bf16"]
    return torch.from_numpy(array.view("int16")).view(torch.bfloat16) if is_bf16 else torch.from_numpy(array)


class _Rows:
    """Copies rows of [pages, page_size, width] with `index_select`, which is far quicker than indexing two axes."""

    def __init__(self, pages: NDArray[Any], most: int) -> None:
        source = as_torch(pages)
        count, self._page_size, width = source.shape
        unit = math.gcd(*source.stride()[:2])
        self._page_step, self._row_step = (stride // unit for stride in source.stride()[:2])
        last = (count - 1) * self._page_step + (self._page_size - 1) * self._row_step
        self._table = source.as_strided((last + 1, width), (unit, 1))
        self._selected = source.new_empty(most, width)

    def select(self, slots: Tensor, out: Tensor | None = None) -> Tensor:
        """From slots [tokens, topk] to rows [tokens, topk, width]."""
        rows = slots.flatten()
        if (self._page_step, self._row_step) != (self._page_size, 1):
            rows = rows.long()
            rows = rows // self._page_size * self._page_step + rows % self._page_size * self._row_step
        out = self._selected[: len(rows)] if out is None else out.flatten(0, 1)
        return torch.index_select(self._table, 0, rows, out=out).unflatten(0, slots.shape)


class _Reader:
    """One pool's tokens as keys. Its scratch is made once, since fresh memory would cost page faults in every call."""

    def __init__(self, pool: Pool, step: int, topk: int) -> None:
        self._cache = pool.cache
        self._rows = _Rows(pool.rows, step * topk)
        self._scales = None if pool.scales is None else _Rows(pool.scales, step * topk)
        self._bits = torch.empty(step, topk, pool.cache.latent_dim, dtype=torch.int16)
        self._values = torch.empty_like(self._bits, dtype=torch.float32)

    def read(self, slots: Tensor, keys: Tensor) -> None:
        if self._cache.format != "bf16":
            self._dequantise(self._rows.select(slots), slots, keys)
        elif keys.dtype == torch.bfloat16 and keys.is_contiguous():
            self._rows.select(slots, out=keys)
        else:
            keys.copy_(self._rows.select(slots))

    def _dequantise(self, rows: Tensor, slots: Tensor, keys: Tensor) -> None:
        latent, rope = keys.tensor_split([self._cache.latent_dim], dim=-1)
        # PyTorch's cast from e4m3 is scalar code. Moving the bits into an fp16 is vectorised, and exact but for NaN.
        bits = self._bits[: len(keys)].copy_(rows[..., : latent.shape[-1]].view(torch.int8))
        halves = bits.bitwise_left_shift_(7).bitwise_and_(~0x4000).view(torch.float16)
        values = latent if keys.dtype == torch.float32 else self._values[: len(keys)]
        scales = self._scales_of(rows, slots) * _E4M3_OVER_FP16
        values.copy_(halves).unflatten(-1, (scales.shape[-1], -1)).mul_(scales[..., None])
        latent.copy_(values)  # which does nothing if they are one tensor
        rope.copy_(rows[..., -2 * rope.shape[-1] :].view(torch.bfloat16))

    def _scales_of(self, rows: Tensor, slots: Tensor) -> Tensor:
        if self._cache.format == "fp8_656":
            return rows[..., SCALE_BYTES_656].view(torch.float32)
        if self._scales is None:
            return as_torch(self._cache.scale)
        scales = self._scales.select(slots)
        if self._cache.format == "fp8_584":  # fp32's exponents, and a spare byte
            return (scales[..., :-1].int() << 23).view(torch.float32)
        return scales


class Gather:
    """The keys of up to `step` query tokens at a time. A sink logit is one more key, of zeros, masked by that logit."""

    def __init__(self, work: SparseWorkload, dtype: torch.dtype, step: int) -> None:
        shape = work.shape
        self.dtype, self.step = dtype, step
        sizes = [indices.shape[-1] for indices in work.lists[0]]
        self._readers = [_Reader(pool, step, topk) for pool, topk in zip(work.pools, sizes, strict=True)]
        self._keys = torch.zeros(step, sum(sizes) + shape.has_sink_logits, shape.width, dtype=dtype)
        self.mask: Tensor | None = None
        if work.sink_logits is not None:
            self.mask = torch.zeros(shape.heads, sum(sizes) + 1, dtype=dtype)
            self.mask[:, -1] = as_torch(work.sink_logits)

    def keys(self, lists: Sequence[Tensor]) -> Tensor:
        """From each pool's slots [tokens, topk] to [tokens, keys, width], which the next call overwrites."""
        keys = self._keys[: len(lists[0])]
        start = 0
        for reader, slots in zip(self._readers, lists, strict=True):
            reader.read(slots, keys[:, start : start + slots.shape[1]])
            start += slots.shape[1]
        return keys

"""A cache of unit normal tokens for lists to choose from, and its bytes as the reference and the peers read them."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

import latentia as lt
from latentia import reference
from latentia.bench.dense import E4M3_SCALE
from latentia.bench.machines import Machine, Tensor
from latentia.bench.shapes import SparseShape

# Drawing every token would take a CPU many seconds, so they repeat. With a prime period, no lost address bit hides.
DISTINCT_TOKENS = 32749
ROW_BYTES_584 = 576
SCALE_BYTES_656 = slice(512, 528)


class Pool:
    def __init__(self, shape: SparseShape, machine: Machine, page_size: int) -> None:
        self._shape, self._machine = shape, machine
        pages = math.ceil(shape.pool_slots / page_size)
        slots = pages * page_size
        tokens = machine.normal((min(slots, DISTINCT_TOKENS), shape.width), shape.dtype)
        has_one_scale = shape.layout == "fp8_640" and not shape.scale_block
        self.cache = lt.LatentCache.empty(
            pages,
            page_size,
            shape.layout,
            like=tokens,
            scale=machine.upload(np.array([E4M3_SCALE], np.float32)) if has_one_scale else None,
            scale_block=shape.scale_block or None,
        )
        for start in range(0, slots, len(tokens)):
            rows = tokens[: slots - start]
            destinations = machine.upload(np.arange(start, start + len(rows)))
            self.cache.append(rows[:, : shape.latent_dim], rows[:, shape.latent_dim :], destinations)
        if shape.scales == "arbitrary":
            self._perturb_scales()

        # Views of [pages, page_size, ...]: each token's row, and its scales where they lie apart from the row.
        self.rows: Tensor = self.cache.data
        self.scales: Tensor | None = self.cache.scale if shape.scale_block else None
        if shape.layout == "fp8_584":
            page_bytes, end = self.cache.data.reshape(pages, -1), page_size * ROW_BYTES_584
            self.rows = page_bytes[:, :end].reshape(pages, page_size, -1)
            self.scales = page_bytes[:, end:].reshape(pages, page_size, -1)

    def _perturb_scales(self) -> None:
        """`append` chooses powers of two, so other scales have to be written over them."""
        scales = self.cache.data[..., SCALE_BYTES_656] if self.cache.format == "fp8_656" else self.cache.scale
        float32 = self._machine.nans((), "fp32").dtype  # NumPy's or PyTorch's
        scales = scales.view(float32)
        scales *= 1 + self._machine.normal(tuple(scales.shape), "fp32") / 16

    def bf16_rows(self) -> Tensor:
        """[slots, width], for a peer that reads no FP8."""
        pages, page_size, width = self.cache.data.shape
        if self.cache.format == "bf16":
            return self.cache.data.reshape(-1, width)
        rows = self._machine.nans((pages * page_size, self._shape.width), "bf16")
        parts = rows[:, : self._shape.latent_dim], rows[:, self._shape.latent_dim :]
        self.cache.gather(self._machine.upload(np.arange(len(rows))), out=parts)
        return rows

    def excerpt(self, slots: NDArray[Any]) -> reference.Cache:
        """A cache on the host whose slot i is the pool's `slots[i]`. Nothing else leaves the device."""
        machine, layout = self._machine, self.cache.format
        places = tuple(map(machine.upload, np.divmod(slots.astype(np.int64)[:, None], self.cache.page_size)))
        rows = machine.download(self.rows[places])
        if self.scales is None:
            scale = None if self.cache.scale is None else machine.download(self.cache.scale)
            return reference.Cache(rows, None if layout == "bf16" else layout, scale)
        scales = machine.download(self.scales[places])
        if layout == "fp8_584":  # a page of one token is its row, then its scales
            return reference.Cache(np.concatenate([rows, scales], axis=-1), layout)
        return reference.Cache(rows, layout, scales)

"""What each kind of case computes, and the sizes that follow. A shape's fields are the keys of its line."""

import math
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

import ml_dtypes
import numpy as np

DTYPES: dict[str, np.dtype[Any]] = {
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "fp16": np.dtype(np.float16),
    "fp32": np.dtype(np.float32),
}
TOKEN_BYTES = {"bf16": 1152, "fp8_656": 656, "fp8_584": 584, "fp8_640": 640}  # by layout


class CaseError(ValueError):
    """A case file that cannot be used."""


class Shape(ABC):
    """Queries of [batch, q_len, heads, width], and the keys that they attend to."""

    operator: ClassVar[str]  # as `latentia.kernels` names it
    heads: int
    batch: int
    q_len: int
    dtype: str  # of the queries and the output
    latent_dim: int
    rope_dim: int

    @property
    def width(self) -> int:
        return self.latent_dim + self.rope_dim

    @property
    def value_dim(self) -> int:
        return self.latent_dim

    @property
    def scale(self) -> float:
        """Gives unit normal inputs unit normal logits."""
        return 1 / math.sqrt(self.width)

    @abstractmethod
    def key_bytes(self) -> int: ...

    @abstractmethod
    def query_key_pairs(self) -> int: ...

    def bytes_moved(self) -> int:
        """The keys, the queries read once, and the output written once."""
        rows = self.batch * self.q_len * self.heads
        return self.key_bytes() + rows * (self.width + self.value_dim) * DTYPES[self.dtype].itemsize

    def flops(self) -> int:
        return 2 * self.query_key_pairs() * self.heads * (self.width + self.value_dim)


@dataclass(frozen=True, kw_only=True)
class MlaShape(Shape):
    """A causal dense MLA decode step."""

    operator = "mla"

    heads: int
    batch: int
    kv_len: int
    q_len: int = 1
    lengths: str = "equal"
    page_size: int = 64
    dtype: str = "bf16"
    latent_dim: int = 512
    rope_dim: int = 64
    window: int = 0

    def __post_init__(self) -> None:
        shortest = self.key_ranges()[-1].stop
        if shortest < self.q_len:
            raise CaseError(f'"q_len" is {self.q_len}, but a request has only {shortest} tokens, its queries included')

    def key_ranges(self) -> list[range]:
        """For each request, the positions that some query sees. Each range ends at the request's length."""
        lengths = [self.kv_len] * self.batch
        if self.lengths == "skewed":
            ranks = range(1, self.batch + 1)
            harmonic = sum(1 / rank for rank in ranks)
            lengths = [int(self.batch * self.kv_len / rank / harmonic) for rank in ranks]
        return [range(self.visible_keys(length, query=0).start, length) for length in lengths]

    def visible_keys(self, length: int, query: int) -> range:
        end = length - self.q_len + query + 1
        return range(max(end - self.window, 0) if self.window else 0, end)

    def key_bytes(self) -> int:
        return sum(map(len, self.key_ranges())) * self.width * DTYPES[self.dtype].itemsize

    def query_key_pairs(self) -> int:
        return sum(
            len(self.visible_keys(keys.stop, query)) for keys in self.key_ranges() for query in range(self.q_len)
        )


@dataclass(frozen=True, kw_only=True)
class SparseShape(Shape):
    """Sparse MLA: every query token has its own list of slots, and with `extra_topk` a second one in a second cache."""

    operator = "sparse_mla"
    dtype = "bf16"
    rope_dim = 64

    heads: int
    topk: int
    extra_topk: int = 0
    layout: str = "bf16"
    scales: str = "power_of_two"
    scale_block: int = 0
    page_size: int = 64
    extra_page_size: int = 64

    def __post_init__(self) -> None:
        if self.scales == "arbitrary" and self.layout not in ("fp8_656", "fp8_640"):
            raise CaseError(f'"scales" is "arbitrary", but the layout is {self.layout}, not fp8_656 or fp8_640')
        if self.scale_block and self.layout != "fp8_640":
            raise CaseError(f'"scale_block" is {self.scale_block}, but the layout is {self.layout}, not fp8_640')

    @property
    @abstractmethod
    def pool_slots(self) -> int:
        """How many slots a list chooses among."""

    @property
    def latent_dim(self) -> int:  # type: ignore[override]
        return 448 if self.layout == "fp8_584" else 512

    @property
    def value_dim(self) -> int:
        return 512  # fp8_584's rotary values count too

    @property
    def has_sink_logits(self) -> bool:
        """As in the models that use the layout."""
        return self.layout == "fp8_584"

    def key_bytes(self) -> int:
        """A token's bytes, for each time that it is selected."""
        scale_bytes = 4 * self.latent_dim // self.scale_block if self.scale_block else 0
        return self.query_key_pairs() * (TOKEN_BYTES[self.layout] + scale_bytes)

    def query_key_pairs(self) -> int:
        return self.batch * self.q_len * (self.topk + self.extra_topk)


@dataclass(frozen=True, kw_only=True)
class SparseDecodeShape(SparseShape):
    """A batch whose requests share a pool far larger than any cache."""

    batch: int
    q_len: int = 1
    slots: int = 1 << 21

    @property
    def pool_slots(self) -> int:
        return self.slots


@dataclass(frozen=True, kw_only=True)
class SparsePrefillShape(SparseShape):
    """One request, whose many query tokens all choose among its own context."""

    batch = 1

    q_len: int
    kv_len: int

    @property
    def pool_slots(self) -> int:
        return self.kv_len


SHAPE_OF_OP: dict[str, type[MlaShape | SparseShape]] = {
    "mla_decode": MlaShape,
    "mla_sparse_decode": SparseDecodeShape,
    "mla_sparse_prefill": SparsePrefillShape,
}

"""What the shapes of all operators share."""

import math
from abc import ABC, abstractmethod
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


def latent_token_bytes(cache: str, width: int, dtype: str) -> int:
    sizes = {"plain": width * DTYPES[dtype].itemsize, "fp8": width, "int8": width + 4, "int4": width // 2 + 4}
    return (sizes | TOKEN_BYTES)[cache]


class OperatorShape(ABC):
    operator: ClassVar[str]  # as `latentia.kernels` names it
    dtype: str  # of the activations and the output

    @property
    def arithmetic(self) -> str:
        """What is multiplied: a dtype, or "int8"."""
        return self.dtype

    @abstractmethod
    def bytes_moved(self) -> int: ...

    @abstractmethod
    def flops(self) -> int: ...

    def least_bytes(self) -> int:
        """The same as `bytes_moved`, but that what a call reads twice counts once."""
        return self.bytes_moved()


class Shape(OperatorShape):
    """Queries of [*token_shape, heads, width], and the keys that they attend to."""

    heads: int
    batch: int
    q_len: int

    @property
    @abstractmethod
    def width(self) -> int: ...

    @property
    @abstractmethod
    def value_dim(self) -> int: ...

    @property
    def token_shape(self) -> tuple[int, ...]:
        return self.batch, self.q_len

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
        rows = math.prod(self.token_shape) * self.heads
        return self.key_bytes() + rows * (self.width + self.value_dim) * DTYPES[self.dtype].itemsize

    def flops(self) -> int:
        return 2 * self.query_key_pairs() * self.heads * (self.width + self.value_dim)


class LatentShape(Shape):
    """Every head reads one row a token: a latent part, which is also the value, and then a rotary part."""

    latent_dim: int
    rope_dim: int

    @property
    def width(self) -> int:
        return self.latent_dim + self.rope_dim

    @property
    def value_dim(self) -> int:
        return self.latent_dim

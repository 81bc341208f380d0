"""The shape of a product with Q8_0 weights."""

import functools
import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from latentia.bench.shapes.base import (
    DTYPES,
    CaseError,
    OperatorShape,
)


@dataclass(frozen=True, kw_only=True)
class Q8Shape(OperatorShape):
    """Tokens times Q8_0 weights. With `experts`, each token goes to `slots` different ones, chosen uniformly."""

    operator = "q8_matmul"

    rows: int
    cols: int
    tokens: int
    dtype: str = "bf16"
    activations: str = "float"
    experts: int = 0
    slots: int = 1
    own_inputs: bool = False  # each slot has one, as in a down projection

    def __post_init__(self) -> None:
        if self.cols % 32:
            raise CaseError(f'"cols" is {self.cols}, but must be a multiple of 32')
        if self.slots > max(self.experts, 1):
            raise CaseError(f'"slots" is {self.slots}, but "experts" is only {self.experts}')
        if self.own_inputs and not self.experts:
            raise CaseError('"own_inputs" is true, but there are no "experts"')

    @property
    def arithmetic(self) -> str:
        return "int8" if self.activations == "int8" else self.dtype

    @property
    def x_shape(self) -> tuple[int, ...]:
        return (self.tokens, self.slots, self.cols) if self.own_inputs else (self.tokens, self.cols)

    @property
    def out_shape(self) -> tuple[int, ...]:
        return (self.tokens, self.slots, self.rows) if self.experts else (self.tokens, self.rows)

    @functools.cached_property
    def routing(self) -> NDArray[np.int64]:
        """Expert ids `[tokens, slots]`, numbered so that those in use come first."""
        chosen = np.random.default_rng(0).random((self.tokens, self.experts)).argsort()[:, : self.slots]
        return np.unique(chosen, return_inverse=True)[1].reshape(chosen.shape)

    @property
    def matrices_read(self) -> int:
        return int(self.routing.max()) + 1 if self.experts else 1

    def bytes_moved(self) -> int:
        activations = (math.prod(self.x_shape) + math.prod(self.out_shape)) * DTYPES[self.dtype].itemsize
        return self.matrices_read * self.rows * (self.cols // 32 * 34) + activations

    def flops(self) -> int:
        return 2 * math.prod(self.out_shape) * self.cols

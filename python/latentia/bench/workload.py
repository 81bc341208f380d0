"""The inputs of one case on one machine, and the reference's answer for a sample of them."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from latentia import reference
from latentia.bench.machines import Call, Machine, Tensor
from latentia.bench.shapes import DTYPES, LatentShape, OperatorShape, Shape

COLD_BYTES = 256 << 20  # several times the last-level cache
MAX_BUFFER_SETS = 256
CHECKED_KEYS = 1 << 14
CHECKED_HEADS = 32


class WrongResultError(Exception):
    """A result outside the reference's tolerance."""


@dataclass(frozen=True)
class Contender:
    """One way for a peer to compute a workload."""

    form: str
    new_call: Callable[[int], Call]  # makes the buffer set of that number, and the call that uses it
    to_out: Callable[[Any], Tensor] = lambda result: result  # a call's result in the shape of Latentia's
    simpler_work: "Workload | None" = None  # what it computes instead, if it leaves a part out


def require_right(comparison: reference.Comparison | reference.ProductComparison, out: Tensor) -> None:
    """`comparison` is that of a sample of `out`."""
    if not comparison.passed:
        raise WrongResultError(f"differs from the reference: {comparison}")
    if (out != out).any():  # the one NaN test that NumPy and PyTorch share
        raise WrongResultError("the output holds NaN")


def buffer_sets(shape: OperatorShape) -> int:
    """Never one alone, whose last bytes the next call would find in the cache."""
    return min(max(math.ceil(COLD_BYTES / shape.bytes_moved()), 2), MAX_BUFFER_SETS)


def sampled(key_counts: Sequence[int]) -> NDArray[np.int64]:
    """The last of some requests or tokens, which has the fewest keys, and others while the reference stays quick."""
    count = len(key_counts)
    chosen = {count - 1}
    for candidate in (0, count // 8, count // 2):
        if sum(key_counts[index] for index in chosen | {candidate}) <= CHECKED_KEYS:
            chosen.add(candidate)
    return np.array(sorted(chosen), np.int64)


def scattered(size: int, count: int) -> NDArray[np.int64]:
    """The first and the last, and others at no regular step."""
    return np.unique([0, size - 1, *np.random.default_rng(0).integers(size, size=count - 2)])


class Workload(ABC):
    def __init__(self, shape: OperatorShape, machine: Machine, sets: int) -> None:
        self.shape = shape
        self.machine = machine
        self.sets = sets

    @abstractmethod
    def new_arguments(self, buffer_set: int) -> dict[str, Any]:
        """The inputs of a buffer set, as Latentia's operator takes them."""

    @abstractmethod
    def new_results(self) -> dict[str, Tensor]:
        """They start as NaN, so that a row left unwritten fails the check."""

    @abstractmethod
    def check(self, buffer_set: int, out: Tensor) -> None:
        """Raises WrongResultError unless a sample of a peer's output is right and none of it is NaN."""

    @abstractmethod
    def check_own(self, buffer_set: int, result: Any) -> None:
        """The same for what Latentia's operator returned."""


class HeadWorkload(Workload):
    """The queries, and the check of a result. Each attention operator's subclass adds the keys."""

    shape: Shape

    def __init__(
        self, shape: Shape, machine: Machine, sets: int, checked_tokens: NDArray[np.int64], checked_heads: NDArray[Any]
    ) -> None:
        """`checked_tokens` numbers query tokens across the batch, and is shaped as the reference's query tokens."""
        super().__init__(shape, machine, sets)
        self.q = machine.normal((*shape.token_shape, shape.heads, shape.width), shape.dtype)
        places = np.unravel_index(checked_tokens, shape.token_shape)
        self._checked_tokens = tuple(machine.upload(place.copy()) for place in places)
        self._checked_heads = checked_heads

    @abstractmethod
    def query_arguments(self) -> dict[str, Any]:
        """The queries of another buffer set, as Latentia's operator takes them."""

    @abstractmethod
    def key_arguments(self, buffer_set: int) -> dict[str, Any]:
        """The arguments of Latentia's operator that say what the queries attend to."""

    @abstractmethod
    def expected(self, buffer_set: int) -> reference.Expected:
        """The answer for the checked tokens and heads."""

    def new_arguments(self, buffer_set: int) -> dict[str, Any]:
        return self.query_arguments() | self.key_arguments(buffer_set) | {"scale": self.shape.scale}

    def new_results(self) -> dict[str, Tensor]:
        shape, nans = self.shape, self.machine.nans
        rows = *shape.token_shape, shape.heads
        return {"out": nans((*rows, shape.value_dim), shape.dtype), "lse": nans(rows, "fp32")}

    def check_own(self, buffer_set: int, result: Any) -> None:
        self.check(buffer_set, *result)

    def check(self, buffer_set: int, out: Tensor, lse: Tensor | None = None) -> None:
        expected = self.expected(buffer_set)
        sampled_out = self._sample_rows(out).astype(DTYPES[self.shape.dtype])
        require_right(expected.compare(sampled_out, expected.lse if lse is None else self._sample_rows(lse)), out)

    def _sample_tokens(self, tokens: Tensor) -> NDArray[Any]:
        return self.machine.download(tokens[self._checked_tokens])

    def _sample_rows(self, rows: Tensor) -> NDArray[Any]:
        return self._sample_tokens(rows).take(self._checked_heads, axis=self._checked_tokens[0].ndim)


class LatentWorkload(HeadWorkload):
    shape: LatentShape

    def __init__(self, shape: LatentShape, machine: Machine, sets: int, checked_tokens: NDArray[np.int64]) -> None:
        checked_heads = np.random.default_rng(0).permutation(shape.heads)[:CHECKED_HEADS]
        super().__init__(shape, machine, sets, checked_tokens, checked_heads)

    def query_arguments(self) -> dict[str, Any]:
        q_latent, q_rope = map(self.machine.copy, self.split(self.q))
        return {"q_latent": q_latent, "q_rope": q_rope if self.shape.rope_dim else None}

    def split(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Views of the latent part and of the rotary part."""
        return rows[..., : self.shape.latent_dim], rows[..., self.shape.latent_dim :]

"""The inputs of one case on one machine, and the reference's answer for a sample of them."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from latentia import reference
from latentia.bench.cases import DTYPES, MlaShape
from latentia.bench.machines import Call, Machine, Tensor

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
    new_call: Callable[[], Call]  # makes a buffer set, and the call that uses it
    to_out: Callable[[Any], Tensor] = lambda result: result  # a call's result as [batch, q_len, heads, latent_dim]


def buffer_sets(shape: MlaShape) -> int:
    """Never one alone, whose last bytes the next call would find in the cache."""
    return min(max(math.ceil(COLD_BYTES / shape.bytes_moved()), 2), MAX_BUFFER_SETS)


def shuffled_page_table(shape: MlaShape) -> NDArray[np.int32]:
    """Gives a page of its own to each entry that holds a visible key. The other entries name page 0."""
    ranges = shape.key_ranges()
    used = np.zeros((shape.batch, math.ceil(ranges[0].stop / shape.page_size)), bool)
    for row, keys in zip(used, ranges, strict=True):
        row[keys.start // shape.page_size : math.ceil(keys.stop / shape.page_size)] = True
    table = np.zeros(used.shape, np.int32)
    table[used] = np.random.default_rng(0).permutation(np.count_nonzero(used))
    return table


def sampled_requests(shape: MlaShape) -> NDArray[np.int64]:
    """The last request, which is the shortest, and others from across the batch while the reference stays quick."""
    ranges = shape.key_ranges()
    chosen = {shape.batch - 1}
    for request in (0, shape.batch // 8, shape.batch // 2):
        if sum(len(ranges[index]) for index in chosen | {request}) <= CHECKED_KEYS:
            chosen.add(request)
    return np.array(sorted(chosen), np.int64)


class Workload:
    """One set of inputs. Every buffer set of every contender is a copy of it, so one answer serves them all."""

    def __init__(self, shape: MlaShape, machine: Machine) -> None:
        self.shape = shape
        self.machine = machine
        table = shuffled_page_table(shape)
        lengths = np.array([keys.stop for keys in shape.key_ranges()], np.int32)
        self.q = machine.normal((shape.batch, shape.q_len, shape.heads, shape.width), shape.dtype)
        self.pages = machine.normal((int(table.max()) + 1, shape.page_size, shape.width), shape.dtype)
        self.page_table = machine.upload(table)
        self.kv_lengths = machine.upload(lengths)

        self._requests = sampled_requests(shape)
        self._heads = np.random.default_rng(0).permutation(shape.heads)[:CHECKED_HEADS]
        page_ids, sampled_table = np.unique(table[self._requests], return_inverse=True)
        self._expected = reference.expect_mla(
            *self.split(self._sample(self.q)),
            *self.split(machine.download(self.pages[machine.upload(page_ids.astype(np.int64))])),
            sampled_table.reshape(len(self._requests), -1),
            lengths[self._requests],
            scale=shape.scale,
            window=shape.window or None,
        )

    def split(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Views of the latent part and of the rotary part."""
        return rows[..., : self.shape.latent_dim], rows[..., self.shape.latent_dim :]

    def new_inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        """The queries, pages and page table of another buffer set."""
        return self.machine.copy(self.q), self.machine.copy(self.pages), self.machine.copy(self.page_table)

    def check(self, out: Tensor, lse: Tensor | None = None) -> None:
        """Raises WrongResultError unless the sampled rows are right and no row is NaN. Peers give no LSE."""
        sampled_out = self._sample(out).astype(DTYPES[self.shape.dtype])
        comparison = self._expected.compare(sampled_out, self._expected.lse if lse is None else self._sample(lse))
        if not comparison.passed:
            raise WrongResultError(f"differs from the reference: {comparison}")
        if (out != out).any():  # the one NaN test that NumPy and PyTorch share
            raise WrongResultError("the output holds NaN")

    def _sample(self, rows: Tensor) -> NDArray[Any]:
        return self.machine.download(rows[self.machine.upload(self._requests)])[:, :, self._heads]

"""The inputs of a dense case."""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

import latentia as lt
from latentia import reference
from latentia.bench.machines import Machine, Tensor
from latentia.bench.shapes import MlaShape
from latentia.bench.workload import Workload, buffer_sets, sampled


def shuffled_page_table(shape: MlaShape) -> NDArray[np.int32]:
    """Gives a page of its own to each entry that holds a visible key. The other entries name page 0."""
    ranges = shape.key_ranges()
    used = np.zeros((shape.batch, math.ceil(ranges[0].stop / shape.page_size)), bool)
    for row, keys in zip(used, ranges, strict=True):
        row[keys.start // shape.page_size : math.ceil(keys.stop / shape.page_size)] = True
    table = np.zeros(used.shape, np.int32)
    table[used] = np.random.default_rng(0).permutation(np.count_nonzero(used))
    return table


class DenseWorkload(Workload):
    """Every buffer set of every contender is a copy of the same inputs, so one answer serves them all."""

    shape: MlaShape

    def __init__(self, shape: MlaShape, machine: Machine) -> None:
        ranges = shape.key_ranges()
        requests = sampled([len(keys) for keys in ranges])
        checked_tokens = requests[:, None] * shape.q_len + np.arange(shape.q_len)
        super().__init__(shape, machine, buffer_sets(shape), checked_tokens)
        table = shuffled_page_table(shape)
        lengths = np.array([keys.stop for keys in ranges], np.int32)
        self.pages = machine.normal((int(table.max()) + 1, shape.page_size, shape.width), shape.dtype)
        self.page_table = machine.upload(table)
        self.kv_lengths = machine.upload(lengths)

        page_ids, sampled_table = np.unique(table[requests], return_inverse=True)
        self._expected = reference.expect_mla(
            *self.split(self._sample_rows(self.q)),
            *self.split(machine.download(self.pages[machine.upload(page_ids.astype(np.int64))])),
            sampled_table.reshape(len(requests), -1),
            lengths[requests],
            scale=shape.scale,
            window=shape.window or None,
        )

    def new_inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        """The queries, pages and page table of another buffer set."""
        return self.machine.copy(self.q), self.machine.copy(self.pages), self.machine.copy(self.page_table)

    def key_arguments(self, buffer_set: int) -> dict[str, Any]:
        return {
            "cache": lt.LatentCache(self.machine.copy(self.pages), rope_dim=self.shape.rope_dim),
            "page_table": self.machine.copy(self.page_table),
            "kv_lengths": self.kv_lengths,
            "window": self.shape.window or None,
        }

    def expected(self, buffer_set: int) -> reference.Expected:
        return self._expected

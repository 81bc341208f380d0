"""The inputs of a dense MLA case."""

import functools
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

import latentia as lt
from latentia import reference
from latentia.bench.machines import Machine, Tensor
from latentia.bench.shapes import AppendShape, DenseShape, MlaShape
from latentia.bench.workload import LatentWorkload, buffer_sets, sampled

E4M3_SCALE = 2.0**-6  # saturates at 7 standard deviations


def shuffled_page_table(shape: DenseShape) -> NDArray[np.int32]:
    """Gives a page of its own to each entry that holds a visible key. The other entries name page 0."""
    runs = shape.requests()
    used = np.zeros((len(runs), math.ceil(max(run.length for run in runs) / shape.page_size)), bool)
    for row, run in zip(used, runs, strict=True):
        for keys in shape.key_spans(run):
            row[keys.start // shape.page_size : math.ceil(keys.stop / shape.page_size)] = True
    table = np.zeros(used.shape, np.int32)
    table[used] = np.random.default_rng(0).permutation(np.count_nonzero(used))
    return table


def empty_cache(shape: MlaShape | AppendShape, pages: int, like: Tensor, machine: Machine) -> lt.LatentCache:
    return lt.LatentCache.empty(
        pages,
        shape.page_size,
        None if shape.cache == "plain" else shape.cache,
        like=like,
        latent_dim=shape.latent_dim,
        rope_dim=shape.rope_dim,
        scale=machine.upload(np.array([E4M3_SCALE], np.float32)) if shape.cache in ("fp8", "fp8_640") else None,
    )


class DenseWorkload(LatentWorkload):
    """Every buffer set of every contender is a copy of the same inputs, so one answer serves them all."""

    shape: MlaShape
    sink_logits = None
    alibi_slopes = None

    def __init__(self, shape: MlaShape, machine: Machine) -> None:
        runs = shape.requests()
        requests = sampled(list(map(shape.key_count, runs)))
        checked_tokens = requests[:, None] * shape.q_len + np.arange(shape.q_len)
        super().__init__(shape, machine, buffer_sets(shape), checked_tokens)
        table = shuffled_page_table(shape)
        lengths = np.array([run.length for run in runs], np.int32)
        self.pages = machine.normal((int(table.max()) + 1, shape.page_size, shape.width), shape.dtype)
        self.page_table = machine.upload(table)
        self.kv_lengths = machine.upload(lengths)
        self._checked_table, self._checked_lengths = table[requests], lengths[requests]

    def new_inputs(self) -> tuple[Tensor, Tensor, Tensor]:
        """The queries, pages and page table of another buffer set."""
        return self.machine.copy(self.q), self.machine.copy(self.pages), self.machine.copy(self.page_table)

    def context(self, request: int, positions: NDArray[np.int64]) -> tuple[NDArray[Any], None]:
        """On the CPU, keys [positions, 1, width]. The values are their first channels."""
        entries, offsets = np.divmod(positions, self.shape.page_size)
        return self.pages[self.page_table[request, entries], offsets, None], None

    def key_arguments(self, buffer_set: int) -> dict[str, Any]:
        return {
            "cache": self._new_cache(),
            "page_table": self.machine.copy(self.page_table),
            "kv_lengths": self.kv_lengths,
            "window": self.shape.window or None,
        }

    def expected(self, buffer_set: int) -> reference.Expected:
        return self._expected

    def _new_cache(self) -> lt.LatentCache:
        return lt.LatentCache(self.machine.copy(self.pages), rope_dim=self.shape.rope_dim)

    def _reference_inputs(self, page_ids: Tensor) -> tuple[Any, ...]:
        """The checked queries, and these pages."""
        return *self.split(self._sample_rows(self.q)), *self.split(self.machine.download(self.pages[page_ids]))

    def _query_scale(self) -> float | None:
        return E4M3_SCALE if self.shape.q_dtype == "e4m3" else None

    @functools.cached_property
    def _expected(self) -> reference.Expected:
        page_ids, sampled_table = np.unique(self._checked_table, return_inverse=True)
        return reference.expect_mla(
            *self._reference_inputs(self.machine.upload(page_ids.astype(np.int64))),
            sampled_table.reshape(len(self._checked_table), -1),
            self._checked_lengths,
            scale=self.shape.scale,
            window=self.shape.window or None,
            q_scale=self._query_scale(),
        )


class QuantisedDenseWorkload(DenseWorkload):
    """`append` encodes the same pages into each buffer set's cache."""

    def __init__(self, shape: MlaShape, machine: Machine) -> None:
        super().__init__(shape, machine)
        if shape.q_dtype == "e4m3":
            self.q = machine.e4m3_codes((self.q / E4M3_SCALE).clip(-448, 448))

    def query_arguments(self) -> dict[str, Any]:
        return super().query_arguments() | {"q_scale": self._query_scale()}

    def _new_cache(self) -> lt.LatentCache:
        cache = empty_cache(self.shape, len(self.pages), self.pages, self.machine)
        rows = self.pages.reshape(-1, self.shape.width)
        cache.append(*self.split(rows), self.machine.upload(np.arange(len(rows))))
        return cache

    def _reference_inputs(self, page_ids: Tensor) -> tuple[Any, ...]:
        cache = self._new_cache()
        data = self.machine.download(cache.data[page_ids])
        scale = None if cache.scale is None else E4M3_SCALE
        stored = reference.Cache(data, cache.format, scale, cache.rope_dim, dtype=cache.dtype)
        return *self.split(self._sample_rows(self.q)), stored, None

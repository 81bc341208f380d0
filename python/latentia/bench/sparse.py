"""The inputs of a sparse case."""

from typing import Any

import numpy as np

from latentia import reference
from latentia.bench.machines import Machine, Tensor
from latentia.bench.pool import Pool
from latentia.bench.shapes import SparsePrefillShape, SparseShape
from latentia.bench.workload import LatentWorkload, buffer_sets, sampled


class SparseWorkload(LatentWorkload):
    """The buffer sets share the pools. Each has lists of its own, so that a call finds no key in a cache."""

    shape: SparseShape

    def __init__(self, shape: SparseShape, machine: Machine) -> None:
        # A prefill reads each key many times over, so one set is as cold as many.
        sets = 1 if isinstance(shape, SparsePrefillShape) else buffer_sets(shape)
        checked_tokens = sampled([shape.topk + shape.extra_topk] * (shape.batch * shape.q_len))
        super().__init__(shape, machine, sets, checked_tokens[:, None])
        sizes = [(shape.topk, shape.page_size)]
        if shape.extra_topk:
            sizes.append((shape.extra_topk, shape.extra_page_size))
        self.pools = [Pool(shape, machine, page_size) for _, page_size in sizes]
        self.lists: list[list[Tensor]] = [  # by buffer set, then by pool
            [machine.indices((shape.batch, shape.q_len, topk), shape.pool_slots) for topk, _ in sizes]
            for _ in range(sets)
        ]
        self.sink_logits: Tensor | None = machine.normal((shape.heads,), "fp32") if shape.has_sink_logits else None
        self._expected: dict[int, reference.Expected] = {}

    def key_arguments(self, buffer_set: int) -> dict[str, Any]:
        return _named([pool.cache for pool in self.pools], self.lists[buffer_set], self.sink_logits)

    def expected(self, buffer_set: int) -> reference.Expected:
        if buffer_set not in self._expected:
            self._expected[buffer_set] = self._solve([self._sample_tokens(slots) for slots in self.lists[buffer_set]])
        return self._expected[buffer_set]

    def _solve(self, lists: list[Tensor]) -> reference.Expected:
        excerpts = [pool.excerpt(slots.ravel()) for pool, slots in zip(self.pools, lists, strict=True)]
        renumbered = [np.arange(slots.size).reshape(slots.shape) for slots in lists]
        sink_logits = None if self.sink_logits is None else self.machine.download(self.sink_logits)[self._checked_heads]
        return reference.expect_sparse_mla(
            *self.split(self._sample_rows(self.q)), **_named(excerpts, renumbered, sink_logits), scale=self.shape.scale
        )


def _named(caches: list[Any], lists: list[Tensor], sink_logits: Tensor | None) -> dict[str, Any]:
    """The arguments that the library's operator and the reference's have in common."""
    extra = (caches[1], lists[1], None) if len(caches) > 1 else None
    return {"cache": caches[0], "indices": lists[0], "extra": extra, "sink_logits": sink_logits}

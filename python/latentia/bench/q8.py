"""The inputs of a product with Q8_0 weights."""

import functools
from typing import Any

import numpy as np

import latentia as lt
from latentia import reference
from latentia.bench.machines import Machine, Tensor
from latentia.bench.shapes import Q8Shape
from latentia.bench.workload import Workload, buffer_sets, require_right, scattered

DISTINCT_ROWS = 1021  # drawing every weight of a mixture of experts would take minutes on a CPU
CHECKED_ROWS = 96
CHECKED_TOKENS = 8
CHECKED_ROUTED_TOKENS = 3
PEER_ROUNDING = 2.0**-6  # covers a peer that rounds activations to 8 bits in its own way


class Q8Workload(Workload):
    """`x` and `blocks`, which are GGUF's bytes, serve every buffer set. Successive sets route to different experts."""

    shape: Q8Shape

    def __init__(self, shape: Q8Shape, machine: Machine) -> None:
        super().__init__(shape, machine, buffer_sets(shape))
        self.x = machine.normal(shape.x_shape, shape.dtype)
        matrices = (shape.experts,) if shape.experts else ()
        distinct = lt.Q8Matrix.quantize(machine.normal((DISTINCT_ROWS, shape.cols), "bf16")).to_blocks()
        self.blocks = distinct[machine.indices((*matrices, shape.rows), DISTINCT_ROWS)]
        self._matrices: dict[int, lt.Q8Matrix] = {}
        self._tokens = scattered(shape.tokens, CHECKED_ROUTED_TOKENS if shape.experts else CHECKED_TOKENS)
        self._rows = machine.upload(scattered(shape.rows, CHECKED_ROWS))

    def expert_ids(self, buffer_set: int) -> np.ndarray[Any, Any]:
        shape = self.shape
        return ((shape.routing + buffer_set * shape.matrices_read) % shape.experts).astype(np.int32)

    def copy_of_weights(self, buffer_set: int) -> int:
        """Sets share a copy while it has enough experts that they have not read."""
        return buffer_set // (max(self.shape.experts, 1) // self.shape.matrices_read)

    def new_arguments(self, buffer_set: int) -> dict[str, Any]:
        copy = self.copy_of_weights(buffer_set)
        if copy not in self._matrices:
            self._matrices[copy] = lt.Q8Matrix.from_blocks(self.blocks)
        return {
            "x": self.machine.copy(self.x),
            "w": self._matrices[copy],
            "expert_ids": self.machine.upload(self.expert_ids(buffer_set)) if self.shape.experts else None,
            "activations": "int8" if self.shape.activations == "int8" else None,
        }

    def new_results(self) -> dict[str, Tensor]:
        return {"out": self.machine.nans(self.shape.out_shape, self.shape.dtype)}

    def check_own(self, buffer_set: int, result: Any) -> None:
        expected = self._expected(buffer_set, "int8" if self.shape.activations == "int8" else None)
        is_on_cpu = isinstance(result, np.ndarray)
        require_right(
            expected.compare(self._sample(result), rounding=0 if is_on_cpu else expected.gpu_rounding), result
        )

    def check(self, buffer_set: int, out: Tensor) -> None:
        require_right(self._expected(buffer_set, None).compare(self._sample(out), rounding=PEER_ROUNDING), out)

    def _sample(self, out: Tensor) -> np.ndarray[Any, Any]:
        return self.machine.download(out[self.machine.upload(self._tokens)][..., self._rows])

    def _expected(self, buffer_set: int, activations: str | None) -> reference.ExpectedProduct:
        machine = self.machine
        x, blocks, ids = machine.download(self.x[machine.upload(self._tokens)]), self._checked_blocks, None
        if self.shape.experts:
            experts, ids = np.unique(self.expert_ids(buffer_set)[self._tokens], return_inverse=True)
            blocks, ids = blocks[experts], ids.reshape(len(x), -1)
        return reference.expect_q8_matmul(x, blocks, expert_ids=ids, activations=activations)

    @functools.cached_property
    def _checked_blocks(self) -> np.ndarray[Any, Any]:
        return self.machine.download(self.blocks[..., self._rows, :])

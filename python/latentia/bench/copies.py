"""The inputs of the cases that only move data."""

import functools
import math
from abc import abstractmethod
from typing import Any

import numpy as np
from numpy.typing import NDArray

import latentia as lt
from latentia import reference
from latentia.bench.dense import E4M3_SCALE, empty_cache
from latentia.bench.machines import Machine, Tensor
from latentia.bench.shapes import DTYPES, AppendKvShape, AppendShape, CopyShape, GatherShape, MergeShape
from latentia.bench.workload import Workload, WrongResultError, buffer_sets, require_right, scattered

CHECKED_TOKENS = 8


def _require_equal(found: NDArray[Any], expected: NDArray[Any]) -> None:
    if differing := np.count_nonzero(found != expected):
        raise WrongResultError(f"differs from the reference in {differing} of {expected.size} values")


class CopyWorkload(Workload):
    """These operators have no plan and no choice of kernel, so a workload makes its own calls."""

    def __init__(self, shape: CopyShape, machine: Machine) -> None:
        super().__init__(shape, machine, buffer_sets(shape))
        self.kernel = shape.operator
        self._checked_tokens = scattered(shape.tokens, CHECKED_TOKENS)

    @abstractmethod
    def call(self, **arguments: Any) -> Any:
        """Runs the operator, and returns what it wrote."""

    def new_call(self, buffer_set: int, *, planned: bool = True) -> functools.partial[Any]:
        return functools.partial(self.call, **self.new_arguments(buffer_set), **self.new_results())

    def check(self, buffer_set: int, out: Tensor) -> None:
        self.check_own(buffer_set, out)

    def _sample(self, tensor: Tensor, indices: NDArray[Any] | None = None) -> NDArray[Any]:
        return self.machine.download(tensor[self.machine.upload(self._checked_tokens if indices is None else indices)])


class _CacheWorkload(CopyWorkload):
    """Consecutive tokens in shuffled pages."""

    def __init__(self, shape: AppendShape | AppendKvShape, machine: Machine) -> None:
        super().__init__(shape, machine)
        self._pages = math.ceil(shape.tokens / shape.page_size)
        entries, offsets = np.divmod(np.arange(shape.tokens), shape.page_size)
        slots = np.random.default_rng(0).permutation(self._pages)[entries] * shape.page_size + offsets
        self._slots = machine.upload(slots)
        self._checked_pages, self._checked_offsets = np.divmod(slots[self._checked_tokens], shape.page_size)


class AppendWorkload(_CacheWorkload):
    shape: AppendShape

    def __init__(self, shape: AppendShape, machine: Machine) -> None:
        super().__init__(shape, machine)
        widths = shape.latent_dim, shape.rope_dim
        self._rows = [machine.normal((shape.tokens, width), shape.dtype) for width in widths]

    def call(self, **arguments: Any) -> Any:
        arguments["cache"].append(*arguments["rows"], self._slots)
        return arguments["cache"]

    def new_arguments(self, buffer_set: int) -> dict[str, Any]:
        return {"rows": list(map(self.machine.copy, self._rows))}

    def new_results(self) -> dict[str, Tensor]:
        cache = self._empty_cache()
        cache.data[...] = 0
        return {"cache": cache}

    def check_own(self, buffer_set: int, result: Any) -> None:
        pages = self._expected_cache()._replace(data=self._sample(result.data, self._checked_pages))
        slots = np.arange(len(self._checked_pages)) * self.shape.page_size + self._checked_offsets
        _require_equal(pages.rows(slots), self._expected_rows())

    def _empty_cache(self) -> lt.LatentCache:
        return empty_cache(self.shape, self._pages, self._rows[0], self.machine)

    def _expected_cache(self) -> reference.Cache:
        """The checked tokens, in pages of one."""
        shape, (latent, rope) = self.shape, map(self._sample, self._rows)
        if shape.cache == "plain":
            return reference.Cache(np.hstack([latent, rope])[:, None])
        scale = E4M3_SCALE if shape.cache in ("fp8", "fp8_640") else None
        return reference.encode(shape.cache, latent, rope, 1, scale=scale, dtype=DTYPES[shape.dtype])

    def _expected_rows(self) -> NDArray[Any]:
        return self._expected_cache().rows(np.arange(len(self._checked_tokens)))


class GatherWorkload(AppendWorkload):
    def call(self, **arguments: Any) -> Any:
        return arguments["cache"].gather(self._slots, out=arguments["out"])

    def new_arguments(self, buffer_set: int) -> dict[str, Any]:
        return {"cache": super().call(cache=self._empty_cache(), rows=self._rows)}

    def new_results(self) -> dict[str, Tensor]:
        return {"out": tuple(self.machine.nans(tuple(rows.shape), self.shape.dtype) for rows in self._rows)}

    def check_own(self, buffer_set: int, result: Any) -> None:
        expected = self._expected_rows().astype(np.float32).astype(DTYPES[self.shape.dtype])
        _require_equal(np.hstack(list(map(self._sample, result))), expected)


class AppendKvWorkload(_CacheWorkload):
    shape: AppendKvShape

    def __init__(self, shape: AppendKvShape, machine: Machine) -> None:
        super().__init__(shape, machine)
        self._rows = [machine.normal((shape.tokens, shape.kv_heads, shape.dim), shape.dtype) for _ in "kv"]
        self._scale = E4M3_SCALE if shape.kv_dtype == "e4m3" else None

    def call(self, **arguments: Any) -> Any:
        caches, scale = arguments["caches"], self._scale
        lt.append_kv(*arguments["rows"], *caches, slots=self._slots, k_scale=scale, v_scale=scale)
        return caches

    def new_arguments(self, buffer_set: int) -> dict[str, Any]:
        return {"rows": list(map(self.machine.copy, self._rows))}

    def new_results(self) -> dict[str, Tensor]:
        shape, machine = self.shape, self.machine
        caches = [machine.nans((self._pages, shape.page_size, shape.kv_heads, shape.dim), shape.dtype) for _ in "kv"]
        return {"caches": list(map(machine.e4m3_codes, caches)) if self._scale else caches}

    def check_own(self, buffer_set: int, result: Any) -> None:
        tokens, scale = np.arange(len(self._checked_tokens)), self._scale
        found = np.stack([self._sample(cache, self._checked_pages)[tokens, self._checked_offsets] for cache in result])
        k, v = map(self._sample, self._rows)
        k_cache, v_cache = expected = np.zeros_like(found)
        reference.append_kv(k, v, k_cache[:, None], v_cache[:, None], slots=tokens, k_scale=scale, v_scale=scale)
        _require_equal(found, expected)


class MergeWorkload(CopyWorkload):
    shape: MergeShape

    def __init__(self, shape: MergeShape, machine: Machine) -> None:
        super().__init__(shape, machine)
        self._outs = machine.normal((shape.parts, shape.tokens, shape.heads, shape.dim), shape.dtype)
        self._lses = machine.normal((shape.parts, shape.tokens, shape.heads), "fp32")

    def call(self, **arguments: Any) -> Any:
        return lt.merge(**arguments)

    def new_arguments(self, buffer_set: int) -> dict[str, Any]:
        return {"parts": list(zip(self.machine.copy(self._outs), self.machine.copy(self._lses), strict=True))}

    def new_results(self) -> dict[str, Tensor]:
        size = tuple(self._outs.shape[1:])
        return {"out": self.machine.nans(size, self.shape.dtype), "lse": self.machine.nans(size[:-1], "fp32")}

    def check_own(self, buffer_set: int, result: Any) -> None:
        parts = [(self._sample(out), self._sample(lse)) for out, lse in zip(self._outs, self._lses, strict=True)]
        require_right(reference.expect_merge(parts).compare(*map(self._sample, result)), result[0])


def new_copy_workload(shape: CopyShape, machine: Machine) -> CopyWorkload:
    if isinstance(shape, AppendShape):
        return (GatherWorkload if isinstance(shape, GatherShape) else AppendWorkload)(shape, machine)
    if isinstance(shape, AppendKvShape):
        return AppendKvWorkload(shape, machine)
    assert isinstance(shape, MergeShape)
    return MergeWorkload(shape, machine)

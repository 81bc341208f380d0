"""Runs a case through `lt.mla` or `lt.sparse_mla` on one kernel, with NaN in the outputs and the workspace."""

import contextlib
import dataclasses

import numpy as np
import pytest
from memory import BF16, FP16, FP32, Memory, bits
from sparse_cases import SparseCase
from storage import place_fp8

import latentia as lt

DELAY_CYCLES = 20_000_000  # about 10 ms: far longer than the host takes to queue a call
EVERY_SCHEDULE = {"unsplit": {"splits": 1}, "split": {"splits": 4}, "invariant": {"batch_invariant": True}}
SCHEDULES = pytest.mark.parametrize("options", EVERY_SCHEDULE.values(), ids=EVERY_SCHEDULE)
_KERNELS = lt.kernels()


@dataclasses.dataclass
class Target:
    """A kernel, or None for automatic selection, and the memory that it works on."""

    kernel: str | None
    memory: Memory

    @property
    def is_amx(self):
        return self.kernel in ("cpu_amx", "cpu_sparse_amx")

    @property
    def is_turing(self):
        return (self.kernel or "").startswith("sm75_")

    @property
    def dtypes(self):
        """The 16-bit types that the kernel takes, the most precise first."""
        return [BF16] if self.is_amx else [FP16] if self.is_turing else [FP16, BF16]

    def serves(self, case):
        if self.is_turing:
            return case.q.dtype != BF16
        if not self.is_amx:
            return True
        return case.q.dtype == case.key_dtype == BF16 and case.latent_dim % 32 == case.rope_dim % 32 == 0

    def call(self, case, **options):
        return (SparseCall if isinstance(case, SparseCase) else Call)(self, case, **options)

    def run(self, case, **options):
        return self.call(case, **options).run()

    def check(self, case, **options):
        result = self.run(case, **options)
        case.expected.check(*result)
        return result


def kernels_of(operator, memory):
    """The names of those that can run on this memory."""
    wanted = (operator, "cuda" if memory.on_gpu else "cpu", True)
    return [kernel.name for kernel in _KERNELS if (kernel.operator, kernel.backend, kernel.available) == wanted]


class OperatorCall:
    """A case in a target's memory. `arguments` holds everything that the `operator` is given, by name.

    Subclasses also have `result_names`, and list their `inputs`.
    """

    def __getitem__(self, name):
        return self.arguments[name]

    def _prepare(self):
        self.plan = getattr(lt, f"plan_{self.operator}")(**self.arguments)
        has_one_path = self.operator != "dual_path_mla" and not self.arguments.get("shared_prefix")
        self.arguments["workspace"] = self.memory.workspace(self.plan.workspace_bytes, has_one_path)

    def move_to(self, kernel):
        """Whether the kernel serves this call. If so it runs it from now on, with NaN in the results and workspace."""
        before = self.arguments
        self.arguments = before | {"kernel": kernel}
        try:
            self._prepare()
        except NotImplementedError:
            self.arguments = before
            return False
        self.fill_results(np.nan)
        return True

    @property
    def _results(self):
        return [self[name] for name in self.result_names]

    def launch(self, **changes):
        """Calls the operator without waiting for a GPU."""
        return getattr(lt, self.operator)(**self.arguments | changes)

    def launch_anew(self, **changes):
        """The same, leaving it to the operator to allocate the results."""
        return self.launch(**dict.fromkeys(self.result_names), **changes)

    def result(self):
        return self.memory.get_all(self._results)

    def result_later(self):
        return self.memory.get_later(self._results)

    def fill_results(self, value):
        for tensor in self._results:
            tensor[...] = value

    def load(self, case):
        """Overwrites the inputs in place with those of a case of the same capacity, and the outputs with NaN."""
        for tensor, values in self.inputs(case):
            self.memory.write(tensor, values)
        self.fill_results(np.nan)

    def assert_nothing_written(self):
        workspace = [] if self["workspace"] is None else [self["workspace"]]
        for array in (*self.result(), *self.memory.get_all(workspace)):
            assert (bits(array) == -1).all()


class AttentionCall(OperatorCall):
    """The layout "fused" slices both parts of the query from one tensor; for the others see `memory.strides_of`.

    Subclasses name their `operator` and place the keys.
    """

    result_names = ("out", "lse")

    def __init__(
        self, target, case, *, layout="packed", separate_rope=False, index_dtype=np.int32, out_dtype=None, **options
    ):
        if not target.serves(case):
            pytest.skip(f"{target.kernel} does not take this dtype or width")
        self.memory = memory = target.memory
        self._layout, self._index_dtype = layout, index_dtype
        self._gaps = "padded" if layout == "padded" else "packed"

        rows = case.q.shape[:-1]
        self.arguments = {
            **self._place_queries(case),
            "kernel": target.kernel,
            "out": memory.blank((*rows, case.value_dim), case.q.dtype if out_dtype is None else out_dtype, layout),
            "lse": memory.blank(rows, FP32, layout),
            **self._place_keys(case, separate_rope),
            **{name: self._place(value) for name, value in (case.all_options | options).items()},
        }
        if self.arguments.get("max_logits") is True:
            self.arguments["max_logits"] = memory.blank(rows, FP32, self._gaps)
        self._prepare()

    def _place_queries(self, case):
        if self._layout == "fused":
            q_latent, q_rope = case.split(self.memory.put(case.q))
        else:
            q_latent, q_rope = (self.memory.put(part, self._layout) for part in case.split(case.q))
        return {"q_latent": q_latent, "q_rope": q_rope}

    def _query_inputs(self, case):
        return zip((self["q_latent"], self["q_rope"]), case.split(case.q), strict=True)

    def _place(self, value, layout=None):
        if not isinstance(value, np.ndarray):
            return value
        values = value.astype(self._index_dtype) if value.dtype.kind == "i" else value
        return self.memory.put(values, layout or self._gaps)

    def _place_rows(self, case, pool, separate_rope, layout):
        data, rope = case.split(pool) if separate_rope else (pool, None)
        return lt.LatentCache(self.memory.put(data, layout), rope=self._place(rope), rope_dim=case.rope_dim)

    @property
    def _max_logits(self):
        return [] if self.arguments.get("max_logits") is None else [self["max_logits"]]

    @property
    def _results(self):
        return [*super()._results, *self._max_logits]

    def check_result(self, case):
        case.expected.check(*self.result())

    def run(self, **changes):
        """`(out, lse)`, and the largest logits too if the call was made with `max_logits=True`."""
        return self.memory.get_all([*self.launch(**changes), *self._max_logits])

    def inputs(self, case):
        """Each tensor of queries, keys or indices, with the values that a case of the same capacity has for it."""
        return [*self._query_inputs(case), *self._key_inputs(case)]

    def check_nan_rows(self, expected, tokens):
        """The output and the LSE of these tokens are NaN, and all the others are as expected."""
        self.fill_results(0)  # so that the NaN has to come from the kernel
        out, lse, *_ = self.run()
        for array, exact in [(out, expected.out), (lse, expected.lse)]:
            assert np.isnan(array[tokens].astype(FP32)).all()
            array[tokens] = exact[tokens]
        expected.check(out, lse)


class Call(AttentionCall):
    operator = "mla"

    @property
    def index_tensors(self):
        return [self["kv_lengths"], self["page_table"]]

    def _place_keys(self, case, separate_rope):
        return {
            "cache": self._place_rows(case, case.pool, separate_rope, self._layout),
            "page_table": self._place(case.page_table),
            "kv_lengths": self._place(case.kv_lengths),
        }

    def _key_inputs(self, case):
        return zip(
            [self["cache"].data, *self.index_tensors], [case.pool, case.kv_lengths, case.page_table], strict=True
        )


class SparseCall(AttentionCall):
    """Each list's `Storage` decides how its FP8 pages are laid out."""

    operator = "sparse_mla"

    @property
    def index_tensors(self):
        return [tensor for _, *tensors in self._lists for tensor in tensors if tensor is not None]

    def _place_keys(self, case, separate_rope):
        def place(listed):
            if listed.storage.format:
                cache = place_fp8(self.memory, listed.cache, listed.storage.padded)
            else:
                cache = self._place_rows(case, listed.cache.data, separate_rope, self._layout)
            indices = self._place(listed.indices, self._layout)
            return cache, indices, self._place(listed.counts), self._place(listed.page_table)

        self._lists = [place(listed) for listed in case.lists]
        return case.by_name(*self._lists)

    def _key_inputs(self, case):
        for (cache, *tensors), listed in zip(self._lists, case.lists, strict=True):
            arrays = listed.cache.data, listed.cache.scale, listed.indices, listed.counts, listed.page_table
            pairs = zip((cache.data, cache.scale, *tensors), arrays, strict=True)
            yield from ((tensor, values) for tensor, values in pairs if values is not None)


@contextlib.contextmanager
def refused(call, error, argument):
    with pytest.raises(error, match=rf"\b{argument}\b"):
        yield
    call.assert_nothing_written()


def check_bad_value(target, case, name, index, value, request=1, **options):
    """Puts the value in an index tensor. That request's rows are NaN, or the call raises where values are checked."""
    call = target.call(case, index_dtype=np.int32 if abs(value) < 2**31 else np.int64, **options)
    call[name][index] = value
    if target.memory.checks_values:
        with pytest.raises(ValueError, match=name):
            call.launch()
        call.assert_nothing_written()
    else:
        call.check_nan_rows(case.expected, case.tokens_of(request))


def check_unruly_query_offsets(target, case, offsets):
    """Rows have no clear owner under these offsets, so only the last request is defined. Guard bytes do the rest."""
    call, last = target.call(case, q_offsets=np.array(offsets, np.int32)), len(case.keys) - 1
    if target.memory.checks_values:
        with pytest.raises(ValueError, match="q_offsets"):
            call.launch()
    else:
        case.select([last]).expected.check(*(rows[None] for rows in case.rows_of(last, call.run())))

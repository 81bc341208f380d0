"""Runs a case through `lt.mla` on one kernel, with NaN in the outputs and the workspace."""

import dataclasses

import numpy as np
import pytest
from memory import BF16, FP16, FP32, Memory, bits

import latentia as lt

DELAY_CYCLES = 20_000_000  # about 10 ms: far longer than the host takes to queue a call


@dataclasses.dataclass
class Target:
    """A kernel, or None for automatic selection, and the memory that it works on."""

    kernel: str | None
    memory: Memory

    @property
    def dtypes(self):
        """The 16-bit types that the kernel takes, the most precise first."""
        return [BF16] if self.kernel == "cpu_amx" else [FP16, BF16]

    def serves(self, case):
        if self.kernel != "cpu_amx":
            return True
        return case.q.dtype == case.keys[0].dtype == BF16 and case.latent_dim % 64 == case.rope_dim % 32 == 0

    def run(self, case, **options):
        return Call(self, case, **options).run()

    def check(self, case, **options):
        result = self.run(case, **options)
        case.expected.check(*result)
        return result


class Call:
    """A case in a target's memory. `arguments` holds everything that `lt.mla` is given, by name.

    The layout "fused" slices both parts of the query from one tensor; for the others see `memory.strides_of`.
    """

    def __init__(
        self, target, case, *, layout="packed", separate_rope=False, index_dtype=np.int32, out_dtype=None, **options
    ):
        if not target.serves(case):
            pytest.skip(f"{target.kernel} does not take this dtype or width")
        self.memory = memory = target.memory
        gaps = "padded" if layout == "padded" else "packed"

        def place(value):
            if not isinstance(value, np.ndarray):
                return value
            return memory.put(value.astype(index_dtype) if value.dtype.kind == "i" else value, gaps)

        if layout == "fused":
            q_latent, q_rope = case.split(memory.put(case.q))
        else:
            q_latent, q_rope = (memory.put(part, layout) for part in case.split(case.q))
        data, rope = case.split(case.pool) if separate_rope else (case.pool, None)
        cache = lt.LatentCache(memory.put(data, layout), rope=memory.put(rope, gaps), rope_dim=case.rope_dim)
        named = {"page_table": case.page_table, "kv_lengths": case.kv_lengths, **case.all_options, **options}
        rows = case.q.shape[:-1]
        self.arguments = {
            "q_latent": q_latent,
            "q_rope": q_rope,
            "cache": cache,
            "kernel": target.kernel,
            "out": memory.blank((*rows, case.latent_dim), case.q.dtype if out_dtype is None else out_dtype, layout),
            "lse": memory.blank(rows, FP32, layout),
        } | {name: place(value) for name, value in named.items()}
        self.plan = lt.plan_mla(**self.arguments)
        self.arguments["workspace"] = memory.blank((self.plan.workspace_bytes,), np.uint8)

    def __getitem__(self, name):
        return self.arguments[name]

    def launch(self, **changes):
        """Calls `lt.mla` without waiting for a GPU."""
        return lt.mla(**self.arguments | changes)

    def run(self, **changes):
        return self.memory.get_all(self.launch(**changes))

    def result(self):
        return self.memory.get_all((self["out"], self["lse"]))

    def load(self, case):
        """Overwrites the inputs in place with those of a case of the same capacity, and the outputs with NaN."""
        q_latent, q_rope = case.split(case.q)
        inputs = {"q_latent": q_latent, "q_rope": q_rope, "page_table": case.page_table, "kv_lengths": case.kv_lengths}
        for name, values in inputs.items():
            self.memory.write(self[name], values)
        self.memory.write(self["cache"].data, case.pool)
        self["out"][...] = np.nan
        self["lse"][...] = np.nan

    def assert_nothing_written(self):
        for array in (*self.result(), self.memory.get(self["workspace"])):
            assert (bits(array) == -1).all()

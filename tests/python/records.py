"""What the tests of tuning share: a folder of records, and small calls to apply them to."""

import functools
import json

import numpy as np
import pytest

import latentia as lt
from latentia import tuning
from latentia.bench import workload
from latentia.bench.cases import parse_case
from latentia.bench.runner import EngineCalls, Options, new_workload
from latentia.cli.timing import open_machine
from latentia.tuning.records import RecordFile

MLA = {"op": "mla_decode", "heads": 16, "batch": 3, "kv_len": 1000}
SPARSE = {"op": "mla_sparse_decode", "heads": 16, "batch": 3, "topk": 512, "slots": 2048, "layout": "fp8_656"}
ATTENTION = {"op": "attention_decode", "heads": 8, "kv_heads": 2, "dim": 64, "batch": 3, "kv_len": 1000}
Q8 = {"op": "q8_matmul", "rows": 256, "cols": 2048, "tokens": 3}
LINES = [MLA, SPARSE, ATTENTION, Q8]

every_operator = pytest.mark.parametrize("line", LINES, ids=lambda line: line["op"])


def shape_of(line):
    return parse_case(json.dumps(line)).shape


class Records:
    """A device's file, in a folder that dispatch is using."""

    def __init__(self, folder, device):
        self.folder, self.device = folder, device
        self.file = RecordFile(folder, device)
        self.machine = open_machine(device)

    def add(self, *entries):
        for entry in entries:
            self.file.add(entry)
        tuning.set_folder(self.folder)

    def write(self, content):
        self.file.path.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
        tuning.set_folder(self.folder)

    def call(self, line):
        return UnplannedCall(shape_of(line), self.machine)


class UnplannedCall:
    def __init__(self, shape, machine):
        self._operator, self._machine = shape.operator, machine
        self.run = EngineCalls(new_workload(shape, machine), Options()).new_call(0, planned=False)
        self.plan = functools.partial(getattr(lt, f"plan_{shape.operator}"), **self.run.keywords)

    def decision(self, **options):
        with tuning.watch() as decisions:
            self.run(**options)
        [decision] = decisions
        return decision

    def out_bytes(self):
        return np.asarray(self._machine.download(self.run.keywords["out"])).tobytes()

    def bits(self, **options):
        self.run(**options)
        return self.out_bytes()

    def other_kernel(self, splits):
        """The last listed one that serves the call, and that the cost model does not choose."""
        untuned = self.plan(splits=splits).kernel
        for kernel in reversed(lt.kernels()):
            try:
                if kernel.name != untuned:
                    return self.plan(kernel=kernel.name, splits=splits).kernel
            except (ValueError, NotImplementedError):
                continue
        return pytest.skip("only one kernel serves this call here")

    def entry(self, **changes):
        """A record that differs from the cost model in both kernel and splits."""
        shape = self.decision().shape
        return {"operator": self._operator, "shape": shape, "kernel": self.other_kernel(3), "splits": 3} | changes


def open_records(folder, backend, monkeypatch):
    if backend == "cuda" and not pytest.importorskip("torch").cuda.is_available():
        pytest.skip("this PyTorch cannot use the GPU")
    monkeypatch.setattr(workload, "MAX_BUFFER_SETS", 2)
    tuning.set_folder(folder)
    yield Records(folder, next(device for device in lt.devices() if device.backend == backend))
    tuning.set_folder(None)

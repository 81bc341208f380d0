"""Times the dual-path cases at several divisions of their keys: `python -m benchmarks.divisions`.

It checks no result. test_benchmark_cases.py checks these cases at the planner's division.
"""

import dataclasses
import functools
import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import latentia as lt
from benchmarks.runs import DIVISIONS, Division
from latentia.bench.cases import GPU_CASES, Case, read_cases
from latentia.bench.dual_path import DualPathWorkload
from latentia.bench.labels import label
from latentia.bench.machines import Call, Machine
from latentia.bench.shapes import DTYPES, DualPathShape
from latentia.cli.timing import UsageError, choose_device, open_machine

SWEPT = ("128h 1q 128x512 prefix=8192", "128h 64q 8x4096")
SHARES = (0, 1 / 4, 1 / 2, 5 / 8, 3 / 4, 7 / 8, 1)


class CaseTimer:
    """Every division reads the same buffers, since a call reads only `length` positions of an expanded cache."""

    def __init__(self, name: str, shape: DualPathShape, machine: Machine, *, sweeps: bool) -> None:
        self._name, self._shape, self._machine = name, shape, machine
        self._shares = SHARES if sweeps else ()
        self._positions = shape.prefix or shape.context
        groups = 1 if shape.prefix else shape.batch
        self._position_bytes = groups * shape.heads * (shape.width + shape.value_dim) * DTYPES[shape.dtype].itemsize

        work = DualPathWorkload(shape, machine)
        self._choice = work.expansion
        if sweeps:
            work.expansion = dataclasses.replace(self._choice, length=self._positions)
        self._sets = [work.new_arguments(buffer_set) | work.new_results() for buffer_set in range(work.sets)]

    def divisions(self) -> Iterator[Division]:
        choice, prefix = self._choice, self._shape.prefix
        planned = self._time_dual_path("planned", choice.length, choice.shared_prefix)
        yield dataclasses.replace(planned, estimated_us=round(choice.estimated_us, 2))
        for share in self._shares:
            yield self._time_dual_path("swept", round(share * self._positions), prefix)
        yield dataclasses.replace(self._time_dual_path("latent", 0, 0), estimated_us=round(choice.latent_us, 2))
        if choice.length:
            yield self._time("extend", list(map(self._extension, self._sets)), choice.length)
        if prefix:
            sets = list(map(self._mla_arguments, self._sets))
            yield self._time("mla", self._planned_calls("mla", sets))
            yield self._time("mla_shared", self._planned_calls("mla", sets, shared_prefix=prefix))

    def _time_dual_path(self, kind: str, length: int, shared_prefix: int) -> Division:
        for arguments in self._sets if length else ():
            arguments["expanded"].length = length
        options = {"shared_prefix": shared_prefix} | ({} if length else {"expanded": None})
        return self._time(kind, self._planned_calls("dual_path_mla", self._sets, **options), length)

    def _extension(self, arguments: dict[str, Any]) -> Call:
        """Of the planner's whole prefix, or of a ring by one step."""
        extend = functools.partial(arguments["expanded"].extend, arguments["cache"])
        table, weights, length = arguments["page_table"], (arguments["w_k"], arguments["w_v"]), self._choice.length
        if self._shape.prefix:
            return functools.partial(extend, table[0], length, *weights, tokens=length, restart=True)
        return functools.partial(extend, table, arguments["kv_lengths"], *weights, tokens=self._shape.q_len)

    def _mla_arguments(self, arguments: dict[str, Any]) -> dict[str, Any]:
        shape, machine = self._shape, self._machine
        rows = *shape.token_shape, shape.heads, shape.latent_dim
        return {name: arguments[name] for name in ("cache", "page_table", "kv_lengths", "lse")} | {
            "q_latent": machine.normal(rows, shape.dtype),
            "q_rope": machine.copy(arguments["q_rope"]),
            "out": machine.nans(rows, shape.dtype),
            "scale": (shape.latent_dim + shape.rope_dim) ** -0.5,
        }

    def _planned_calls(self, operator: str, sets: list[dict[str, Any]], **options: Any) -> list[Call]:
        plan = getattr(lt, f"plan_{operator}")(**sets[0] | options)
        options |= {"plan": plan, "workspace": self._machine.empty_bytes(plan.workspace_bytes)}
        return [functools.partial(getattr(lt, operator), **arguments | options) for arguments in sets]

    def _time(self, kind: str, calls: list[Call], length: int = 0) -> Division:
        calls[0]()  # loads the kernels before the capture
        [timing] = self._machine.time([calls])
        share, nbytes = length / self._positions, length * self._position_bytes
        return Division(self._name, kind, self._machine.name, round(timing.us, 2), length, share, nbytes)


def _divisions(cases: Iterable[Case], swept: Sequence[str], machine: Machine) -> Iterator[Division]:
    shapes = {label(case): case.shape for case in cases if isinstance(case.shape, DualPathShape)}
    for name in dict.fromkeys([*swept, *shapes]):
        try:
            yield from CaseTimer(name, shapes[name], machine, sweeps=name in swept).divisions()
        except Exception as error:  # the cases after it still run
            yield Division(name, "failure", machine.name, error=f"{type(error).__name__}: {error}")


def measure(
    path: Path = DIVISIONS,
    machine: Machine | None = None,
    cases: Iterable[Case] | None = None,
    swept: Sequence[str] = SWEPT,
) -> int:
    """Returns an exit status. By default it times the listed cases on the first GPU, the swept ones first."""
    machine = machine or open_machine(choose_device("cuda"))
    status = 0
    with path.open("w", encoding="utf-8") as file:
        for division in _divisions(cases or read_cases(GPU_CASES), swept, machine):
            line = {key: value for key, value in dataclasses.asdict(division).items() if value is not None}
            print(json.dumps(line), file=file, flush=True)
            status |= division.error is not None
    return status


if __name__ == "__main__":
    try:
        sys.exit(measure())
    except UsageError as error:
        sys.exit(str(error))

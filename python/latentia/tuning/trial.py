"""One shape's buffers, on which any kernel and split count can be planned, timed and checked."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import latentia as lt
from latentia.bench.machines import Call, Machine
from latentia.bench.runner import EngineCalls, Options, new_workload
from latentia.bench.shapes import CaseShape
from latentia.tuning.dispatch import watch


class Choice(NamedTuple):
    kernel: str
    splits: int | None = None  # None leaves them to the kernel

    def __str__(self) -> str:
        return self.kernel if self.splits is None else f"{self.kernel}/{self.splits}"


class Trial:
    """Records must be off while it is made, as it takes the call's own choice for the cost model's."""

    def __init__(self, shape: CaseShape, machine: Machine) -> None:
        self._machine = machine
        self._work = new_workload(shape, machine)
        with watch() as decisions:
            self._calls = EngineCalls(self._work, Options())
        self.described: dict[str, Any] = decisions[0].shape  # as a record has it
        self.untuned = Choice(decisions[0].kernel)
        self._plan = getattr(lt, f"plan_{shape.operator}")
        self._first_call = self._calls.new_call(0)
        self._workspace = self._first_call.keywords["workspace"]
        self._prepared: dict[Choice, Any] = {}

    def accepts(self, choice: Choice) -> bool:
        try:
            self._options(choice)
        except NotImplementedError:
            return False
        return True

    def time_round(self, choices: Sequence[Choice]) -> list[float]:
        for choice in choices:
            if choice not in self._prepared:
                calls = self._forced(choice, self._buffer_sets)
                calls[0]()  # loads the kernel
                self._prepared[choice] = self._machine.prepare(calls), calls  # a graph does not own its workspace
        return self._machine.time_round([self._prepared[choice][0] for choice in choices])

    def check(self, choice: Choice) -> None:
        """Raises WrongResultError. The buffers are new, so no other choice's result can pass for this one's."""
        [call] = self._forced(choice, [self._calls.new_call(0)])
        self._work.check_own(0, call())

    @functools.cached_property
    def _buffer_sets(self) -> list[functools.partial[Any]]:
        return [self._first_call, *map(self._calls.new_call, range(1, self._work.sets))]

    def _forced(self, choice: Choice, calls: Sequence[functools.partial[Any]]) -> list[Call]:
        options = self._options(choice)
        return [functools.partial(call, **options) for call in calls]

    def _options(self, choice: Choice) -> dict[str, Any]:
        forced = choice._asdict() | {"plan": None}
        needed = self._plan(**self._first_call.keywords | forced).workspace_bytes
        if len(self._workspace) < needed:
            self._workspace = self._machine.empty_bytes(needed)
        return forced | {"workspace": self._workspace}

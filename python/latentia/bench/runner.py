"""Runs one case: checks Latentia and the installed peers against the reference, then times them."""

import dataclasses
import functools
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import latentia as lt
from latentia.bench.attention import AttentionWorkload
from latentia.bench.cases import RECORDED_DEVICE, Case, Result
from latentia.bench.copies import CopyWorkload, new_copy_workload
from latentia.bench.dense import DenseWorkload, QuantisedDenseWorkload
from latentia.bench.dual_path import DualPathWorkload
from latentia.bench.machines import Call, Cpu, Gpu, Machine
from latentia.bench.peers import Peer
from latentia.bench.q8 import Q8Workload
from latentia.bench.shapes import AnyShape, AttentionShape, CopyShape, DualPathShape, MlaShape, Q8Shape
from latentia.bench.sparse import SparseWorkload
from latentia.bench.workload import Contender, Workload, WrongResultError

TRIAL_SECONDS = 0.1
CLOSE_TO_FASTEST = 1.25
# These multiply weights that are not Q8_0, so they are reported but are never the best peer.
FLOAT_YARDSTICK = "cublas_bf16"
_YARDSTICKS = (FLOAT_YARDSTICK, "cublas_int8_unscaled")


@dataclass(frozen=True)
class Options:
    kernel: str | None = None
    splits: int | None = None
    batch_invariant: bool = False
    foreign_kernel: bool = False
    host_time: bool = False
    variants: bool = False
    check: bool = True


class EngineCalls:
    """Calls the operator as an engine does: one plan and one workspace serve every buffer set."""

    def __init__(self, work: Workload, options: Options) -> None:
        self._work = work
        self._options: dict[str, Any] = {"kernel": options.kernel, "splits": options.splits}
        if not isinstance(work, Q8Workload):
            self._options["batch_invariant"] = options.batch_invariant
        self._operator = getattr(lt, work.shape.operator)
        self.plan = getattr(lt, f"plan_{work.shape.operator}")(**self._new_arguments(0))
        self.kernel: str = self.plan.kernel
        self._workspace = work.machine.empty_bytes(self.plan.workspace_bytes)

    def new_call(self, buffer_set: int, *, planned: bool = True) -> functools.partial[Any]:
        """Makes a buffer set. A call that is not planned is given only `out`."""
        results = self._work.new_results()
        given = results | {"plan": self.plan, "workspace": self._workspace} if planned else {"out": results["out"]}
        arguments = self._new_arguments(buffer_set) | given
        return functools.partial(self._operator, **arguments)

    def _new_arguments(self, buffer_set: int) -> dict[str, Any]:
        return self._work.new_arguments(buffer_set) | self._options


def new_workload(shape: AnyShape, machine: Machine) -> Workload:
    if isinstance(shape, CopyShape):
        return new_copy_workload(shape, machine)
    if isinstance(shape, Q8Shape):
        return Q8Workload(shape, machine)
    if isinstance(shape, DualPathShape):
        return DualPathWorkload(shape, machine)
    if isinstance(shape, AttentionShape):
        return AttentionWorkload(shape, machine)
    if isinstance(shape, MlaShape):
        return (DenseWorkload if shape.cache == "plain" else QuantisedDenseWorkload)(shape, machine)
    return SparseWorkload(shape, machine)


def _trial_seconds(call: Call) -> float:
    """The best time of a call on the CPU, from as many repeats as fit in a moment."""
    times: list[float] = []
    while sum(times) < TRIAL_SECONDS:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return min(times)


def _finalists(work: Workload, peer: Peer, errors: dict[str, str]) -> list[Contender]:
    """A peer's fastest correct form, and the runner-up if a short trial cannot tell them apart."""
    trials: list[tuple[float, Contender]] = []
    for contender in peer.forms(work):
        try:
            call = contender.new_call(0)
            (contender.simpler_work or work).check(0, contender.to_out(call()))
        except (WrongResultError, RuntimeError, TypeError, AssertionError) as error:  # how the peers refuse a call
            errors[f"{peer.name} ({contender.form})"] = str(error)
            continue
        seconds = _trial_seconds(call) if isinstance(work.machine, Cpu) else 0  # a GPU peer has one form
        trials = sorted([*trials, (seconds, contender)], key=lambda trial: trial[0])[:2]
    return [contender for seconds, contender in trials if seconds <= CLOSE_TO_FASTEST * trials[0][0]]


def _measure(work: Workload, peers: Sequence[Peer], options: Options) -> Result:
    machine = work.machine
    sets = range(work.sets)
    ours = work if isinstance(work, CopyWorkload) else EngineCalls(work, options)
    calls = list(map(ours.new_call, sets))
    first_result = calls[0]()
    if options.check:
        work.check_own(0, first_result)

    errors: dict[str, str] = {}
    rivals = [(peer.name, form) for peer in peers for form in _finalists(work, peer, errors)]
    timing, *rival_timings = machine.time([calls, *(list(map(form.new_call, sets)) for _, form in rivals)])
    if options.check:  # back-to-back calls overlap and share a workspace, unlike the first
        work.check_own(timing.last_set, timing.last_result)
    slowest_first = sorted(zip(rivals, rival_timings, strict=True), key=lambda pair: -pair[1].us)
    fastest = {peer: (form.form, rival.us) for (peer, form), rival in slowest_first}

    extras: dict[str, Any] = {}
    if options.foreign_kernel and isinstance(machine, Gpu):
        extras["after_foreign_us"], extras["foreign_us"] = machine.time_after_foreign_kernel(calls)
    if options.host_time and isinstance(machine, Gpu):
        extras["host_us"] = machine.time_host(ours.new_call(0, planned=False))
        extras["host_planned_us"] = machine.time_host(calls[0])
    return Result(
        us=round(timing.us, 2),
        kernel=ours.kernel,
        device=machine.name,
        live_us={peer: round(us, 2) for peer, (_, us) in fastest.items()} or None,
        live_forms={peer: form for peer, (form, _) in fastest.items()} or None,
        peer_errors=errors or None,
        **{key: round(us, 2) for key, us in extras.items()},
    )


def q8_variants(shape: Q8Shape) -> dict[str, Q8Shape]:
    """A case in each other arithmetic that is timed beside it."""
    if shape.activations == "int8":
        return {}
    variants = {
        "fp32": dataclasses.replace(shape, dtype="fp32"),
        "int8": dataclasses.replace(shape, activations="int8"),
    }
    return {name: variant for name, variant in variants.items() if variant != shape}


def _with_variants(shape: AnyShape, machine: Machine, result: Result, check: bool) -> Result:
    variants = {}
    for name, variant in q8_variants(shape).items() if isinstance(shape, Q8Shape) else ():
        timed = _measure(new_workload(variant, machine), [], Options(check=check))
        variants[name] = {"us": timed.us, "kernel": timed.kernel}
    return dataclasses.replace(result, variants=variants or None)


def peer_times(case: Case, result: Result) -> dict[str, float]:
    """A peer's live time replaces its recorded one, and recorded times count only on the GPU model they came from."""
    return (case.recorded_us if result.device == RECORDED_DEVICE else {}) | (result.live_us or {})


def with_best_peer(case: Case, result: Result) -> Result:
    live_us = result.live_us or {}
    peers_us = {peer: us for peer, us in peer_times(case, result).items() if peer not in _YARDSTICKS}
    if not peers_us or result.us is None:
        return result
    best = min(peers_us, key=peers_us.__getitem__)
    return dataclasses.replace(
        result,
        best_peer=best,
        best_peer_us=peers_us[best],
        best_peer_source="live" if best in live_us else "recorded",
        ratio=round(peers_us[best] / result.us, 3),
    )


def run_case(case: Case, machine: Machine, peers: Sequence[Peer], options: Options) -> Result:
    """Reports a case's failure in its result, so that the cases after it still run."""
    if case.shape is None:
        return Result(device=machine.name, skipped=f"Latentia has no operator {case.op}")
    for kernel in lt.kernels():
        if kernel.name == options.kernel and kernel.operator != case.shape.operator:
            return Result(device=machine.name, skipped=f"{kernel.name} is not a kernel of {case.shape.operator}")
    try:
        result = with_best_peer(case, _measure(new_workload(case.shape, machine), peers, options))
        return _with_variants(case.shape, machine, result, options.check) if options.variants else result
    except NotImplementedError as refusal:
        return Result(device=machine.name, skipped=str(refusal))
    except (WrongResultError, ValueError, RuntimeError, MemoryError) as error:
        return Result(device=machine.name, error=str(error))

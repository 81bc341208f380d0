"""What the commands that time cases share: choosing a device, cases and options, and running the cases."""

import argparse
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.progress import MofNCompleteColumn, Progress

import latentia as lt
from latentia.bench.cases import CPU_CASES, GPU_CASES, Case, Result, read_cases
from latentia.bench.labels import label
from latentia.bench.machines import CAREFUL, Cpu, Gpu, Machine, Pace
from latentia.bench.peers import Peer
from latentia.bench.runner import Options, run_case
from latentia.cli.info import device_id
from latentia.cli.tables import new_console


class UsageError(Exception):
    """Options that this machine or this case list cannot serve."""


def choose_device(wanted: str | None) -> lt.DeviceInfo:
    cpu, *gpus = devices = lt.devices()
    if wanted is None:
        return gpus[0] if gpus else cpu
    for device in devices:
        if wanted in (device.backend, device_id(device)):
            return device
    raise UsageError(f"--device {wanted}: the devices here are {', '.join(map(device_id, devices))}")


def choose_cases(path: Path | None, groups: list[str] | None, backend: str) -> list[Case]:
    if not groups:
        return read_cases(path or (CPU_CASES if backend == "cpu" else GPU_CASES))
    return in_groups(read_cases(path) if path else read_cases(GPU_CASES) + read_cases(CPU_CASES), groups)


def in_groups(cases: list[Case], groups: list[str] | None) -> list[Case]:
    if not groups:
        return cases
    known = dict.fromkeys(case.group for case in cases)
    for group in groups:
        if group not in known:
            raise UsageError(f"--group {group}: the groups are {', '.join(known)}")
    return [case for case in cases if case.group in groups]


def choose_options(arguments: argparse.Namespace, backend: str) -> Options:
    """Those that are passed to the operator."""
    kernels = [kernel.name for kernel in lt.kernels() if kernel.backend == backend and kernel.available]
    if arguments.kernel not in (None, *kernels):
        raise UsageError(f"--kernel {arguments.kernel}: the kernels for this device are {', '.join(kernels)}")
    if arguments.splits is not None and arguments.splits < 1:
        raise UsageError(f"--splits {arguments.splits}: it must be at least 1")
    return Options(kernel=arguments.kernel, splits=arguments.splits, batch_invariant=arguments.batch_invariant)


def open_machine(device: lt.DeviceInfo, pace: Pace = CAREFUL) -> Machine:
    if device.backend == "cpu":
        return Cpu(device.name, device.processors, pace)
    try:
        return Gpu(device.name, device.index, pace)
    except ImportError as error:
        raise UsageError(f"timing a GPU needs PyTorch with CUDA ({error}); install it, or use --device cpu") from None


def with_progress(cases: list[Case], *, hidden: bool) -> Iterator[Case]:
    console = new_console(stderr=True)
    columns = *Progress.get_default_columns()[:2], MofNCompleteColumn()
    hidden = hidden or not console.is_terminal
    # No refresh thread: it would take the interpreter's lock from the calls being timed.
    with Progress(*columns, console=console, auto_refresh=False, transient=True, disable=hidden) as progress:
        task = progress.add_task("", total=len(cases))
        for done, case in enumerate(cases):
            progress.update(task, description=label(case), completed=done, refresh=True)
            yield case


def run_cases(
    cases: list[Case], machine: Machine, peers: Sequence[Peer], options: Options, *, quiet: bool
) -> Iterator[Result]:
    for case in with_progress(cases, hidden=quiet):
        yield run_case(case, machine, peers, options)

"""Check the kernels against the reference, then time them beside other libraries."""

import argparse
import json
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from rich.progress import MofNCompleteColumn, Progress

import latentia as lt
from latentia.bench.cases import CPU_CASES, GPU_CASES, Case, Result, parse_case, read_cases
from latentia.bench.draw import draw_cases
from latentia.bench.machines import CAREFUL, QUICK, Cpu, Gpu, Machine, Pace
from latentia.bench.peers import Peer, installed_peers
from latentia.bench.runner import Options, run_case
from latentia.bench.shapes import CaseError, Q8Shape
from latentia.cli.info import describe, device_id
from latentia.cli.report import label, print_report
from latentia.cli.tables import new_console
from latentia.roofline.floor import device_limits, with_floor


class UsageError(Exception):
    """Options that this machine or this case list cannot serve."""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("--cases", type=Path, metavar="FILE", help="one JSON object a line (default: the shipped list for the device)")
    add("--group", action="extend", nargs="+", metavar="NAME", help="run only these groups")
    add("--draw", type=int, metavar="N", help="run N random cases that are not shipped, and rank them as --rank does")
    add("--seed", type=int, default=0, help="of --draw (default: %(default)s)")
    add("--rank", action="store_true", help="give each case its floor on this device, and put the furthest first")
    add("--quick", action="store_true", help="time briefly, without the check, the peers or the Q8_0 variants")
    add("--no-check", action="store_true", help="do not compare Latentia's results with the reference")
    add("--json", action="store_true", help="print each case's line back with its results, instead of a table")
    add("--device", help="cpu, cuda or cuda:N (default: the first GPU, else the CPU; OMP_NUM_THREADS sets its threads)")
    add("--kernel", metavar="NAME", help="force one of the kernels that `latentia info` lists")
    add("--splits", type=int, metavar="N", help="force the number of splits of the keys or columns")
    add("--batch-invariant", action="store_true", help="time calls with batch_invariant=True")
    add("--no-peers", action="store_true", help="do not time the peers that are installed")
    add("--activations", choices=("float", "int8"), help="Q8_0: time every case with these")
    add("--no-variants", action="store_true", help="Q8_0: do not also time each case in fp32 and with int8 activations")
    add("--foreign-kernel", action="store_true", help="GPU: also time calls with another library's kernel between them")
    add("--host-time", action="store_true", help="GPU: also report the host time of an eager call")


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
    return _in_groups(read_cases(path) if path else read_cases(GPU_CASES) + read_cases(CPU_CASES), groups)


def _in_groups(cases: list[Case], groups: list[str] | None) -> list[Case]:
    if not groups:
        return cases
    known = dict.fromkeys(case.group for case in cases)
    for group in groups:
        if group not in known:
            raise UsageError(f"--group {group}: the groups are {', '.join(known)}")
    return [case for case in cases if case.group in groups]


def _drawn_cases(arguments: argparse.Namespace, backend: str) -> list[Case]:
    if arguments.draw < 1:
        raise UsageError(f"--draw {arguments.draw}: it must be at least 1")
    if arguments.cases:
        raise UsageError("--draw and --cases both say what to run; give one of them")
    return _in_groups(draw_cases(arguments.draw, arguments.seed, backend), arguments.group)


def choose_options(arguments: argparse.Namespace, backend: str) -> Options:
    kernels = [kernel.name for kernel in lt.kernels() if kernel.backend == backend and kernel.available]
    if arguments.kernel not in (None, *kernels):
        raise UsageError(f"--kernel {arguments.kernel}: the kernels for this device are {', '.join(kernels)}")
    if arguments.splits is not None and arguments.splits < 1:
        raise UsageError(f"--splits {arguments.splits}: it must be at least 1")
    if backend == "cpu" and (arguments.foreign_kernel or arguments.host_time):
        raise UsageError("--foreign-kernel and --host-time need a GPU")
    skips_variants = arguments.no_variants or arguments.quick or arguments.draw
    return Options(
        kernel=arguments.kernel,
        splits=arguments.splits,
        batch_invariant=arguments.batch_invariant,
        foreign_kernel=arguments.foreign_kernel,
        host_time=arguments.host_time,
        variants=not (arguments.kernel or arguments.splits or arguments.activations or skips_variants),
        check=not (arguments.no_check or arguments.quick),
    )


def open_machine(device: lt.DeviceInfo, pace: Pace = CAREFUL) -> Machine:
    if device.backend == "cpu":
        return Cpu(device.name, device.processors, pace)
    try:
        return Gpu(device.name, device.index, pace)
    except ImportError as error:
        raise UsageError(f"timing a GPU needs PyTorch with CUDA ({error}); install it, or use --device cpu") from None


def _load_peers(backend: str) -> list[Peer]:
    try:
        return installed_peers(backend)
    except ImportError as error:
        raise UsageError(f"a peer is installed but does not load ({error}); repair it, or use --no-peers") from None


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


def _with_activations(case: Case, activations: str | None) -> Case:
    if activations is None or not isinstance(case.shape, Q8Shape):
        return case
    return parse_case(json.dumps(case.line | {"activations": activations}))


def run(arguments: argparse.Namespace) -> int:
    try:
        device = choose_device(arguments.device)
        if arguments.draw is None:
            cases = choose_cases(arguments.cases, arguments.group, device.backend)
        else:
            cases = _drawn_cases(arguments, device.backend)
        options = choose_options(arguments, device.backend)
        machine = open_machine(device, QUICK if arguments.quick else CAREFUL)
        peers = [] if arguments.no_peers or arguments.quick else _load_peers(device.backend)
    except (UsageError, CaseError) as error:
        print(f"latentia bench: {error}", file=sys.stderr)
        return 2

    cases = [_with_activations(case, arguments.activations) for case in cases]
    limits = device_limits(machine) if arguments.rank or arguments.draw else None
    outcomes = []
    for case, result in zip(cases, run_cases(cases, machine, peers, options, quiet=arguments.json), strict=True):
        outcomes.append(with_floor(case, result, limits) if limits else (case, result))
        if arguments.json:
            print(Case.to_json(*outcomes[-1]), flush=True)
    if not arguments.json:
        print_report(describe(device), outcomes)
    return 1 if any(result.error is not None for _, result in outcomes) else 0

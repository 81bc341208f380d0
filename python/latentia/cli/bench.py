"""Check the kernels against the reference, then time them beside other libraries."""

import argparse
import dataclasses
import json
import sys
from pathlib import Path

from latentia.bench.cases import Case, parse_case
from latentia.bench.draw import draw_cases
from latentia.bench.machines import CAREFUL, QUICK
from latentia.bench.peers import Peer, installed_peers
from latentia.bench.runner import Options
from latentia.bench.shapes import CaseError, Q8Shape
from latentia.cli.info import describe
from latentia.cli.report import print_report
from latentia.cli.timing import (
    UsageError,
    choose_cases,
    choose_device,
    choose_options,
    in_groups,
    open_machine,
    run_cases,
)
from latentia.roofline.floor import device_limits, with_floor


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


def _drawn_cases(arguments: argparse.Namespace, backend: str) -> list[Case]:
    if arguments.draw < 1:
        raise UsageError(f"--draw {arguments.draw}: it must be at least 1")
    if arguments.cases:
        raise UsageError("--draw and --cases both say what to run; give one of them")
    return in_groups(draw_cases(arguments.draw, arguments.seed, backend), arguments.group)


def _choose_all_options(arguments: argparse.Namespace, backend: str) -> Options:
    if backend == "cpu" and (arguments.foreign_kernel or arguments.host_time):
        raise UsageError("--foreign-kernel and --host-time need a GPU")
    skips_variants = arguments.no_variants or arguments.quick or arguments.draw
    return dataclasses.replace(
        choose_options(arguments, backend),
        foreign_kernel=arguments.foreign_kernel,
        host_time=arguments.host_time,
        variants=not (arguments.kernel or arguments.splits or arguments.activations or skips_variants),
        check=not (arguments.no_check or arguments.quick),
    )


def _load_peers(backend: str) -> list[Peer]:
    try:
        return installed_peers(backend)
    except ImportError as error:
        raise UsageError(f"a peer is installed but does not load ({error}); repair it, or use --no-peers") from None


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
        options = _choose_all_options(arguments, device.backend)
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

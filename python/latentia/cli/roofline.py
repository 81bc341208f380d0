"""Measure the device's memory bandwidth and arithmetic rates, and show how near each case comes to them."""

import argparse
import dataclasses
import json
import os
import sys
from collections import defaultdict
from pathlib import Path

from rich.table import Table

from latentia.bench.cases import Case, Result
from latentia.bench.labels import label
from latentia.bench.runner import Options
from latentia.bench.shapes import CaseError
from latentia.cli.info import describe
from latentia.cli.report import failure_notes
from latentia.cli.tables import new_console, new_table
from latentia.cli.timing import UsageError, choose_cases, choose_device, open_machine, run_cases
from latentia.roofline.model import Point, Roofs, place
from latentia.roofline.probes import measure_roofs

PLOT_FORMATS = (".png", ".svg", ".pdf")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("--cases", type=Path, metavar="FILE", help="a case file of `latentia bench` (default: the device's list)")
    add("--group", action="extend", nargs="+", metavar="NAME", help="place only these groups")
    add("--device", help="cpu, cuda or cuda:N (default: the first GPU, else the CPU)")
    add(
        "--plot", type=Path, default=Path("roofline.png"), metavar="FILE", help="PNG, SVG or PDF (default: %(default)s)"
    )
    add("--json", action="store_true", help="print one JSON object, instead of the tables")


def _check_plot_path(path: Path) -> None:
    """Before the timing, which can take minutes."""
    if path.suffix.lower() not in PLOT_FORMATS or path.is_dir():
        raise UsageError(f"--plot {path}: it must be a file whose name ends in {', '.join(PLOT_FORMATS)}")
    if not (path.parent.is_dir() and os.access(path if path.exists() else path.parent, os.W_OK)):
        raise UsageError(f"--plot {path}: its folder does not exist, or it cannot be written")


def _roof_table(roofs: Roofs) -> Table:
    table = new_table(["Roof", "Measured", "Ridge, FLOP/byte", "Method"], numeric=("Measured", "Ridge, FLOP/byte"))
    table.add_row("memory", f"{roofs.memory.per_second / 1e9:.1f} GB/s", "", roofs.memory.method)
    for name, roof in roofs.rates.items():
        table.add_row(name, f"{roof.per_second / 1e12:.4g} TFLOPS", f"{roofs.ridge(name):.1f}", roof.method)
    return table


def _case_table(outcomes: list[tuple[Case, Result]], groups: dict[str, dict[int, Point]]) -> Table:
    numbers = ("FLOP/byte", "TFLOPS", "us", "Roof us", "Of roof")
    table = new_table(["#", "Case", "Kernel", "Bound", *numbers], numeric=("#", *numbers))
    for group, points in groups.items():
        table.add_row("", group, style="bold")
        for number, point in points.items():
            case, result = outcomes[number - 1]
            times = f"{result.us:.1f}", f"{point.roof_us:.1f}", f"{point.of_roof:.0%}"
            rates = f"{point.flops_per_byte:.1f}", f"{point.tflops:.3g}"
            table.add_row(str(number), label(case), result.kernel, point.bound, *rates, *times)
    return table


def _as_json(
    device: str, roofs: Roofs, outcomes: list[tuple[Case, Result]], groups: dict[str, dict[int, Point]]
) -> str:
    lines = [json.loads(case.to_json(result)) for case, result in outcomes]
    for points in groups.values():
        for number, point in points.items():
            lines[number - 1] |= dataclasses.asdict(point)
    return json.dumps({"device": device, **dataclasses.asdict(roofs), "cases": lines}, indent=1)


def run(arguments: argparse.Namespace) -> int:
    try:
        _check_plot_path(arguments.plot)
        device = choose_device(arguments.device)
        cases = choose_cases(arguments.cases, arguments.group, device.backend)
        machine = open_machine(device)
    except (UsageError, CaseError) as error:
        print(f"latentia roofline: {error}", file=sys.stderr)
        return 2

    roofs = measure_roofs(machine)
    console = new_console(stderr=arguments.json)
    if not arguments.json:
        console.print(describe(device), _roof_table(roofs))
        if "16-bit" not in roofs.rates:
            console.print("PyTorch would measure the bf16 and int8 rates. Without them, a case can pass its roof.")
    outcomes = list(zip(cases, run_cases(cases, machine, [], Options(), quiet=arguments.json), strict=True))
    groups: dict[str, dict[int, Point]] = defaultdict(dict)
    for number, (case, result) in enumerate(outcomes, start=1):
        if case.shape is not None and result.us is not None:
            groups[case.group][number] = place(case.shape, result.us, roofs)
    if arguments.json:
        print(_as_json(device.name, roofs, outcomes, groups))
    elif groups:
        console.print(_case_table(outcomes, groups))
    if any(point.of_roof > 1 for points in groups.values() for point in points.values()):
        console.print("A roof is what a library reached, so a case can pass it.")
    for note in failure_notes(outcomes):
        console.print(note)

    from latentia.roofline.plot import draw  # Matplotlib would slow every command's start

    draw(describe(device), roofs, groups).savefig(arguments.plot)
    console.print(f"The plot is in {arguments.plot}")
    return 1 if any(result.error is not None for _, result in outcomes) else 0

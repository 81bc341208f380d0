"""Time the kernels on a model's shapes, and record the fastest for later calls."""

import argparse
import dataclasses
import json
import math
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import latentia as lt
from latentia import tuning
from latentia.bench.cases import Case, read_cases
from latentia.bench.labels import label
from latentia.bench.shapes import DTYPES, CaseError, CopyShape, DualPathShape
from latentia.bench.workload import WrongResultError
from latentia.cli.info import describe
from latentia.cli.tables import new_console, new_table
from latentia.cli.timing import UsageError, choose_device, open_machine, with_progress
from latentia.tuning.configs import PRESETS, ConfigError, load_config
from latentia.tuning.models import GRID_OF_BACKEND, Rank
from latentia.tuning.records import RecordError, RecordFile
from latentia.tuning.search import Tuner
from latentia.tuning.trial import Choice

_MODEL_OPTIONS = ("tp", "batch", "context", "prompt", "q_len", "dtype", "q8")

Report = dict[str, Any]  # what --json prints beside a case


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} must be a whole number from 1")
    return int(text)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--model", "--preset", "--config", help=f"a config.json, its folder, or one of {', '.join(PRESETS)}")
    add("--cases", type=Path, metavar="FILE", help="one JSON object a line, as for `latentia bench`")
    add("--show", action="store_true", help="list the device's records, and tune nothing")

    add = parser.add_argument
    add("--device", help="cpu, cuda or cuda:N (default: the first GPU, else the CPU; OMP_NUM_THREADS sets its threads)")
    add("--folder", type=Path, help="where the records are (default: LATENTIA_TUNING, else ~/.cache/latentia/tuning)")
    add("--replace", action="store_true", help="move a damaged or foreign file of records aside, and start a new one")
    add("--list", action="store_true", help="print the cases as a case file, and tune nothing")
    add("--json", action="store_true", help="print one JSON object a case or entry, instead of a table")

    add = parser.add_argument_group("with --model").add_argument
    sizes: dict[str, Any] = {"type": _count, "action": "extend", "nargs": "+", "metavar": "N"}
    add("--tp", type=_count, metavar="N", help="the tensor-parallel size (default: 1)")
    add("--batch", **sizes, help="requests in a decode step (default: powers of two)")
    add("--context", **sizes, help="their tokens, as the page table's width gives them (default: powers of two)")
    add("--q-len", **sizes, help="their query tokens (default: 1)")
    add("--prompt", **sizes, help="tokens in a prefill (default: powers of two)")
    add("--dtype", choices=DTYPES, help="of the activations (default: fp16 if the config says so, else bf16)")
    add("--q8", action="store_true", help="also tune q8_matmul on the model's matrices")


def _choose_cases(arguments: argparse.Namespace, backend: str) -> list[Case]:
    if arguments.cases:
        for name in _MODEL_OPTIONS:
            if getattr(arguments, name):
                raise UsageError(f"--{name.replace('_', '-')} goes with --model; a case file gives its own sizes")
        return read_cases(arguments.cases)
    sizes = {"batches": arguments.batch, "contexts": arguments.context, "prompts": arguments.prompt}
    given = {name: values for name, values in sizes.items() if values}
    if arguments.batch and arguments.context:
        given["most_bytes"] = math.inf
    if arguments.prompt:
        given["most_flops"] = math.inf
    grid = dataclasses.replace(GRID_OF_BACKEND[backend], drafts=arguments.q_len or (1,), **given)
    return Rank(load_config(arguments.model), arguments.tp or 1, grid, arguments.dtype).cases(q8=arguments.q8)


def _tune_case(case: Case, tuner: Tuner, records: RecordFile) -> Report:
    """Saves the case's record at once. A failure goes into its report, so that the cases after it still run."""
    if case.shape is None:
        return {"skipped": f"Latentia has no operator {case.op}"}
    if isinstance(case.shape, DualPathShape | CopyShape):
        return {"skipped": f"the tuner does not cover {case.shape.operator}"}
    try:
        outcome = tuner.tune(case.shape)
    except NotImplementedError as refusal:
        return {"skipped": str(refusal)}
    except (WrongResultError, ValueError, RuntimeError, MemoryError) as error:
        return {"error": str(error)}
    records.add(outcome.entry)
    wrong = "; ".join(f"{choice} {reason}" for choice, reason in outcome.wrong.items())
    return {
        **{key: outcome.entry[key] for key in ("kernel", "splits", "us", "untuned_us", "bucket")},
        "untuned_kernel": outcome.untuned.kernel,
        "tried_us": {str(choice): round(us, 2) for choice, us in outcome.tried_us.items()},
    } | ({"error": wrong} if wrong else {})


def _timing_cells(entry: dict[str, Any]) -> list[str]:
    return [
        str(Choice(entry["kernel"], entry.get("splits"))),
        str(entry.get("us", "")),
        str(entry.get("untuned_us", "")),
    ]


def _print_reports(reports: list[tuple[Case, Report]], summary: str) -> None:
    console = new_console()
    numeric = ("us", "untuned us", "speedup")
    table = new_table(["case", "kernel/splits", *numeric], numeric)
    speedups = []
    for case, report in reports:
        if "us" in report:
            speedups.append(report["untuned_us"] / report["us"])
            table.add_row(label(case), *_timing_cells(report), f"{speedups[-1]:.2f}")
    if speedups:
        console.print(table)
    for case, report in reports:
        for kind in report.keys() & {"skipped", "error"}:
            console.print(f"{kind}: {label(case)}: {report[kind]}")
    if speedups:
        faster = sum(speedup > 1 for speedup in speedups)
        mean = statistics.geometric_mean(speedups)
        console.print(f"{faster} of {len(speedups)} cases are faster than untuned; the geometric mean is {mean:.3f}x.")
    console.print(summary, soft_wrap=True)


def _show(records: RecordFile, as_json: bool) -> None:
    entries, skipped = records.read()["entries"], records.skipped()
    kernels = {kernel.name for kernel in lt.kernels()}
    for number, entry in enumerate(entries, start=1):
        if number not in skipped and entry["kernel"] not in kernels:
            skipped[number] = f"this build has no kernel {entry['kernel']}"
        if as_json:
            print(json.dumps({"entry": entry, "skipped": skipped.get(number)}))
    if as_json:
        return
    table = new_table(["entry", "operator", "bucket", "kernel/splits", "us", "untuned us"], ("us", "untuned us"))
    for number, entry in enumerate(entries, start=1):
        if number not in skipped:
            ranges = {name: f"{low}..{high}" for name, (low, high) in entry.get("bucket", {}).items()}
            sizes = " ".join(f"{name}={value}" for name, value in (entry["shape"] | ranges).items() if value)
            table.add_row(str(number), entry["operator"], sizes, *_timing_cells(entry))
    console = new_console()
    if table.rows:
        console.print(table)
    for number, reason in sorted(skipped.items()):
        console.print(f"entry {number} is not used: {reason}")
    console.print(f"{len(entries)} entries in {records.path}", soft_wrap=True)


def _record_file(folder: Path | None, device: lt.DeviceInfo) -> RecordFile:
    folder = folder or tuning.folder()
    if folder is None:
        raise UsageError("records are off, so there is no folder for them; give --folder, or set LATENTIA_TUNING")
    folder = folder.expanduser().absolute()
    if folder.is_file():
        raise UsageError(f"{folder} is a file; records need a folder, in which each device has its own file")
    return RecordFile(folder, device)


def _tune(arguments: argparse.Namespace, device: lt.DeviceInfo, cases: list[Case]) -> int:
    start = time.perf_counter()
    records = _record_file(arguments.folder, device)
    tuner = Tuner(device, open_machine(device))
    if moved := records.open_for_writing(replace=arguments.replace):
        print(f"latentia tune: moved the unusable {records.path} to {moved}", file=sys.stderr)

    reports: list[tuple[Case, Report]] = []
    folder_in_use = tuning.folder()
    tuning.set_folder(None)
    try:
        for case in with_progress(cases, hidden=arguments.json):
            if not (arguments.json or sys.stderr.isatty()):  # a log gets lines in place of the bar
                print(f"{len(reports) + 1}/{len(cases)} {label(case)}", file=sys.stderr)
            reports.append((case, _tune_case(case, tuner, records)))
            if arguments.json:
                print(json.dumps({"case": case.line} | reports[-1][1]), flush=True)
    finally:
        tuning.set_folder(folder_in_use)

    saved = sum("us" in report for _, report in reports)
    if not arguments.json:
        summary = f"{describe(device)}: {saved} records in {time.perf_counter() - start:.0f} s, saved to {records.path}"
        if records.path.parent != folder_in_use:
            summary += f"\nCalls use them with LATENTIA_TUNING={records.path.parent}"
        _print_reports(reports, summary if saved else "Nothing was recorded.")
    return 1 if not saved or any("error" in report for _, report in reports) else 0


def run(arguments: argparse.Namespace) -> int:
    try:
        device = choose_device(arguments.device)
        if arguments.show:
            _show(_record_file(arguments.folder, device), arguments.json)
            return 0
        cases = _choose_cases(arguments, device.backend)
        if not arguments.list:
            return _tune(arguments, device, cases)
        print(*(json.dumps(case.line) for case in cases), sep="\n")
        return 0
    except BrokenPipeError:
        raise
    except RecordError as error:
        print(f"latentia tune: {error}. It is unchanged; tune with --replace to move it aside.", file=sys.stderr)
    except (UsageError, CaseError, ConfigError, OSError) as error:
        print(f"latentia tune: {error}", file=sys.stderr)
    return 2

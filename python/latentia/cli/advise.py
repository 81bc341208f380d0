"""Say what holds a kernel back, from Nsight Compute's CSV export or by profiling one of the benchmark's cases."""

import argparse
import difflib
import json
import math
import shlex
import shutil
import sys
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

from latentia.advisor import AdvisorError
from latentia.advisor.catalog import FACTS, Catalog, Fact, read_catalog
from latentia.advisor.export import Launch, read_launches
from latentia.advisor.findings import Advice, Kernel, advise, gather_kernels
from latentia.advisor.profiler import collection_options, facts_of, profile_case
from latentia.advisor.text import print_advice, seconds
from latentia.bench.cases import GPU_CASES, Case, parse_case, read_cases
from latentia.bench.labels import label
from latentia.bench.shapes import CaseError, CopyShape
from latentia.cli.catalog import add_catalog_options, open_catalog
from latentia.cli.tables import new_console
from latentia.cli.timing import UsageError, choose_device, choose_options

ESSENTIAL_METRICS = ("duration", "dram_busy", "compute_busy")  # without which no kernel can be called at its limit


class _Verdict(NamedTuple):
    kernel: Kernel
    facts: dict[str, float]
    advice: Advice


def _positive(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text} is not a positive number")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    add = parser.add_argument
    add("profile", nargs="?", type=Path, metavar="CSV", help="what ncu --csv wrote, or - for the standard input")
    add("--match", metavar="TEXT", help="advise only on the kernels with this in their names")
    add("--launch", metavar="ID", help="advise only on the launch with this ID")
    add("--top", type=int, default=10, metavar="N", help="advise on the N kernels with most time (default: 10)")
    add("--json", action="store_true", help="print one JSON object for each kernel")
    add_catalog_options(parser)

    add = parser.add_argument_group("a case", "It supplies the facts. Without a CSV it is also profiled.").add_argument
    add("--case", help='a name that `latentia bench` prints, such as "16h 1q 8x4096", or a line of JSON')
    add("--cases", type=Path, metavar="FILE", help="the case file that holds it (default: the shipped list)")
    add("--device", help="cuda or cuda:N")
    add("--kernel", metavar="NAME", help="force one of the kernels that `latentia info` lists")
    add("--splits", type=int, metavar="N", help="force the number of splits")
    add("--batch-invariant", action="store_true", help="profile a call with batch_invariant=True")
    add("--save", type=Path, metavar="CSV", help="keep the profile")

    add = parser.add_argument_group("facts", "What a profile cannot show about the kernel with most time.").add_argument
    for name, fact in read_catalog([FACTS]).quantities.items():
        assert isinstance(fact, Fact)
        kind: dict[str, Any] = (
            {"action": "store_const", "const": 1} if fact.flag else {"type": _positive, "metavar": "N"}
        )
        add("--" + name.replace("_", "-"), dest=f"fact:{name}", help=fact.help, **kind)


def _find_case(wanted: str | None, path: Path | None) -> Case:
    if wanted and wanted.lstrip().startswith("{"):
        try:
            return parse_case(wanted)
        except CaseError as error:
            raise UsageError(f"--case: {error}") from None
    cases = {label(case): case for case in read_cases(path or GPU_CASES)}
    if wanted is None:
        if len(cases) == 1:
            return next(iter(cases.values()))
        raise UsageError(f"{path} has {len(cases)} cases; choose one, as with --case {next(iter(cases))!r}")
    if wanted not in cases:
        nearest = ", ".join(map(repr, difflib.get_close_matches(wanted, cases, cutoff=0)))
        raise UsageError(f"--case {wanted!r}: {path or 'the shipped list'} has no such case; the nearest are {nearest}")
    return cases[wanted]


def _chosen(launches: Iterable[Launch], arguments: argparse.Namespace) -> Iterator[Launch]:
    for launch in launches:
        if (arguments.match or "") in launch.kernel and arguments.launch in (None, launch.id):
            yield launch


def _read_kernels(path: Path, catalog: Catalog, arguments: argparse.Namespace) -> list[Kernel]:
    source = sys.stdin.fileno() if str(path) == "-" else path
    try:
        # The profiled program's own output, above the table, can hold any bytes.
        with open(source, encoding="utf-8-sig", errors="replace", closefd=source is path) as lines:
            kernels = gather_kernels(_chosen(read_launches(lines, catalog.metrics), arguments))
    except OSError as error:
        raise AdvisorError(f"{path}: {error.strerror}") from None
    except AdvisorError as error:
        raise AdvisorError(f"{path}: {error}") from None
    if not kernels:
        filters = [f" --{name} {value}" for name in ("match", "launch") if (value := getattr(arguments, name))]
        raise AdvisorError(f"{path}: it holds no launch{' for' * bool(filters)}{''.join(filters)}")
    return kernels


def _profile(case: Case, catalog: Catalog, arguments: argparse.Namespace) -> list[Kernel]:
    device = choose_device(arguments.device)
    if device.backend == "cpu":
        raise UsageError("profiling a case needs a GPU; `latentia roofline` shows how near the CPU is to its limits")
    if arguments.save and (arguments.save.is_dir() or not arguments.save.parent.is_dir()):
        raise UsageError(f"--save {arguments.save}: it must be a file in a folder that exists")
    with tempfile.TemporaryDirectory() as folder:
        export = Path(folder, "profile.csv")
        profile_case(catalog, case, device, choose_options(arguments, device.backend), export)
        if arguments.save:
            try:
                shutil.copyfile(export, arguments.save)
            except OSError as error:
                raise UsageError(f"--save {arguments.save}: {error.strerror}") from None
        return _read_kernels(export, catalog, arguments)


def _check_usage(arguments: argparse.Namespace) -> None:
    if arguments.top < 1:
        raise UsageError(f"--top {arguments.top}: it must be at least 1")
    if not (arguments.profile or arguments.case or arguments.cases):
        raise UsageError("give the CSV that ncu wrote, or a case to profile with --case")
    for name in ("device", "kernel", "splits", "batch_invariant", "save"):
        if arguments.profile and (value := getattr(arguments, name)) is not None and value is not False:
            hint = "; --match chooses among a file's kernels" * (name == "kernel")
            raise UsageError(f"--{name.replace('_', '-')} is for profiling a case, but a CSV is given{hint}")


def _kernels_and_facts(catalog: Catalog, arguments: argparse.Namespace) -> tuple[list[Kernel], dict[str, float]]:
    facts = {key[5:]: value for key, value in vars(arguments).items() if key.startswith("fact:") and value}
    if arguments.case or arguments.cases:
        case = _find_case(arguments.case, arguments.cases)
        if case.shape is None:
            raise UsageError(f"Latentia has no operator {case.op}")
        if isinstance(case.shape, CopyShape):
            raise UsageError(f"{case.op} only moves data, so `latentia roofline` says all there is to say of it")
        facts = facts_of(case.shape) | facts
        if not arguments.profile:
            return _profile(case, catalog, arguments), facts
    return _read_kernels(arguments.profile, catalog, arguments), facts


def _how_to_collect(catalog: Catalog) -> str:
    return f"Collect them with:\nncu {shlex.join(collection_options(catalog))} --log-file profile.csv YOUR_PROGRAM"


def _lacking(catalog: Catalog, kernel: Kernel) -> list[str]:
    return [catalog.metrics[name].names[0] for name in ESSENTIAL_METRICS if name not in kernel.slowest.values]


def _as_json(catalog: Catalog, verdict: _Verdict, language: str | None) -> str:
    kernel, _, advice = verdict
    findings = [
        {"rule": finding.id, "title": finding.rule.title, "gain": finding.gain, "measured": finding.measured}
        | {key: getattr(finding.rule, key) for key in ("cause", "remedy", "pitfall")}
        | {"overlay": catalog.overlay(language).get(finding.id)}
        for finding in advice.findings
    ]
    launch = kernel.slowest
    about = {"kernel": launch.kernel, "launch": launch.id, "launches": kernel.launches}
    times = {"us": 1e6 * advice.values["duration"], "total_us": 1e6 * kernel.seconds}
    result = {"limit": advice.limit, "shares": advice.shares, "findings": findings, "unchecked": advice.unchecked}
    return json.dumps(about | times | result)


def _notes(catalog: Catalog, kernels: list[Kernel], verdicts: list[_Verdict]) -> Iterator[str]:
    usable = [kernel for kernel in kernels if not _lacking(catalog, kernel)]
    if rest := usable[len(verdicts) :]:
        total = seconds(sum(kernel.seconds for kernel in rest))
        yield f"{len(rest)} more of the kernels take {total} in all; --top or --match shows them."
    if not verdicts[0].facts and verdicts[0].advice.limit:
        yield "A limit counts all the work that is done. --bytes, or --causal with --flops, checks that it is needed."
    elif not verdicts[0].facts:
        yield "Some rules need facts that a profile cannot show, such as --causal or --flops; --help lists them."
    if unusable := len(kernels) - len(usable):
        yield f"Left out {unusable} of the kernels, for lack of metrics."
    if unchecked := [name for name in catalog.rules if any(name in verdict.advice.unchecked for verdict in verdicts)]:
        yield f"Not checked, for lack of metrics: {', '.join(unchecked)}."
    if unusable or unchecked:
        yield _how_to_collect(catalog)


def run(arguments: argparse.Namespace) -> int:
    try:
        _check_usage(arguments)
        catalog = open_catalog(arguments)
        kernels, facts = _kernels_and_facts(catalog, arguments)
        usable = [kernel for kernel in kernels if not _lacking(catalog, kernel)]
        if not usable:
            lacking = ", ".join(_lacking(catalog, kernels[0]))
            raise AdvisorError(f"{arguments.profile or 'the profile'} lacks {lacking}. {_how_to_collect(catalog)}")
    except (AdvisorError, UsageError, CaseError) as error:
        print(f"latentia advise: {error}", file=sys.stderr)
        return 2

    verdicts = []
    for kernel in usable[: arguments.top]:
        own_facts = facts if kernel is kernels[0] else {}
        verdicts.append(_Verdict(kernel, own_facts, advise(catalog, kernel.slowest.values, own_facts)))
    console = new_console(stderr=arguments.json)
    for verdict in verdicts:
        if arguments.json:
            print(_as_json(catalog, verdict, arguments.language))
        else:
            print_advice(console, catalog, verdict.kernel, verdict.advice, verdict.facts, arguments.language)
    for note in _notes(catalog, kernels, verdicts):
        console.print(note, soft_wrap=True)  # a command is there to be copied
    return 0

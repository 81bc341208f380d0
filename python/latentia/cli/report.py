"""The tables that `latentia bench` prints."""

import statistics
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence

from rich.table import Table

from latentia.bench.cases import RECORDED_DEVICE, Case, Result
from latentia.bench.labels import label
from latentia.bench.shapes import Q8Shape
from latentia.cli import q8_report
from latentia.cli.tables import new_console, new_table

Outcomes = Sequence[tuple[Case, Result]]

_NUMERIC = ("us", "GB/s", "TFLOPS", "Floor us", "Of allowed", "Peer us", "Ratio")
_TIME_COLUMNS = {
    "After foreign us": "after_foreign_us",
    "Foreign us": "foreign_us",
    "Host us": "host_us",
    "Planned host us": "host_planned_us",
}


def _cells(case: Case, result: Result) -> dict[str, str]:
    assert case.shape is not None
    assert result.us is not None
    cells = {
        "Case": label(case),
        "Kernel": str(result.kernel),
        "us": f"{result.us:.1f}",
        "GB/s": f"{case.shape.bytes_moved() / result.us / 1e3:.1f}",
        "TFLOPS": f"{case.shape.flops() / result.us / 1e6:.3g}",
    }
    if result.of_allowed is not None:
        cells["Floor us"] = f"{case.line['floor_us']:.1f}"
        cells["Bound"] = str(result.bound)
        cells["Of allowed"] = f"{result.of_allowed:.0%}"
    if result.ratio is not None:
        cells["Peer"] = f"{result.best_peer}{'*' if result.best_peer_source == 'recorded' else ''}"
        cells["Peer us"] = f"{result.best_peer_us:.1f}"
        cells["Ratio"] = f"{result.ratio:.2f}x"
    return cells | {
        name: f"{us:.1f}" for name, key in _TIME_COLUMNS.items() if (us := getattr(result, key)) is not None
    }


def _case_table(rows: dict[str, list[dict[str, str]]]) -> Table:
    """From each group's rows, whose cells are under their headers."""
    headers = list(dict.fromkeys(name for members in rows.values() for cells in members for name in cells))
    table = new_table(headers, numeric=(*_NUMERIC, *_TIME_COLUMNS, *q8_report.NUMERIC))
    for group, members in rows.items():
        table.add_row(group, style="bold")
        for cells in members:
            table.add_row(*(cells.get(name, "") for name in headers))
    return table


def totals(groups: dict[str, list[tuple[Case, Result]]]) -> dict[str, Outcomes]:
    """The sets of cases that span several groups."""
    every = [outcome for members in groups.values() for outcome in members]
    q8 = [outcome for outcome in every if isinstance(outcome[0].shape, Q8Shape)]
    attention = [outcome for outcome in every if not isinstance(outcome[0].shape, Q8Shape)]
    totals: dict[str, Outcomes] = {"All attention": attention, "All Q8_0": q8} if attention and q8 else {}
    return totals | {"All": every} if len({case.group for case, _ in every}) > 1 else totals


def ratios_of(outcomes: Outcomes, time_of: Callable[[Result], float | None] = lambda result: result.us) -> list[float]:
    """Not rounded, as `Result.ratio` is."""
    return [result.best_peer_us / us for _, result in outcomes if result.best_peer_us and (us := time_of(result))]


def _group_table(groups: dict[str, list[tuple[Case, Result]]]) -> Table:
    numbers = ("Cases with a peer", "Geometric mean", "Lowest ratio")
    table = new_table(["Group", *numbers], numeric=numbers)
    compared = {group: [outcome for outcome in members if outcome[1].ratio] for group, members in groups.items()}
    for group, outcomes in (*compared.items(), *totals(compared).items()):
        if ratios := ratios_of(outcomes):
            table.add_row(group, str(len(ratios)), f"{statistics.geometric_mean(ratios):.2f}x", f"{min(ratios):.2f}x")
    return table


def _notes(outcomes: Outcomes) -> Iterator[str]:
    results = [result for _, result in outcomes]
    if shares := [result.of_allowed for result in results if result.of_allowed is not None]:
        yield f"{sum(share > 1 for share in shares)} of {len(shares)} cases take over twice their floor plus 6 us."
    if any(result.best_peer_source == "recorded" for result in results):
        yield f"* Recorded earlier on an {RECORDED_DEVICE}, not timed in this run."
    if any(result.us and not result.best_peer and not result.bound for result in results):
        yield "A case without a ratio has no installed peer that serves it, and no recorded time for this device."
    for form, count in Counter(form for result in results for form in result.peer_errors or {}).items():
        yield f"Not timed in {count} of the cases, after failing the check: {form}. --json gives the cause."
    yield from failure_notes(outcomes)


def failure_notes(outcomes: Outcomes) -> Iterator[str]:
    for reason, count in Counter(result.skipped for _, result in outcomes if result.skipped).items():
        yield f"Skipped {count} of the cases: {reason}"
    for case, result in outcomes:
        if result.error is not None:
            yield f"Error in {label(case)}: {result.error}"


def print_report(device: str, outcomes: Outcomes) -> None:
    groups = defaultdict(list)
    for case, result in sorted(outcomes, key=lambda outcome: -(outcome[1].of_allowed or 0)):
        if result.us is not None:
            groups[case.group].append((case, result))
    console = new_console()
    console.print(device)
    rows = {group: [_cells(*outcome) for outcome in members] for group, members in groups.items()}
    q8_rows = {group: cells for group, members in groups.items() if (cells := list(q8_report.q8_rows(members)))}
    for table in (_case_table(rows), _case_table(q8_rows), _group_table(groups)):
        if table.row_count:
            console.print(table)
    for note in _notes(outcomes):
        console.print(note)

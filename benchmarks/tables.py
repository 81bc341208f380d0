"""Markdown tables. A page asks for one with `<!-- table: KIND GROUP ... -->`, and it follows that line."""

import dataclasses
import math
import re
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from functools import partial

from benchmarks.runs import TITLES, Runs, by_case, in_groups, library_name, result_of
from latentia.bench.cases import Case, Result
from latentia.bench.labels import label
from latentia.bench.runner import FLOAT_YARDSTICK, peer_times
from latentia.bench.shapes import AttentionShape, DualPathShape
from latentia.cli.report import Outcomes, ratios_of, totals

Row = dict[str, str]  # cells under their headers. One may be empty or missing

NOT_MEASURED = "| Not measured |\n| --- |\n"

_MARKED_TABLE = re.compile(r"^(<!-- table: (.*) -->\n)(?:\|.*\n)*", re.MULTILINE)
_VARIANTS = {"fp32": "fp32 x", "int8": "int8"}
_TEXT_COLUMNS = ("Case", "Group", "Kernel", "Call", "Operator", "Furthest case", "Losses", "Failure")


def _markdown(rows: list[Row]) -> str:
    if not rows:
        return NOT_MEASURED
    headers = dict.fromkeys(header for row in rows for header in row)
    filled = [header for header in headers if any(row.get(header) for row in rows)]
    alignments = ["---" if header in _TEXT_COLUMNS else "--:" for header in filled]
    lines = [filled, alignments, *([row.get(header, "") for header in filled] for row in rows)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def _us(us: float | None) -> str:
    return "" if us is None else f"{us:.{1 if us < 1000 else 0}f}"


def _ms(us: float | None) -> str:
    return "" if us is None else f"{us / 1000:.2f}"


def _ratio(peer_us: float | None, us: float | None) -> str:
    """A loss is bold."""
    if peer_us is None or us is None:
        return ""
    return f"{peer_us / us:.2f}" if round(peer_us / us, 2) >= 1 else f"**{peer_us / us:.2f}**"


def _change(us: float | None, base_us: float | None) -> str:
    return "" if us is None or base_us is None else f"{round(100 * (us / base_us - 1)):+d}%"


def _best_peer(result: Result, unit: Callable[[float | None], str]) -> str:
    return "" if result.best_peer is None else f"{library_name(result.best_peer)} {unit(result.best_peer_us)}"


def _variant_us(result: Result, name: str) -> float | None:
    return (result.variants or {}).get(name, {}).get("us")


def _titled(outcomes: Outcomes, groups: Iterable[str], row_of: Callable[[Case, Result], Row]) -> Iterator[Row]:
    members = in_groups(outcomes, *groups)
    for group, found in members.items():
        if len(members) > 1:
            yield {"Case": f"*{TITLES.get(group, group)}*"}
        for case, result in found:
            yield {"Case": label(case)} | row_of(case, result) | {"Failure": result.error or result.skipped or ""}


def _h100_cases(runs: Runs, *groups: str) -> Iterator[Row]:
    def row_of(case: Case, result: Result) -> Row:
        return {
            "Kernel": f"`{result.kernel}`" if result.kernel else "",
            "us": _us(result.us),
            "Best peer": _best_peer(result, _us),
            "Ratio": _ratio(result.best_peer_us, result.us),
            "After a foreign kernel": _us(result.after_foreign_us),
            "`batch_invariant`": _change(result_of(case, runs.h100_batch_invariant).us, result.us),
            "One FlashMLA call": _us(case.recorded_us.get("flashmla")) if isinstance(case.shape, DualPathShape) else "",
            **{header: _us(_variant_us(result, name)) for name, header in _VARIANTS.items()},
            "cuBLAS, bf16": _us(peer_times(case, result).get(FLOAT_YARDSTICK)),
        }

    return _titled(runs.h100, groups, row_of)


def _sink_costs(runs: Runs, group: str) -> Iterator[Row]:
    """Each case whose twin without sinks is in the group."""
    twins = in_groups(runs.h100, group).get(group, [])
    for case, result in runs.h100:
        if isinstance(case.shape, AttentionShape) and case.shape.has_sinks:
            twin = dataclasses.replace(case, shape=dataclasses.replace(case.shape, sink_tokens=0, sink_logits=False))
            if twin_us := result_of(twin, twins).us:
                yield {"Case": label(case), "Without sinks, us": _us(twin_us), "With them": _change(result.us, twin_us)}


def _copies(runs: Runs, group: str) -> Iterator[Row]:
    def row_of(case: Case, result: Result) -> Row:
        rate = f"{case.shape.bytes_moved() / result.us / 1e6:.2f}" if case.shape and result.us else ""
        return {"us": _us(result.us), "TB/s": rate}

    return _titled(runs.h100, [group], row_of)


def _cpu_cases(runs: Runs, *groups: str) -> Iterator[Row]:
    def row_of(case: Case, epyc: Result) -> Row:
        xeon = result_of(case, runs.xeon)
        return {
            "EPYC": _ms(epyc.us),
            "EPYC's peer": _best_peer(epyc, _ms),
            "EPYC's ratio": _ratio(epyc.best_peer_us, epyc.us),
            "Xeon": _ms(xeon.us),
            "Xeon's peer": _best_peer(xeon, _ms),
            "Xeon's ratio": _ratio(xeon.best_peer_us, xeon.us),
        }

    return _titled(runs.epyc, groups, row_of)


def _mean(outcomes: Outcomes, time_of: Callable[[Result], float | None] = lambda result: result.us) -> str:
    """The geometric mean of the ratios, and the lowest. A mean that left a case out would mislead, so there is none."""
    ratios = ratios_of(outcomes, time_of)
    return f"{statistics.geometric_mean(ratios):.2f} ({min(ratios):.2f})" if 0 < len(ratios) == len(outcomes) else ""


def _h100_means(runs: Runs) -> Iterator[Row]:
    groups = in_groups([outcome for outcome in runs.h100 if outcome[0].recorded_us], *TITLES)
    for group, outcomes in (*groups.items(), *totals(groups).items()):
        yield {
            "Group": TITLES.get(group, f"**{group}**"),
            "Cases": str(len(outcomes)),
            "Back to back": _mean(outcomes),
            "After a foreign kernel": _mean(outcomes, lambda result: result.after_foreign_us),
        }


def _live_means(runs: Runs) -> Iterator[Row]:
    """The best of the peers that ran beside Latentia, against it and against the best recorded one."""
    for group, outcomes in in_groups([outcome for outcome in runs.h100_live if outcome[1].live_us], *TITLES).items():
        best = [(case, result.us or math.nan, min((result.live_us or {}).values())) for case, result in outcomes]
        ratios = [live_us / us for _, us, live_us in best]
        drifts = [live_us / min(case.recorded_us.values()) for case, _, live_us in best]
        yield {
            "Group": TITLES[group],
            "Cases": str(len(best)),
            "Ratio": f"{statistics.geometric_mean(ratios):.2f} ({min(ratios):.2f})",
            "Live time over recorded": f"{min(drifts):.2f} to {max(drifts):.2f}",
            "Losses": ", ".join(label(case) for case, us, live_us in best if round(live_us / us, 2) < 1),
        }


def _q8_means(runs: Runs) -> Iterator[Row]:
    for group, outcomes in in_groups([outcome for outcome in runs.h100 if outcome[1].variants], *TITLES).items():
        means = {header: _mean(outcomes, partial(_variant_us, name=name)) for name, header in _VARIANTS.items()}
        if any(means.values()):
            yield {"Group": TITLES[group]} | means


def _cpu_means(runs: Runs) -> Iterator[Row]:
    xeon = in_groups(runs.xeon, *TITLES)
    for group, outcomes in in_groups(runs.epyc, *TITLES).items():
        if all(result.ratio for _, result in outcomes):
            yield {"Group": TITLES[group], "EPYC": _mean(outcomes), "Xeon": _mean(xeon.get(group, []))}


def _host_times(runs: Runs) -> Iterator[Row]:
    times = defaultdict(list)
    for case, result in runs.h100:
        if case.shape and result.host_us and result.host_planned_us:
            times[case.shape.operator].append((result.host_us, result.host_planned_us))
    for operator, pairs in times.items():
        plain, planned = (_us(statistics.median(column)) for column in zip(*pairs, strict=True))
        yield {"Call": f"`{operator}`", "With `out`": plain, "With `lse`, `plan` and `workspace` too": planned}


def _drawn_cases(runs: Runs) -> Iterator[Row]:
    for op, drawn in in_groups(runs.h100_drawn, *sorted({case.group for case, _ in runs.h100_drawn})).items():
        timed = [(result.of_allowed, result.us, case) for case, result in drawn if result.of_allowed and result.us]
        row = {"Operator": f"`{op}`", "Cases": str(len(drawn)), "Refused or failed": str(len(drawn) - len(timed) or "")}
        if timed:
            _, worst_us, worst = max(timed, key=lambda entry: entry[0])
            over_floors = [us / case.line["floor_us"] for _, us, case in timed]
            row |= {
                "Median over the floor": f"{statistics.median(over_floors):.2f}",
                "Over the allowance": str(sum(share > 1 for share, _, _ in timed)),
                "Furthest case": label(worst),
                "us": _us(worst_us),
                "Floor, us": _us(worst.line["floor_us"]),
            }
        yield row


def _divisions(runs: Runs) -> Iterator[Row]:
    for case, divisions in by_case(runs.h100_divisions).items():
        us = {division.kind: _us(division.us) for division in divisions}
        planned = next((division for division in divisions if division.kind == "planned"), None)
        yield {
            "Case": case,
            "Positions expanded": str(planned.length) if planned else "",
            "MB": f"{planned.nbytes / 1e6:.0f}" if planned else "",
            "Expanding": us.get("extend", ""),
            "The call": us.get("planned", ""),
            "Its estimate": _us(planned.estimated_us) if planned else "",
            "Nothing expanded or shared": us.get("latent", ""),
            "`mla`": us.get("mla", ""),
            "`mla` with `shared_prefix`": us.get("mla_shared", ""),
            "Failure": (divisions[-1].error or "").partition("\n")[0],
        }


_KINDS: dict[str, Callable[..., Iterator[Row]]] = {
    "h100": _h100_cases,
    "h100_means": _h100_means,
    "live_means": _live_means,
    "q8_means": _q8_means,
    "copies": _copies,
    "sink_costs": _sink_costs,
    "host_times": _host_times,
    "drawn": _drawn_cases,
    "divisions": _divisions,
    "cpu": _cpu_cases,
    "cpu_means": _cpu_means,
}


def with_tables(page: str, runs: Runs) -> str:
    """Raises ValueError unless the page's marks name each measured group exactly once."""
    named = sorted(group for _, words in _MARKED_TABLE.findall(page) for group in words.split()[1:])
    measured = {case.group for case, _ in (*runs.h100, *runs.epyc, *runs.xeon)}
    if wrong := sorted(group for group in measured if named.count(group) != 1):
        raise ValueError(f"each measured group must be in exactly one table; these are not: {', '.join(wrong)}")
    return with_some_tables(page, runs)


def with_some_tables(page: str, runs: Runs) -> str:
    def rewrite(mark: re.Match[str]) -> str:
        kind, *groups = mark[2].split()
        return mark[1] + _markdown(list(_KINDS[kind](runs, *groups)))

    return _MARKED_TABLE.sub(rewrite, page)

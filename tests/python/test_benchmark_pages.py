"""The program that turns the benchmark's output into the docs' tables and chart."""

import dataclasses
import json
from xml.etree import ElementTree

import pytest

from benchmarks.__main__ import DOCS
from benchmarks.chart import LOSS, draw_chart
from benchmarks.measure import MORE_CASES
from benchmarks.runs import Runs
from benchmarks.tables import NOT_MEASURED, with_tables
from latentia.bench.cases import CPU_CASES, GPU_CASES, RECORDED_DEVICE, Result, parse_case, read_cases
from latentia.bench.runner import with_best_peer

MLA = {"group": "dense_small", "op": "mla_decode", "heads": 16, "kv_len": 64}
Q8 = {"group": "q8_decode", "op": "q8_matmul", "rows": 64, "cols": 64, "tokens": 1}
BOTH = "<!-- table: h100 dense_small q8_decode -->\n"


def outcome(line, us, recorded_us=None, **results):
    case = parse_case(json.dumps(line | {"measured_us": recorded_us}))
    return case, with_best_peer(case, Result(us=us, device=RECORDED_DEVICE, **results))


RUNS = Runs(
    h100=[
        outcome(MLA | {"batch": 1}, 10, {"fa3": 40}, kernel="few"),
        outcome(MLA | {"batch": 2}, 10, {"flashmla": 2.5}, kernel="few"),
        outcome(Q8, 10, {"llama_cpp": 160}, kernel="stream"),
    ],
    h100_batch_invariant=[outcome(MLA | {"batch": 2}, 12)],
    h100_drawn=[],
    epyc=[],
    xeon=[],
)


def rows(page, runs=RUNS):
    return [line.strip("| ").split(" | ") for line in with_tables(page, runs).splitlines() if line.startswith("|")]


def test_a_case_is_joined_with_its_other_runs_and_a_loss_is_marked():
    header, _, _, _, second, *_ = rows(BOTH)
    assert dict(zip(header, second, strict=True)) == {
        "Case": "16h 1q 2x64",
        "Kernel": "`few`",
        "us": "10.0",
        "Best peer": "FlashMLA 2.5",
        "Ratio": "**0.25**",
        "`batch_invariant`": "+20%",
    }


def test_live_means_take_only_the_peers_that_ran():
    live = [
        outcome(MLA | {"batch": 1}, 10, {"fa3": 40, "flashmla": 20}, live_us={"fa3": 30}),
        outcome(MLA | {"batch": 2}, 10, {"flashmla": 10}, live_us={"flashmla": 7.5, "fa3": 9}),
    ]
    _, _, row, *_ = rows(f"<!-- table: live_means -->\n\n{BOTH}", dataclasses.replace(RUNS, h100_live=live))
    assert row == ["Dense MLA, small", "2", "1.50 (0.75)", "0.75 to 1.50", "16h 1q 2x64"]


def test_means_are_of_attention_and_q8_apart_and_together():
    means = {name: cells for name, *cells in rows(f"<!-- table: h100_means -->\n\n{BOTH}")}
    assert means["**All attention**"] == ["2", "1.00 (0.25)"]
    assert means["**All Q8_0**"] == ["1", "16.00 (16.00)"]
    assert means["**All**"] == ["3", "2.52 (0.25)"]


def test_a_group_with_a_failed_case_has_no_mean():
    runs = dataclasses.replace(RUNS, h100=[*RUNS.h100, outcome(MLA | {"batch": 3}, None, {"fa3": 1}, error="wrong")])
    means = {name: cells for name, *cells in rows(f"<!-- table: h100_means -->\n\n{BOTH}", runs)}
    assert means["Dense MLA, small"] == means["**All attention**"] == ["3"]


def test_a_failed_case_keeps_its_row():
    runs = dataclasses.replace(RUNS, h100=[outcome(Q8, None, error="wrong")])
    assert rows("<!-- table: h100 q8_decode -->\n", runs)[2] == ["64x64 1t", "wrong"]


def test_drawn_cases_are_counted_and_the_furthest_is_named():
    times = {1: (4, 0.5), 2: (24, 3), 3: (6, 0.75), 4: (None, None)}
    drawn = [outcome(MLA | {"batch": n, "floor_us": 1}, us, of_allowed=share) for n, (us, share) in times.items()]
    runs = dataclasses.replace(RUNS, h100=[], h100_drawn=drawn)
    assert rows("<!-- table: drawn -->\n", runs)[2][1:] == ["4", "1", "6.00", "1", "16h 1q 2x64", "24.0", "1.0"]


def test_only_marked_tables_are_rewritten():
    before, after = "Prose.\n\n| By | hand |\n|---|---|\n\n", "\n| Cases | Limit |\n"
    fresh = with_tables(BOTH, RUNS)
    assert with_tables(f"{before}{BOTH}| stale |\n{after}", RUNS) == before + fresh + after


@pytest.mark.parametrize("groups", ["dense_small", "dense_small q8_decode q8_decode"])
def test_a_group_that_is_left_out_or_repeated_is_refused(groups):
    with pytest.raises(ValueError, match=r"not: q8_decode$"):
        with_tables(f"<!-- table: h100 {groups} -->\n", RUNS)


def test_the_chart_shows_each_mean_and_each_loss(tmp_path):
    draw_chart(RUNS, tmp_path / "chart.svg")
    chart = ElementTree.parse(tmp_path / "chart.svg").getroot()
    assert {"Dense MLA, small", "1.00x", "16.00x"} <= set(chart.itertext())
    assert sum(LOSS in element.get("style", "") for element in chart.iter()) == 1


def test_the_page_is_up_to_date():
    page = (DOCS / "performance.md").read_text(encoding="utf-8")
    assert with_tables(page, Runs.read()) == page, "run `python -m benchmarks`"


@pytest.mark.parametrize(("cases", "machine"), [(GPU_CASES, "h100"), (MORE_CASES, "h100"), (CPU_CASES, "epyc")])
def test_a_listed_case_has_a_result_unless_the_page_says_that_its_group_has_none(cases, machine):
    page = (DOCS / "performance.md").read_text(encoding="utf-8")
    measured = {(case.group, case.shape) for case, _ in getattr(Runs.read(), machine)}
    missing = [case for case in read_cases(cases) if (case.group, case.shape) not in measured]
    assert [case.line for case in missing if f" {case.group} -->\n{NOT_MEASURED}" not in page] == []

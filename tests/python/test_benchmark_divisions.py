"""The program that times the dual path's divisions, on tiny shapes, and the table and plot made from its output."""

import dataclasses
import json
from xml.etree import ElementTree

import pytest
from bench_machines import UntimedCpu, untimed_machine

import latentia as lt
from benchmarks.__main__ import DOCS
from benchmarks.divisions import SHARES, SWEPT, measure
from benchmarks.divisions_chart import draw_divisions
from benchmarks.runs import Division, Runs, by_case, read_divisions
from benchmarks.tables import NOT_MEASURED, with_some_tables
from latentia.bench import dual_path
from latentia.bench.cases import GPU_CASES, parse_case, read_cases
from latentia.bench.labels import label

LINES = {
    "2h 1q 3x20 prefix=128": {"op": "mla_shared_prefix", "batch": 3, "kv_len": 20, "prefix": 128},
    "2h 8q 2x256": {"op": "mla_dual_path", "batch": 2, "kv_len": 256, "q_len": 8},
}
PREFIX, RING = LINES
CASES = [parse_case(json.dumps(line | {"heads": 2})) for line in LINES.values()]
MARK = "<!-- table: divisions -->\n"


@pytest.fixture(autouse=True)
def few_sets(monkeypatch):
    monkeypatch.setattr(dual_path, "buffer_sets", lambda _: 2)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "divisions.jsonl"


def plan_to_expand(monkeypatch, length):
    monkeypatch.setattr(lt, "plan_expansion", lambda *_, prefix, **__: lt.ExpansionPlan(length, prefix, 0, 5, 9))


def runs_of(*measured):
    return Runs([], [], [], [], [], list(measured))


@pytest.mark.parametrize("library", ["NumPy", "PyTorch"])
@pytest.mark.parametrize("length", [0, 64])
def test_the_swept_case_comes_first_and_each_has_its_lines(library, length, path, monkeypatch):
    plan_to_expand(monkeypatch, length)
    assert measure(path, untimed_machine(library, monkeypatch), CASES, [RING]) == 0
    extend = ["extend"] * (length > 0)
    assert [(each.case, each.kind) for each in read_divisions(path)] == [
        *((RING, kind) for kind in ("planned", *["swept"] * len(SHARES), "latent", *extend)),
        *((PREFIX, kind) for kind in ("planned", "latent", *extend, "mla", "mla_shared")),
    ]


def test_each_line_describes_the_calls_that_were_timed(path, monkeypatch):
    timed = []

    class Watched(UntimedCpu):
        def time(self, contenders):
            caches = [call.keywords.get("expanded") for call in contenders[0]]
            timed.append(({cache.length if cache else 0 for cache in caches}, len(set(caches))))
            assert len(read_divisions(path)) == len(timed) - 1
            return super().time(contenders)

    plan_to_expand(monkeypatch, 64)
    assert measure(path, Watched(), CASES, [PREFIX, RING]) == 0
    for line, calls in zip(read_divisions(path), timed, strict=True):
        positions, groups = (128, 1) if line.case == PREFIX else (256, 2)
        assert (line.share, line.nbytes) == (line.length / positions, line.length * groups * 2 * 640)
        if line.kind != "extend":
            assert calls == ({line.length}, 2 if line.length else 1)


def test_a_failure_keeps_the_lines_before_it_and_the_other_cases(path, monkeypatch):
    monkeypatch.setattr(lt, "mla", lambda **_: 1 / 0)
    assert measure(path, UntimedCpu(), CASES, []) == 1
    found = by_case(read_divisions(path))
    assert [found[PREFIX][0].kind, found[PREFIX][-1].kind, found[RING][-1].error] == ["planned", "failure", None]
    assert "ZeroDivisionError" in with_some_tables(MARK, runs_of(*found[PREFIX]))


def test_the_swept_cases_are_listed():
    assert set(SWEPT) <= set(map(label, read_cases(GPU_CASES)))


def test_the_table_and_the_plot_show_the_planners_choice(tmp_path):
    planned = Division(RING, "planned", "test", 30, 64, 0.25, 7_000_000, 33)
    others = [dataclasses.replace(planned, kind=kind, us=50, share=0) for kind in ("swept", "latent")]
    runs = runs_of(planned, *others, dataclasses.replace(planned, case=PREFIX))
    assert f"| {RING} | 64 | 7 | 30.0 | 33.0 | 50.0 |\n" in with_some_tables(MARK, runs)
    draw_divisions(runs, tmp_path / "plot.svg")
    texts = set(ElementTree.parse(tmp_path / "plot.svg").getroot().itertext())
    assert {RING, "The planner's choice: 25%, 30 us"} <= texts
    assert PREFIX not in texts


def test_the_table_and_the_plot_say_when_nothing_was_measured(tmp_path):
    assert with_some_tables(f"{MARK}| stale |\n", runs_of()) == MARK + NOT_MEASURED
    draw_divisions(runs_of(), tmp_path / "plot.svg")
    assert "Not measured" in ElementTree.parse(tmp_path / "plot.svg").getroot().itertext()


def test_the_page_is_up_to_date():
    page = (DOCS / "dual_path.md").read_text(encoding="utf-8")
    assert MARK in page
    assert with_some_tables(page, Runs.read()) == page, "run `python -m benchmarks`"

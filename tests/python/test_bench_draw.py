"""Drawn cases, their floors, and the cases that only move data."""

import dataclasses
import json

import pytest
from bench_machines import untimed_machine

import latentia as lt
from latentia.bench import draw
from latentia.bench.cases import CPU_CASES, GPU_CASES, RECORDED_DEVICE, Result, parse_case, read_cases
from latentia.bench.machines import Cpu
from latentia.bench.runner import Options, run_case, with_best_peer
from latentia.bench.shapes import SHAPE_OF_OP
from latentia.cli import main
from latentia.cli.report import print_report
from latentia.roofline.floor import device_limits, floor_of

pytestmark = pytest.mark.filterwarnings("ignore:the timed threads had to wait")

H100 = device_limits(Cpu(RECORDED_DEVICE, 1))
FORMATS = ("plain", "fp8", "int8", "int4", "fp8_656", "fp8_584", "fp8_640")
COPIES = [
    *(
        {"op": op, "tokens": 700, "page_size": 7, "cache": cache, "latent_dim": 448 if cache == "fp8_584" else 512}
        for op in ("append", "gather")
        for cache in FORMATS
    ),
    {"op": "append", "tokens": 1000, "rope_dim": 0, "dtype": "fp16"},
    {"op": "append_kv", "tokens": 700, "kv_heads": 3, "dim": 80},
    {"op": "append_kv", "tokens": 700, "kv_heads": 3, "dim": 80, "kv_dtype": "e4m3"},
    {"op": "merge", "tokens": 70, "heads": 3, "dim": 80, "parts": 5},
]


@pytest.fixture(autouse=True)
def two_buffer_sets(monkeypatch):
    monkeypatch.setattr("latentia.bench.workload.MAX_BUFFER_SETS", 2)


def test_a_draw_is_seeded_broad_and_not_shipped():
    cases = draw.draw_cases(200, 1, "cuda")
    lines, shapes = [case.line for case in cases], {case.shape for case in cases}
    assert lines[:20] == [case.line for case in draw.draw_cases(20, 1, "cuda")]
    assert lines[:20] != [case.line for case in draw.draw_cases(20, 2, "cuda")]
    assert len(shapes - {case.shape for path in (GPU_CASES, CPU_CASES) for case in read_cases(path)}) == 200
    assert {shape.operator for shape in shapes} == {kind.operator for kind in SHAPE_OF_OP.values()}
    assert {line.get("cache") for line in lines} == {*FORMATS, None}
    assert {line.get("page_size") for line in lines} == {None, 0, 1, 16, 64, 256}
    for key, largest in {"kv_len": 1 << 20, "batch": 2048, "q_len": 1 << 17}.items():
        assert max(line.get(key, 0) for line in lines) == largest


def test_floors_are_near_the_shipped_ones():
    for case in read_cases(GPU_CASES):
        if "floor_us" in case.line:
            assert 0.85 < floor_of(case.shape, H100)[0] / case.line["floor_us"] < 1.05, case.line


def test_lists_that_reread_a_small_pool_are_bound_by_the_cache():
    line = {"op": "mla_sparse_prefill", "heads": 4, "q_len": 4096, "topk": 2048}
    shapes = [parse_case(json.dumps(line | {"kv_len": slots})).shape for slots in (4096, 1 << 20)]
    assert [floor_of(shape, H100)[1] for shape in shapes] == ["cache", "memory"]


@pytest.mark.parametrize("library", ["NumPy", "PyTorch"])
@pytest.mark.parametrize("line", COPIES, ids=lambda line: " ".join(map(str, line.values())))
def test_copies_are_checked(line, library, monkeypatch):
    case, machine = parse_case(json.dumps(line)), untimed_machine(library, monkeypatch)
    assert run_case(case, machine, [], Options()) == Result(us=1, kernel=line["op"], device=machine.name)

    owner = lt.LatentCache if line["op"] in ("append", "gather") else lt
    monkeypatch.setattr(owner, line["op"], lambda *_, out=None, lse=None, **__: out if lse is None else (out, lse))
    assert "differs from the reference" in run_case(case, machine, [], Options()).error


def test_the_command_ranks_a_draw(capsys, monkeypatch):
    small = dataclasses.replace(draw.SIZES["cpu"], context=512, batch=8, prompt=512, pool_slots=4096, bytes=2e6)
    monkeypatch.setitem(draw.SIZES, "cpu", small)
    monkeypatch.setattr("latentia.cli.bench.device_limits", lambda _: H100)
    options = ["bench", "--device", "cpu", "--draw", "9", "--seed", "3", "--quick"]
    assert main([*options, "--json"]) == 0
    lines = list(map(json.loads, capsys.readouterr().out.splitlines()))
    assert len(lines) == 9
    for line in lines:
        assert line["of_allowed"] == pytest.approx(line["us"] / (2 * line["floor_us"] + 6), rel=0.01)

    assert main([*options, "--group", "mla_decode"]) == 0
    report = capsys.readouterr().out
    shares = [int(word[:-1]) for word in report.split() if word.endswith("%")]
    assert len(shares) == 3
    assert shares == sorted(shares, reverse=True)
    assert "of 3 cases take over twice their floor plus 6 us" in report


@pytest.mark.parametrize(
    ("options", "message"),
    [(["--draw", "0"], "--draw 0: it must be at least 1"), (["--draw", "5", "--cases", "x"], "give one of them")],
)
def test_bad_draws_are_refused(options, message, capsys):
    assert main(["bench", *options]) == 2
    assert message in capsys.readouterr().err


def test_the_report_averages_attention_and_q8_apart_and_together(capsys):
    cases = [case for case in read_cases(GPU_CASES) if case.recorded_us]
    outcomes = []
    for case in cases:
        us = case.line["peer_us"] / (4 if case.op == "q8_matmul" else 1)
        outcomes.append((case, with_best_peer(case, Result(us=us, kernel="k", device=RECORDED_DEVICE))))
    print_report("a GPU", outcomes)
    rows = [" ".join(row.split()) for row in capsys.readouterr().out.splitlines() if row.startswith(" All")]
    assert rows == ["All attention 66 1.00x 1.00x", "All Q8_0 18 4.00x 4.00x", f"All 84 {4 ** (18 / 84):.2f}x 1.00x"]

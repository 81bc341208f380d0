"""The benchmark's cases of Q8_0 products."""

import json

import numpy as np
import pytest
from bench_machines import UntimedCpu, untimed_machine

import latentia as lt
from latentia.bench.cases import GPU_CASES, RECORDED_DEVICE, Result, parse_case, read_cases
from latentia.bench.labels import label
from latentia.bench.peers import installed_peers
from latentia.bench.runner import Options, new_workload, run_case, with_best_peer
from latentia.bench.shapes import CaseError, Q8Shape, SparsePrefillShape
from latentia.cli import main
from latentia.cli.report import print_report

LINE = {"op": "q8_matmul", "rows": 130, "cols": 96, "tokens": 9}
EXPERTS = {"experts": 40, "slots": 2}


@pytest.fixture(autouse=True)
def few_buffer_sets(monkeypatch):
    monkeypatch.setattr("latentia.bench.workload.MAX_BUFFER_SETS", 4)


def case_of(**changes):
    return parse_case(json.dumps(LINE | changes))


@pytest.mark.parametrize("library", ["NumPy", "PyTorch"])
@pytest.mark.parametrize(
    ("changes", "variants"),
    [
        ({}, ["fp32", "int8"]),
        (EXPERTS | {"dtype": "fp32"}, ["int8"]),
        (EXPERTS | {"own_inputs": True, "activations": "int8"}, []),
    ],
)
def test_a_case_is_timed_beside_its_other_arithmetics(monkeypatch, library, changes, variants):
    result = run_case(case_of(**changes), untimed_machine(library, monkeypatch), [], Options(variants=True))
    assert (result.us, result.error, list(result.variants or {})) == (1, None, variants)
    assert "_int8" in (result.variants["int8"]["kernel"] if variants else result.kernel)


@pytest.mark.parametrize("spoil", [np.negative, lambda out: out * 1.02, lambda out: np.roll(out, 1, axis=0)])
def test_a_wrong_result_is_not_timed(monkeypatch, spoil):
    correct = lt.q8_matmul
    monkeypatch.setattr(lt, "q8_matmul", lambda **arguments: spoil(correct(**arguments)))
    result = run_case(case_of(**EXPERTS), UntimedCpu(), [], Options())
    assert (result.us, "differs from the reference" in result.error) == (None, True)


def test_cublas_is_timed_but_is_not_the_peer(monkeypatch):
    machine = untimed_machine("PyTorch", monkeypatch)
    result = run_case(case_of(), machine, installed_peers("cuda"), Options())
    assert (result.live_us, result.best_peer) == ({"cublas_bf16": 2}, None)


def test_no_two_buffer_sets_read_the_same_matrix():
    work = new_workload(case_of(**EXPERTS).shape, UntimedCpu())
    read = [
        (work.copy_of_weights(each), expert) for each in range(work.sets) for expert in np.unique(work.expert_ids(each))
    ]
    assert len(set(read)) == work.sets * work.shape.matrices_read


def test_sizes():
    shape = Q8Shape(rows=10, cols=64, tokens=1, experts=8, slots=3, activations="int8")
    assert (shape.flops(), shape.least_bytes(), shape.arithmetic) == (3840, 3 * 680 + 2 * (64 + 30), "int8")
    sparse = SparsePrefillShape(heads=1, q_len=4, kv_len=10, topk=5)
    assert sparse.bytes_moved() - sparse.least_bytes() == 10 * 1152


@pytest.mark.parametrize(
    ("changes", "message"),
    [({"cols": 33}, "multiple of 32"), ({"slots": 2}, '"experts" is only 0'), ({"own_inputs": True}, 'no "experts"')],
)
def test_a_bad_line_is_explained(changes, message):
    with pytest.raises(CaseError, match=message):
        case_of(**changes)


def test_the_table_gives_shares_of_the_peaks_and_both_ratios(capsys):
    case = next(case for case in read_cases(GPU_CASES) if label(case) == "14336x4096 2048t")
    result = Result(us=400, kernel="k", device=RECORDED_DEVICE, variants={"int8": {"us": 800, "kernel": "i"}})
    print_report(RECORDED_DEVICE, [(case, with_best_peer(case, result))])
    rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert "14336x4096 2048t k 400.0 61% 10% 2.78x 0.77x*" in rows
    assert "14336x4096 2048t int8 i 800.0 15% 5% 1.39x 0.39x*" in rows


def test_activations_option_changes_the_line(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("latentia.cli.bench.open_machine", lambda *_: UntimedCpu())
    (tmp_path / "cases.jsonl").write_text(json.dumps(LINE))
    options = "--device=cpu", "--no-peers", "--json", "--activations=int8"
    assert main(["bench", "--cases", str(tmp_path / "cases.jsonl"), *options]) == 0
    line = json.loads(capsys.readouterr().out)
    assert (line["activations"], "_int8" in line["kernel"], "variants" in line) == ("int8", True, False)

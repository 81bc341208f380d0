"""Case files, and the sizes that follow from a shape."""

import json

import numpy as np
import pytest

from latentia.bench.cases import CPU_CASES, GPU_CASES, CaseError, MlaShape, Result, read_cases
from latentia.bench.workload import buffer_sets, sampled_requests, shuffled_page_table

LINE = {"op": "mla_decode", "heads": 2, "batch": 3, "kv_len": 40}
TEXT = json.dumps(LINE)


@pytest.fixture
def read(tmp_path):
    def read_text(text, encoding="utf-8"):
        path = tmp_path / "mine.jsonl"
        path.write_bytes(text.encode(encoding))
        return read_cases(path)

    return read_text


def test_the_shipped_lists_load():
    groups = [case.group for case in read_cases(GPU_CASES) if case.shape]
    assert (groups.count("dense_small"), groups.count("dense_large")) == (5, 13)
    assert {case.shape.heads for case in read_cases(CPU_CASES)} == {16, 128}


@pytest.mark.parametrize(
    "text",
    [
        f"\ufeff{TEXT}\n",
        f"{TEXT}\r\n",
        f"\n  \n\t{TEXT}  \n\n",
        json.dumps(LINE | {"heads": 2.0, "window": None, "topk": None}),
    ],
    ids=["bom", "crlf", "blank lines", "exported table"],
)
def test_a_file_reads_the_same_however_it_was_saved(read, text):
    (case,) = read(text)
    assert case.shape == MlaShape(heads=2, batch=3, kv_len=40)
    assert isinstance(case.shape.heads, int)


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (TEXT[:-1], "not one JSON object"),
        (f"[{TEXT}]", "must be one JSON object"),
        (TEXT[:-1] + ', "heads": 4}', '"heads" is given twice'),
        ('{"heads": 2}', '"op" is missing'),
        ('{"op": "mla_decode", "heads": 2, "batch": 1}', '"kv_len" is missing'),
        ({"pagesize": 16}, 'unknown key "pagesize"'),
        ({"op": "mla decode"}, '"op" is "mla decode"'),
        ({"heads": "16"}, '"heads" is "16"'),
        ({"heads": True}, '"heads" is true'),
        ({"batch": 0}, '"batch" is 0'),
        ({"kv_len": 1.5}, '"kv_len" is 1.5'),
        ({"dtype": "fp8"}, '"dtype" is "fp8"'),
        ({"peer_us": float("nan")}, '"peer_us" is NaN'),
        ({"measured_us": {"fa3": "fast"}}, '"measured_us" is'),
        ({"q_len": 30, "lengths": "skewed"}, "a request has only 21 tokens"),
    ],
)
def test_a_bad_line_is_named_with_its_cause(read, line, cause):
    with pytest.raises(CaseError, match=rf"mine\.jsonl, line 3: .*{cause}"):
        read(f"{TEXT}\n\n{line if isinstance(line, str) else json.dumps(LINE | line)}\n")


def test_an_unusable_file_is_named_with_its_cause(read, tmp_path):
    with pytest.raises(CaseError, match=r"absent\.jsonl: No such file"):
        read_cases(tmp_path / "absent.jsonl")
    with pytest.raises(CaseError, match=r"mine\.jsonl: the file has no cases"):
        read("\n")
    with pytest.raises(CaseError, match=r"mine\.jsonl, line 1: not UTF-8"):
        read(TEXT, "utf-16")


def test_output_read_back_keeps_no_stale_result(read):
    (case,) = read(TEXT)
    (again,) = read(case.to_json(Result(us=5.0, kernel="old", device="old", ratio=2.0)))
    line = json.loads(again.to_json(Result(device="new", error="wrong")))
    assert line == LINE | {"us": None, "kernel": None, "device": "new", "error": "wrong"}


def test_skewed_lengths_fall_as_one_over_the_rank():
    assert MlaShape(heads=1, batch=3, kv_len=100, lengths="skewed").key_ranges() == [range(163), range(81), range(54)]


def test_traffic_and_arithmetic_count_visible_keys_only():
    causal = MlaShape(heads=4, batch=3, kv_len=100, q_len=2)
    assert causal.flops() == 2 * 3 * 4 * (99 + 100) * (576 + 512)
    windowed = MlaShape(heads=4, batch=3, kv_len=100, q_len=2, window=10)
    assert windowed.flops() == 2 * 3 * 4 * (10 + 10) * (576 + 512)
    assert windowed.bytes_moved() == 2 * 3 * (11 * 576 + 2 * 4 * (576 + 512))


@pytest.mark.parametrize(("batch", "kv_len", "sets"), [(1, 16, 256), (1, 4096, 57), (128, 4096, 2)])
def test_buffer_sets_outgrow_the_caches(batch, kv_len, sets):
    assert buffer_sets(MlaShape(heads=16, batch=batch, kv_len=kv_len)) == sets


def test_visible_pages_are_distinct_and_shuffled():
    table = shuffled_page_table(MlaShape(heads=1, batch=4, kv_len=100, page_size=8, window=30))
    pages = table[:, 70 // 8 :].ravel()
    assert sorted(pages) == list(range(20))
    assert np.any(np.diff(pages) < 0)


def test_the_checked_sample_shrinks_as_requests_grow():
    assert list(sampled_requests(MlaShape(heads=1, batch=64, kv_len=1000))) == [0, 8, 32, 63]
    assert list(sampled_requests(MlaShape(heads=1, batch=64, kv_len=100_000))) == [63]

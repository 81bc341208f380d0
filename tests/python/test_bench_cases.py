"""Case files, and the sizes that follow from a shape."""

import json

import numpy as np
import pytest

from latentia.bench.cases import CPU_CASES, GPU_CASES, Result, read_cases
from latentia.bench.dense import shuffled_page_table
from latentia.bench.shapes import CaseError, MlaShape, SparseDecodeShape, SparsePrefillShape
from latentia.bench.workload import buffer_sets, sampled

LINE = {"op": "mla_decode", "heads": 2, "batch": 3, "kv_len": 40}
TEXT = json.dumps(LINE)
PREFILL = {"op": "mla_sparse_prefill", "batch": None, "q_len": 5, "topk": 8}
DECODE = {"op": "mla_sparse_decode", "kv_len": None, "topk": 8}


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
    assert (groups.count("sparse_few_heads"), groups.count("sparse_many_heads")) == (8, 7)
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
        ({"topk": 8}, 'unknown key "topk"; the keys of mla_decode'),
        (DECODE | {"kv_len": 40}, 'unknown key "kv_len"; the keys of mla_sparse_decode are .*slots'),
        (DECODE | {"topk": None}, '"topk" is missing'),
        (DECODE | {"layout": "fp8"}, '"layout" is "fp8"'),
        (DECODE | {"layout": "fp8_584", "scales": "arbitrary"}, "the layout is fp8_584"),
        (DECODE | {"scale_block": 128}, "the layout is bf16"),
        (DECODE | {"layout": "fp8_640", "scale_block": 100}, '"scale_block" is 100'),
        (PREFILL | {"batch": 2}, 'unknown key "batch"'),
        (PREFILL | {"kv_len": None}, '"kv_len" is missing'),
    ],
)
def test_a_bad_line_is_named_with_its_cause(read, line, cause):
    with pytest.raises(CaseError, match=rf"mine\.jsonl, line 3: .*{cause}"):
        read(f"{TEXT}\n\n{line if isinstance(line, str) else json.dumps(LINE | line)}\n")


def test_sparse_lines_give_their_pools(read):
    decode, prefill = (case.shape for case in read(f"{json.dumps(LINE | DECODE)}\n{json.dumps(LINE | PREFILL)}"))
    assert (decode, decode.pool_slots) == (SparseDecodeShape(heads=2, batch=3, topk=8), 2**21)
    assert (prefill, prefill.pool_slots) == (SparsePrefillShape(heads=2, q_len=5, kv_len=40, topk=8), 40)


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


def test_sparse_traffic_and_arithmetic_count_every_entry_of_both_lists():
    two_lists = SparseDecodeShape(heads=4, batch=3, q_len=2, topk=10, extra_topk=30, layout="fp8_584")
    assert two_lists.flops() == 2 * 6 * 4 * 40 * (512 + 512)
    assert two_lists.bytes_moved() == 6 * (40 * 584 + 2 * 4 * (512 + 512))
    block_scales = SparsePrefillShape(heads=4, q_len=6, kv_len=20, topk=10, layout="fp8_640", scale_block=64)
    assert block_scales.bytes_moved() == 6 * (10 * (640 + 8 * 4) + 2 * 4 * (576 + 512))


@pytest.mark.parametrize(("batch", "kv_len", "sets"), [(1, 16, 256), (1, 4096, 57), (128, 4096, 2)])
def test_buffer_sets_outgrow_the_caches(batch, kv_len, sets):
    assert buffer_sets(MlaShape(heads=16, batch=batch, kv_len=kv_len)) == sets


def test_visible_pages_are_distinct_and_shuffled():
    table = shuffled_page_table(MlaShape(heads=1, batch=4, kv_len=100, page_size=8, window=30))
    pages = table[:, 70 // 8 :].ravel()
    assert sorted(pages) == list(range(20))
    assert np.any(np.diff(pages) < 0)


def test_the_checked_sample_shrinks_as_requests_grow():
    assert list(sampled([1000] * 64)) == [0, 8, 32, 63]
    assert list(sampled([100_000] * 64)) == [63]

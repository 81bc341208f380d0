"""Case files, and the sizes that follow from a shape."""

import json

import numpy as np
import pytest

import latentia as lt
from latentia import reference
from latentia.bench.cases import CPU_CASES, GPU_CASES, Result, read_cases
from latentia.bench.dense import shuffled_page_table
from latentia.bench.labels import label
from latentia.bench.shapes import (
    CaseError,
    DecodeShape,
    MixedShape,
    MlaShape,
    PrefillShape,
    SparseDecodeShape,
    SparsePrefillShape,
)
from latentia.bench.workload import buffer_sets, sampled

LINE = {"op": "mla_decode", "heads": 2, "batch": 3, "kv_len": 40}
TEXT = json.dumps(LINE)
PREFILL = {"op": "mla_sparse_prefill", "batch": None, "q_len": 5, "topk": 8}
DECODE = {"op": "mla_sparse_decode", "kv_len": None, "topk": 8}
GQA = {"op": "attention_decode", "kv_heads": 1, "dim": 64}
PROMPT = GQA | {"op": "attention_prefill", "q_len": 40, "kv_len": None}
MIXED = GQA | {"op": "attention_mixed", "prefill_q_len": 9}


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
    assert (groups.count("prefill_full"), groups.count("prefill_window"), groups.count("gqa_decode")) == (6, 4, 8)
    operators = {kernel.operator for kernel in lt.kernels()} | {"dual_path_mla"}  # which runs those of the others
    assert {case.shape.operator for case in read_cases(CPU_CASES)} == operators


@pytest.mark.parametrize("path", [GPU_CASES, CPU_CASES], ids=["h100", "cpu"])
def test_shipped_cases_have_labels_of_their_own(path):
    labels = [label(case) for case in read_cases(path) if case.shape]
    assert len(set(labels)) == len(labels)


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
        ({"page_size": 0}, '"page_size" is 0'),
        (GQA | {"kv_heads": None}, '"kv_heads" is missing'),
        (GQA | {"kv_len": None}, '"kv_len" is missing'),
        (GQA | {"kv_heads": 4}, '"heads" is 2, but must be a multiple of "kv_heads"'),
        (GQA | {"q_len": 41}, "a request has only 40 tokens"),
        (GQA | {"sink_logits": "false"}, '"sink_logits" is "false", but must be true or false'),
        (GQA | {"sink_tokens": True}, '"sink_tokens" is true'),
        (GQA | {"softcap": -1}, '"softcap" is -1'),
        (GQA | {"kv_dtype": "fp8"}, '"kv_dtype" is "fp8"'),
        (GQA | {"kv_dtype": "e4m3", "dtype": "fp32"}, "an e4m3 cache needs"),
        (GQA | {"prefill_q_len": 9}, 'unknown key "prefill_q_len"'),
        (PROMPT | {"q_len": None}, '"q_len" is missing'),
        (PROMPT | {"kv_len": 39}, '"kv_len" is 39, but it includes the queries'),
        (PROMPT | {"causal": False, "window": 8}, '"causal" is false, but "window" is 8'),
        (PROMPT | {"q_len": 1, "lengths": "skewed"}, "no query token"),
        (MIXED | {"prefill_q_len": None}, '"prefill_q_len" is missing'),
        (MIXED | {"prefill_kv_len": 8}, '"prefill_kv_len" is 8'),
    ],
)
def test_a_bad_line_is_named_with_its_cause(read, line, cause):
    with pytest.raises(CaseError, match=rf"mine\.jsonl, line 3: .*{cause}"):
        read(f"{TEXT}\n\n{line if isinstance(line, str) else json.dumps(LINE | line)}\n")


def test_sparse_lines_give_their_pools(read):
    decode, prefill = (case.shape for case in read(f"{json.dumps(LINE | DECODE)}\n{json.dumps(LINE | PREFILL)}"))
    assert (decode, decode.pool_slots) == (SparseDecodeShape(heads=2, batch=3, topk=8), 2**21)
    assert (prefill, prefill.pool_slots) == (SparsePrefillShape(heads=2, q_len=5, kv_len=40, topk=8), 40)


@pytest.mark.parametrize(
    ("line", "sizes", "text"),
    [
        (GQA, [(1, 40)] * 3, "2/1h d64 1q 3x40 page16"),
        (GQA | {"q_len": 2, "page_size": 0, "softcap": 0.5}, [(2, 40)] * 3, "2/1h d64 2q 3x40 softcap=0.5"),
        (PROMPT | {"dim_v": 32, "causal": False}, [(40, 40)] * 3, "2/1h d64/32 40q 3x40 noncausal"),
        (PROMPT | {"kv_len": 90, "kv_dtype": "e4m3", "alibi": True}, [(40, 90)] * 3, "2/1h d64 40q 3x90 e4m3 alibi"),
        (PROMPT | {"lengths": "skewed"}, [(65, 65), (32, 32), (21, 21)], "2/1h d64 40q 3x40 skewed"),
        (MIXED | {"prefill_kv_len": 20}, [(9, 20), *[(1, 40)] * 3], "2/1h d64 9q 1x20 + 1q 3x40 page16"),
    ],
)
def test_attention_lines_give_their_requests_and_labels(read, line, sizes, text):
    (case,) = read(json.dumps(LINE | line))
    assert (case.shape.sizes(), label(case)) == (sizes, text)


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
    assert MlaShape(heads=1, batch=3, kv_len=100, lengths="skewed").sizes() == [(1, 163), (1, 81), (1, 54)]


def test_traffic_and_arithmetic_count_visible_keys_only():
    causal = MlaShape(heads=4, batch=3, kv_len=100, q_len=2)
    assert causal.flops() == 2 * 3 * 4 * (99 + 100) * (576 + 512)
    windowed = MlaShape(heads=4, batch=3, kv_len=100, q_len=2, window=10)
    assert windowed.flops() == 2 * 3 * 4 * (10 + 10) * (576 + 512)
    assert windowed.bytes_moved() == 2 * 3 * (11 * 576 + 2 * 4 * (576 + 512))


@pytest.mark.parametrize(
    "mask", [{}, {"causal": False}, {"window": 7}, {"window": 7, "sink_tokens": 3}, {"window": 2, "sink_tokens": 50}]
)
@pytest.mark.parametrize(
    ("kind", "sizes"),
    [
        (PrefillShape, {"q_len": 20, "lengths": "skewed"}),
        (PrefillShape, {"q_len": 20, "kv_len": 28}),
        (DecodeShape, {"q_len": 2, "kv_len": 60}),
        (MixedShape, {"kv_len": 60, "prefill_q_len": 30}),
    ],
)
def test_attention_counts_what_the_reference_mask_leaves(kind, sizes, mask):
    shape = kind(heads=6, kv_heads=2, dim=24, dim_v=16, batch=3, kv_dtype="e4m3", **sizes, **mask)
    masks = [reference.visible_keys(queries, length, **mask) for queries, length in shape.sizes()]
    pairs, keys, tokens = np.sum([(seen.sum(), seen.any(axis=0).sum(), len(seen)) for seen in masks], axis=0)
    assert shape.flops() == 2 * pairs * 6 * (24 + 16)
    assert shape.bytes_moved() == (keys * 2 + tokens * 6 * 2) * (24 + 16)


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


def test_sink_tokens_have_pages_and_hidden_keys_have_none():
    shape = DecodeShape(heads=1, kv_heads=1, dim=8, batch=2, kv_len=160, window=32, sink_tokens=4)
    table = shuffled_page_table(shape)
    assert sorted(table[:, [0, 8, 9]].ravel()) == list(range(6))
    assert not table[:, 1:8].any()


def test_the_checked_sample_shrinks_as_requests_grow():
    assert list(sampled([1000] * 64)) == [0, 8, 32, 63]
    assert list(sampled([100_000] * 64)) == [63]

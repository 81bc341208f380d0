"""Small cases that together reach every path of every kernel. docs/testing.md says how to run them under a checker."""

import dataclasses

import attention_cases
import numpy as np
import pytest
import q8_cases
import sparse_cases
from cases import random_case
from memory import BF16, FP16, FP32, assert_same_bits
from pools import Fp8Pool
from sparse_cases import Draw, Ragged
from storage import FORMATS, FP8_656, FP8_FORMATS, PLAIN_BF16, PLAIN_FP16, each

import latentia as lt
from latentia import reference

pytestmark = pytest.mark.sanitizer


def check_reached(target, cases):
    """The other tests skip a kernel that refuses their case, which could leave a new one unchecked."""
    for case in cases:
        call = dataclasses.replace(target, kernel=None).call(case)
        if target.kernel is None or call.move_to(target.kernel):
            call.launch()
            call.check_result(case)
            return
    pytest.fail("the kernel serves none of these cases")


def test_every_listed_kernel_of_mla(target):
    check_reached(target, (random_case((70,), 3, dtype=dtype) for dtype in (FP16, BF16)))


@pytest.mark.sparse
def test_every_listed_kernel_of_sparse_mla(target):
    check_reached(target, (sparse_cases.random_case(plain, (1,), 3, Draw(70)) for plain in (PLAIN_FP16, PLAIN_BF16)))


@pytest.mark.attention
@pytest.mark.every_sink_mode
def test_every_listed_kernel_of_attention(target):
    forms = {"dtype": FP16}, {"dtype": BF16}, {"dtype": FP16, "widths": (256, 256)}
    check_reached(target, (attention_cases.random_case((70, 30), (1, 30), **form) for form in forms))


@pytest.mark.q8
def test_every_listed_kernel_of_q8_matmul(target):
    check_reached(target, (q8_cases.random_case(7, 40, 96, dtype) for dtype in (FP16, BF16)))


def test_full_and_partial_tiles_unsplit(target):
    target.check(random_case((330, 0, 64), 128), splits=1)


def test_single_token_pages_split(target):
    target.check(random_case((200, 3), 10, page_size=1, sinks=FP32), splits=3)


def test_batch_invariant(target):
    target.check(random_case((1100, 70), 16), batch_invariant=True)


def test_ragged_queries_with_a_window_and_sinks(target):
    mask = {"window": 70, "sink_tokens": 3, "starts": (5, 0, 0), "sinks": FP32}
    case = random_case((300, 9, 40), 5, (14, 0, 1), widths=(256, 32), dtype=FP16, page_size=16, **mask)
    target.check(case, separate_rope=True, index_dtype=np.int64, out_dtype=FP32)


def test_merge(memory):
    part = np.ones((3, 5, 72), FP16), np.zeros((3, 5), FP32)
    sinks = np.arange(5, dtype=FP32)
    result = lt.merge([tuple(map(memory.put, part))] * 2, sink_logits=memory.put(sinks))
    reference.expect_merge([part] * 2, sink_logits=sinks).check(*memory.get_all(result))


def test_append_and_gather(memory):
    case = random_case((3,))
    cache = lt.LatentCache(memory.blank((2, 4, 576), case.q.dtype))
    rows = case.keys[0].copy()
    slots = memory.put(np.array([7, -1, 0], np.int32))
    cache.append(*map(memory.put, case.split(rows)), slots)
    rows[1] = 0
    assert_same_bits(memory.get_all(cache.gather(slots)), case.split(rows))


@each(FP8_FORMATS)
def test_fp8_append_and_gather(memory, storage):
    pool = Fp8Pool(memory, storage)
    slots = [len(pool.rows) - 1, 0]
    pool.append([*slots, -1])
    pool.assert_as_expected()
    assert_same_bits([pool.gather(slots)], [pool.gathered_rows()[slots]])


@pytest.mark.sparse
@each(FORMATS)
def test_sparse_with_every_option(target, storage):
    lists = Draw(330, (330, 0, 64), paged=True), Draw(70, "tokens", page_size=2)
    case = sparse_cases.random_case(storage, Ragged((2, 0, 1)), 10, *lists, sinks=FP32)
    target.check(case, splits=3, max_logits=True)


@pytest.mark.sparse
@each(FP8_FORMATS)
def test_sparse_with_queries_past_the_range_of_fp16(target, storage):
    case = sparse_cases.random_case(storage, (2,), 65, Draw(130))
    huge = case.but(q=case.q * case.q.dtype.type(2**20), scale=case.options["scale"] / 2**20)
    target.check(huge, splits=1, index_dtype=np.int64, out_dtype=FP32)


@pytest.mark.sparse
def test_sparse_batch_invariant(target):
    target.check(sparse_cases.random_case(FP8_656, (2,), 16, Draw(1100, (1100, 70))), batch_invariant=True)


@pytest.mark.sparse
def test_sparse_with_several_queries_for_each_block(target):
    target.check(sparse_cases.random_case(FP8_656, (410,), 1, Draw(8, "tokens")))

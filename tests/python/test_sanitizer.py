"""Small cases that together reach every path of every kernel. To run them under a checker:

PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck python -m pytest -m "sanitizer and gpu"
"""

import numpy as np
import pytest
from cases import random_case
from memory import FP16, FP32, assert_same_bits

import latentia as lt
from latentia import reference

pytestmark = pytest.mark.sanitizer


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

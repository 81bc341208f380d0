"""`empty_lse` replaces an LSE of -inf, and changes nothing else."""

import math

import attention_cases
import numpy as np
import pytest
import sparse_cases
from cases import assert_rows, random_case
from memory import FP16, FP32, assert_same_bits
from storage import FP8_656

import latentia as lt


def check_replaces(run):
    out, lse = run()
    is_empty = lse == -math.inf
    assert 0 < is_empty.sum() < lse.size
    assert_same_bits(run(empty_lse=math.inf), (out, np.where(is_empty, math.inf, lse)))


@pytest.mark.parametrize("splits", [1, 3])
def test_mla(target, splits):
    check_replaces(target.call(random_case((330, 0, 1), 16, 2), splits=splits).run)


@pytest.mark.sparse
@pytest.mark.parametrize("splits", [1, 3])
def test_sparse_mla(target, splits):
    case = sparse_cases.random_case(FP8_656, (3,), 16, sparse_cases.Draw(330, (330, 0, 64)))
    check_replaces(target.call(case, splits=splits).run)


@pytest.mark.attention
def test_attention(target):
    check_replaces(target.call(attention_cases.random_case((330, 0, 1), 2)).run)


def test_merge(memory):
    lse = np.zeros((3, 5), FP32)
    lse[1] = -math.inf
    parts = [(memory.put(np.ones((3, 5, 72), FP16)), memory.put(lse))] * 2
    check_replaces(lambda **options: memory.get_all(lt.merge(parts, **options)))


@pytest.mark.parametrize("empty_lse", [-math.inf, math.inf])
def test_merge_reads_no_output_of_an_empty_part(memory, empty_lse):
    """The others hold fp16's largest value, so their sum has to be kept in fp32."""
    values = [(65504, 0), (math.nan, empty_lse), (65504, 0)]
    parts = [
        (memory.put(np.full((3, 5, 72), out, FP16)), memory.put(np.full((3, 5), lse, FP32))) for out, lse in values
    ]
    assert_rows(memory.get_all(lt.merge(parts)), 65504, math.log(2))

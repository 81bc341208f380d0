"""The same sparse call gives the same bits, and with `batch_invariant` so does a query in any batch."""

import numpy as np
import pytest
from memory import FP32, assert_same_bits
from sparse_cases import Draw, random_case
from storage import FP8_584, FP8_640_BLOCKS, FP8_656, FP8_656_ANY, PLAIN_FP16

pytestmark = pytest.mark.sparse

# The output is fp32 so that a rounding to 16 bits cannot hide another order of summation.
INVARIANT = {"batch_invariant": True, "out_dtype": FP32, "max_logits": True}
MAIN, EXTRA = Draw(2048, (3, 64, 777, 2048, 21, 0)), Draw(600, (600, 0, 70, 1, 2, 0), page_size=2)
FILLER, EMPTY = 4, 5
SHAPES = pytest.mark.parametrize(
    "shape",
    [
        pytest.param((FP8_656_ANY, (6,), 16, MAIN), id="fp8_656"),
        pytest.param((FP8_584, (6,), 8, MAIN, EXTRA), id="fp8_584_extra"),
        pytest.param((FP8_640_BLOCKS, (6,), 65, MAIN), id="fp8_640"),
        pytest.param((PLAIN_FP16, (6,), 20, MAIN, EXTRA), id="fp16_extra"),
    ],
)


def check_batches(target, case, batches):
    expected = target.check(case, **INVARIANT)
    for tokens in batches:
        assert_same_bits(target.run(case.select(tokens), **INVARIANT), [array[np.array(tokens)] for array in expected])


@SHAPES
def test_batch_invariant_query_has_the_same_bits(target, shape):
    among_many = [FILLER] * 70 + [2, 0, 3] + [EMPTY] * 70 + [1]
    check_batches(
        target, random_case(*shape, sinks=FP32), [[0], [1], [2], [3], [[3, 2], [2, 0], [EMPTY, 1]], among_many]
    )


def test_batch_invariant_query_has_the_same_bits_among_thousands(target):
    case = random_case(FP8_656, (6,), 2, Draw(330, (3, 64, 330, 200, 21, 0)))
    check_batches(target, case, [[FILLER, EMPTY] * fillers + [2, 0, 3, 1] for fillers in (210, 2600)])


def test_batch_invariant_query_ignores_the_sizes_of_the_others(target):
    """A kernel may treat a huge query in another way. That must not spread to its neighbours."""
    case = random_case(FP8_656_ANY, (6,), 16, MAIN)
    q = case.q.copy()
    q[FILLER] *= q.dtype.type(1e9)
    tokens = np.array([FILLER, 2, FILLER, 0, FILLER, 1] * 50)
    result = target.run(case.but(q=q).select(tokens), **INVARIANT)
    others = tokens != FILLER
    expected = target.run(case, **INVARIANT)
    assert_same_bits([array[others] for array in result], [array[tokens[others]] for array in expected])


@SHAPES
def test_batch_invariant_result_ignores_splits_and_the_width_of_the_list(target, shape):
    case = random_case(*shape, sinks=FP32)
    expected = target.run(case, **INVARIANT)
    for splits in (1, 3, 32):
        assert_same_bits(target.run(case, splits=splits, **INVARIANT), expected)
    wider = np.pad(case.lists[0].indices, [(0, 0), (0, 7000)])
    assert_same_bits(target.run(case, indices=wider, **INVARIANT), expected)


@SHAPES
def test_same_call_gives_the_same_bits_whatever_the_workspace_holds(target, shape):
    call = target.call(random_case(*shape, sinks=FP32), out_dtype=FP32)
    first = call.run()
    assert_same_bits(call.run(plan=call.plan), first)
    for byte in (0, 0x7F):
        call["workspace"][...] = byte
        assert_same_bits(call.run(), first)

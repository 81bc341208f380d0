"""`lt.merge` joins attention results over disjoint sets of keys."""

import math

import numpy as np
import pytest
from cases import assert_rows, random_case
from memory import BF16, FP16, FP32, assert_same_bits, bits
from merges import ROWS, merge, put_parts, random_parts

import latentia as lt
from latentia import reference


def constant_part(value, lse):
    return np.full((*ROWS, 512), value, BF16), np.full(ROWS, lse, FP32)


@pytest.mark.parametrize("dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize("count", [1, 2, 7, 32])
def test_merge_matches_the_reference(memory, count, dtype):
    parts = random_parts(count, dtype=dtype)
    expected = reference.expect_merge(parts)
    expected.check(*merge(memory, parts))
    expected.check(*merge(memory, parts, out_dtype=FP32))


@pytest.mark.parametrize(
    ("rows", "width"), [((7, 3), 512), ((1, 1, 1), 1), (ROWS, 77), (ROWS, 1030), ((70_000, 1, 1), 8), ((0, 4), 64)]
)
def test_any_shape(memory, rows, width):
    parts = random_parts(3, rows, width)
    reference.expect_merge(parts).check(*merge(memory, parts))


@pytest.mark.sanitizer
@pytest.mark.parametrize(("count", "width"), [(1, 8), (2, 128), (3, 72), (9, 16), (16, 3), (17, 64)])
def test_narrow_rows_that_share_a_warp(memory, count, width):
    parts = random_parts(count, (7, 3), width)
    reference.expect_merge(parts).check(*merge(memory, parts))


@pytest.mark.parametrize(("layout", "shift"), [("padded", 0), ("transposed", 0), ("packed", 1)])
def test_strided_and_misaligned_parts(memory, layout, shift):
    parts = random_parts(3)
    reference.expect_merge(parts).check(*merge(memory, parts, layout=layout, shift=shift))


@pytest.mark.parametrize("lse_includes_sink", [True, False])
@pytest.mark.parametrize("dtype", [FP32, BF16, FP16], ids=str)
def test_each_head_has_its_own_sink_logit(memory, dtype, lse_includes_sink):
    parts = random_parts(2)
    options = {"sink_logits": np.array([-np.inf, -2, 0.5, 4, np.inf], dtype), "lse_includes_sink": lse_includes_sink}
    reference.expect_merge(parts, **options).check(*merge(memory, parts, **options))


def test_lse_is_a_natural_logarithm(memory):
    assert_rows(merge(memory, [constant_part(1, 0), constant_part(0, math.log(3))]), 0.25, math.log(4))


def test_sink_logit_enters_once(memory):
    parts = [constant_part(1, 0)] * 3
    assert_rows(merge(memory, parts, sink_logits=np.zeros(5, FP32)), 0.75, math.log(4))


@pytest.mark.parametrize("lse", [-1e4, 1e4])
def test_extreme_lses(memory, lse):
    parts = [constant_part(1, lse), constant_part(3, lse), constant_part(9, lse - 200)]
    assert_rows(merge(memory, parts), 2, lse + math.log(2))


@pytest.mark.parametrize("empty_lse", [-np.inf, np.inf])
def test_empty_part_changes_nothing(memory, empty_lse):
    """Other libraries mark an empty row with +inf."""
    [(out, lse)], empty = random_parts(1), constant_part(0, empty_lse)
    for parts in ([(out, lse), empty], [empty, (out, lse)]):
        merged_out, merged_lse = merge(memory, parts)
        assert_same_bits([merged_out], [out])
        np.testing.assert_allclose(merged_lse, lse, rtol=2e-7)
    assert_rows(merge(memory, [empty, empty]), 0, -np.inf)
    assert_rows(merge(memory, [empty, empty], sink_logits=np.arange(5, dtype=FP32)), 0, np.arange(5))


def test_nan_row_stays_nan_and_spares_the_others(memory):
    parts = [constant_part(1, 0), constant_part(3, 0)]
    parts[1][0][0], parts[1][1][0] = np.nan, np.nan
    out, lse = merge(memory, parts)
    assert np.isnan(out[0].astype(FP32)).all()
    assert np.isnan(lse[0]).all()
    assert_rows((out[1], lse[1]), 2, math.log(2))


@pytest.mark.parametrize("part", [0, 2])
def test_result_may_overwrite_a_part(memory, part):
    parts = random_parts(3, (40, 16), 1024)
    tensors = put_parts(memory, parts)
    result = lt.merge(tensors, out=tensors[part][0], lse=tensors[part][1])
    assert_same_bits(memory.get_all(result), merge(memory, parts))


def test_merge_makes_its_own_outputs(memory):
    parts = random_parts(2)
    tensors = put_parts(memory, parts)
    assert_same_bits(memory.get_all(lt.merge(tensors)), merge(memory, parts))
    wide = lt.merge(tensors, out_dtype=memory.dtype(FP32))
    assert_same_bits(memory.get_all(wide), merge(memory, parts, out_dtype=FP32))


def test_halves_of_a_context_merge_into_the_whole(target):
    whole = random_case((700, 100), 16, 2, sinks=FP32)
    middle = np.array([333, 0], np.int32)
    older = whole.but(keys=[keys[:end] for keys, end in zip(whole.keys, middle, strict=True)], causal=False)
    halves = [target.run(half, out_dtype=FP32, sink_logits=None) for half in (older, whole.but(kv_starts=middle))]
    whole.expected.check(*merge(target.memory, halves, sink_logits=whole.options["sink_logits"]))


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_fp32_parts_are_rounded_once_to_a_narrow_output(memory, dtype):
    parts = random_parts(5, dtype=FP32)
    wide, lse = merge(memory, parts)
    assert_same_bits(merge(memory, parts, out_dtype=dtype), [wide.astype(dtype), lse])
    allocated = lt.merge(put_parts(memory, parts), out_dtype=memory.dtype(dtype))
    assert_same_bits(memory.get_all(allocated), [wide.astype(dtype), lse])


# What to change in a good call, given a function that makes tensors; the error; and the argument that it names.
BAD_CALLS = {
    "no_parts": (lambda new: {"parts": []}, ValueError, "parts"),
    "too_many_parts": (lambda new: {"parts": [(new(), new(ROWS, FP32))] * 33}, ValueError, "parts"),
    "parts_of_two_shapes": (
        lambda new: {"parts": [(new(), new(ROWS, FP32)), (new((*ROWS, 256)), new(ROWS, FP32))]},
        ValueError,
        "parts",
    ),
    "parts_of_two_dtypes": (
        lambda new: {"parts": [(new(), new(ROWS, FP32)), (new(dtype=FP16), new(ROWS, FP32))]},
        ValueError,
        "parts",
    ),
    "part_lse_shape": (lambda new: {"parts": [(new(), new((2, 3, 4), FP32))]}, ValueError, "parts"),
    "part_lse_dtype": (lambda new: {"parts": [(new(), new(ROWS))]}, ValueError, "parts"),
    "part_is_no_tensor": (lambda new: {"parts": [(new(), [0.0])]}, TypeError, "parts"),
    "sinks_too_few": (lambda new: {"sink_logits": new((4,), FP32)}, ValueError, "sink_logits"),
    "out_shape": (lambda new: {"out": new((*ROWS, 511))}, ValueError, "out"),
    "out_dtype": (lambda new: {"out": new(dtype=FP16)}, ValueError, "out"),
    "lse_shape": (lambda new: {"lse": new((2, 3, 6), FP32)}, ValueError, "lse"),
    "lse_dtype": (lambda new: {"lse": new(ROWS)}, ValueError, "lse"),
}


@pytest.mark.parametrize("name", BAD_CALLS)
def test_bad_argument_is_named_and_nothing_is_written(memory, name):
    def new(shape=(*ROWS, 512), dtype=BF16):
        return memory.blank(shape, dtype)

    change, error, argument = BAD_CALLS[name]
    arguments = {"parts": put_parts(memory, random_parts(2)), "out": new(), "lse": new(ROWS, FP32)} | change(new)
    with pytest.raises(error, match=rf"\b{argument}\b"):
        lt.merge(**arguments)
    assert all((bits(memory.get(arguments[output])) == -1).all() for output in ("out", "lse"))

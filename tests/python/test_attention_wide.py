"""Heads over 128 wide, which a GPU with little shared memory takes in one stage, or in two passes over the values."""

import pytest
from attention_cases import random_case, sinks_of
from memory import FP16, FP32

pytestmark = pytest.mark.attention

WIDE = pytest.mark.parametrize("widths", [(192, 128), (256, 256), (144, 208), (64, 144)], ids=str)
MIX = {"lengths": (900, 9, 0, 2100), "tokens": (70, 0, 1, 2), "dtype": FP16}


@WIDE
@pytest.mark.parametrize("e4m3", [None, "request"])
def test_splits_with_a_window_and_sinks(gpu_target, widths, e4m3):
    mask = {"window": 1500, **sinks_of(gpu_target.sinks)}
    case = random_case(**MIX, heads=(8, 4), widths=widths, e4m3=e4m3, page_size=16, **mask)
    gpu_target.check_splits(case, [None, 1, 3])


@WIDE
def test_batch_invariant_fp32_output(gpu_target, widths):
    gpu_target.check(random_case(**MIX, heads=(2, 1), widths=widths), batch_invariant=True, out_dtype=FP32)


def test_both_passes_drop_the_same_weights(gpu_target):
    gpu_target.check(random_case(**MIX, heads=(2, 1), widths=(256, 256), dropout=0.2, dropout_seed=7))

"""Narrow windows in calls so large that each block of a GPU takes many steps along several requests."""

import pytest
from attention_cases import DTYPES, Repeated, random_case, sinks_of

pytestmark = pytest.mark.attention

NARROW = (16, 16)


@pytest.mark.every_sink_mode
@pytest.mark.parametrize("window", [128, 256, 350])
@pytest.mark.parametrize("heads", [(1, 1), (3, 1), (8, 1)], ids=str)
def test_long_runs_of_queries(gpu_target, heads, window):
    mask = {"window": window, "starts": (0, 21, 0), **sinks_of(gpu_target.sinks)}
    few = random_case((600, 453, 5), (600, 77, 9), heads=heads, widths=NARROW, page_size=16, **mask)
    gpu_target.check(Repeated.of(few, [0, 1, 2] * (160 // heads[0])))


@pytest.mark.parametrize("sink_tokens", [0, 1, 8, 9])
@pytest.mark.parametrize("align", ["top_left", "bottom_right"])
def test_window_on_both_sides_of_queries_that_outnumber_the_keys(gpu_target, align, sink_tokens):
    mask = {"causal": False, "window": (150, 40), "align": align, "sink_tokens": sink_tokens}
    few = random_case((100, 400), 330, heads=(2, 1), widths=NARROW, page_size=24, **mask)
    gpu_target.check(Repeated.of(few, [0, 1] * 40))


@pytest.mark.every_sink_mode
@DTYPES
def test_contiguous_keys_without_lengths(gpu_target, dtype):
    mask = {"window": 128, **sinks_of(gpu_target.sinks)}
    gpu_target.check(random_case((200,), 200, heads=(192, 24), widths=NARROW, dtype=dtype, form="batched", **mask))


@pytest.mark.parametrize("sink_tokens", [0, 4])
@pytest.mark.parametrize("excess", [0, 1], ids=["widest", "too_wide"])
def test_widest_window_of_the_sliding_kernel(gpu_target, excess, sink_tokens):
    window = 418 - 8 * bool(sink_tokens) + excess
    few = random_case((601,), 96, heads=(8, 1), widths=NARROW, window=window, sink_tokens=sink_tokens)
    gpu_target.check(Repeated.of(few, [0] * 50))

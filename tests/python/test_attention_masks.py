"""Which keys count in `lt.attention`: causality, alignment, windows, left padding and both kinds of sink."""

import math

import numpy as np
import pytest
from attention_cases import (
    COMMON_WIDTHS,
    DECODE,
    MIX,
    PREFILL,
    SINK_MODES,
    TOKENS,
    probe,
    random_case,
    sinks_of,
    spelling_case,
)
from cases import MASKS, id_of
from memory import BF16, FP16, FP32, assert_same_bits

import latentia as lt

pytestmark = pytest.mark.attention

PATHS = {
    "fixed": {"lengths": (200, 200), "tokens": 200, "form": "batched"},
    "ragged": {"lengths": (300, 0, 70), "tokens": (150, 2, 70), "form": "packed"},
    "split": {"lengths": (1500, 300), "tokens": 2, "form": "batched", "window": 700},
    "paged_decode": {**DECODE, "page_size": 16},
    "paged_prefill": {**PREFILL, "page_size": 16},
    "mix": {**MIX, "page_size": 16},
}
ROUND_TILES = [size + step for size in (16, 64, 128, 144) for step in (-1, 0, 1)]
# The long request puts an edge at every place in a tile, and the others end round the ends of tiles.
SWEEP = {"lengths": (480, 431, 432, 433, 511, 512, 513, 200), "tokens": (200, 1, 1, 1, 1, 2, 1, 7)}
GEOMETRIES = pytest.mark.parametrize(
    "geometry",
    [{"heads": (8, 1), "page_size": 16}, {"heads": (1, 1), "widths": (128, 128), "form": "packed"}],
    ids=["8_heads_width_64_paged", "1_head_width_128_packed"],
)


@pytest.mark.every_sink_mode
@pytest.mark.parametrize("mode", SINK_MODES)
@pytest.mark.parametrize("path", PATHS)
def test_each_sink_mode_in_each_path(target, path, mode):
    case = random_case(**{"window": 100} | PATHS[path], heads=(8, 2), **sinks_of(SINK_MODES[mode]))
    target.check_splits(case, [None, 5] if path == "split" else [None])


@pytest.mark.parametrize("starts", [None, (131, 1, 0, 0, 44, 129, 5)], ids=["unpadded_paged", "left_padded_batched"])
@pytest.mark.parametrize("mask", MASKS, ids=id_of)
def test_mask_matches_the_reference(target, mask, starts):
    target.check_splits(random_case(**MIX, starts=starts, form="batched" if starts else "paged", **mask))


@COMMON_WIDTHS
@pytest.mark.parametrize("align", ["bottom_right", "top_left"])
def test_more_queries_than_keys(target, align, widths):
    target.check_splits(random_case((3, 140, 0), 300, heads=(2, 1), widths=widths, align=align, window=50, sinks=FP32))


@pytest.mark.parametrize(
    ("position", "window", "sink_tokens", "mean", "keys"),
    [(9, 4, 0, 7.5, 4), (9, 4, 2, 31 / 6, 6), (4, 4, 2, 2, 5), (1, 2, 4, 0.5, 2), (9, 10, 0, 4.5, 10)],
)
def test_window_and_sink_tokens_count_each_key_once(target, position, window, sink_tokens, mean, keys):
    """The query is the first of three, so that there are later keys to see by mistake."""
    out, lse = target.check(probe([range(position + 3)], 3, window=window, sink_tokens=sink_tokens))
    np.testing.assert_allclose(out[0, 0].astype(FP32), mean, rtol=2**-7)
    np.testing.assert_allclose(lse[0, 0], math.log(keys), atol=1e-5)


@GEOMETRIES
@pytest.mark.parametrize("window", sorted([1, *ROUND_TILES, 136, 137, 138, 255, 256, 257, 288, 289]))
def test_window_edges_round_tiles(target, window, geometry):
    target.check_splits(spelling_case(**SWEEP, **geometry, window=window))


@GEOMETRIES
@pytest.mark.parametrize("sink_tokens", [1, 4, *ROUND_TILES])
def test_sink_token_edges_round_tiles(target, sink_tokens, geometry):
    """The window starts within the sinks in the last request, and far from them in the others."""
    target.check_splits(spelling_case(**SWEEP, **geometry, window=128, sink_tokens=sink_tokens))


@pytest.mark.parametrize("heads", [(1, 1), (4, 1), (16, 2)], ids=str)
@pytest.mark.parametrize(("window", "sink_tokens"), [(20, 0), (81, 0), (128, 0), (128, 4), (129, 16), (64, 70)])
def test_window_slides_out_of_the_sinks_in_one_prefill(target, window, sink_tokens, heads):
    target.check(spelling_case((330,), 330, heads=heads, window=window, sink_tokens=sink_tokens, form="batched"))


@pytest.mark.parametrize("right", [15, 16, 64, 127, 128, 144])
def test_right_edges_round_tiles(target, right):
    target.check_splits(spelling_case(**SWEEP, window=(16, right), causal=False, align="top_left"))


@TOKENS
@pytest.mark.parametrize("window", [200, 2**31 - 1, 2**40, (None, None), (-1, -1)], ids=str)
def test_window_wider_than_the_context_is_no_window(target, window, tokens):
    target.check(random_case((200, 7), tokens), window=window)


def test_causal_mask_aligns_to_the_last_key(target):
    lses = [[-np.inf], [-np.inf], [-np.inf], [0], [math.log(2)]]
    target.check_rows(probe([[2, 4]], 5), [[0], [0], [0], [2], [3]], lses)


def test_top_left_mask_aligns_to_the_first_key_after_the_padding(target):
    case = probe([[100, 2, 4]], 3, align="top_left", kv_starts=np.array([1]))
    target.check_rows(case, [[2], [3], [3]], np.log([[1], [2], [2]]))


def test_sink_tokens_count_from_the_end_of_the_padding(target):
    case = probe([range(100)], window=1, sink_tokens=2, kv_starts=np.array([63]))
    target.check_rows(case, (63 + 64 + 99) / 3, math.log(3))


@pytest.mark.parametrize("lse_includes_sink", [True, False])
@pytest.mark.parametrize(("heads", "sinks"), [((10, 2), FP32), ((16, 16), BF16), ((65, 1), FP16)], ids=str)
def test_each_head_has_its_own_sink_logit(target, heads, sinks, lse_includes_sink):
    options = {"heads": heads, "sinks": sinks, "lse_includes_sink": lse_includes_sink}
    target.check_splits(random_case((0, 1, 200, 40), (1, 2, 1, 40), **options))


@TOKENS
@pytest.mark.parametrize("window", [4096, 128])
def test_sink_logit_counts_once_and_is_not_scaled(target, window, tokens):
    case = probe([np.ones(4096 + tokens)], tokens, window=window, sink_logits=np.full(4, math.log(window), FP32))
    target.check_rows(case, 0.5, math.log(2 * window), splits=[1, 2, 8])


@TOKENS
def test_sink_logit_is_not_capped(target, tokens):
    case = probe([np.ones(4096)], tokens, window=128, sink_logits=np.full(4, math.log(128), FP32), softcap=1.0)
    target.check_rows(case, 0.5, math.log(256), splits=[1, 8])


@TOKENS
def test_infinite_sink_logits(target, tokens):
    sinks = np.array([-np.inf, np.inf, 1000, -1000], FP32)
    case = probe([np.ones(200), []], tokens, sink_logits=sinks, causal=False)
    values, keys = [[[1, 0, 0, 1]], [[0, 0, 0, 0]]], math.log(200)
    target.check_rows(case, values, [[[keys, np.inf, 1000, keys]], [sinks]])
    target.check_rows(case, values, [[[keys]], [[-np.inf]]], lse_includes_sink=False)


def test_sink_logit_of_minus_infinity_is_no_sink(target):
    case = random_case(**MIX)
    result = target.check(case, sink_logits=np.full(4, -np.inf, FP32))
    if target.kernel:  # automatic selection may take another kernel without the sink
        assert_same_bits(result, target.run(case))


@pytest.mark.parametrize("who_has_the_sink", ["part", "merge"])
def test_results_of_parts_merge_into_the_whole(target, who_has_the_sink):
    """One key of value 1, three of value 0, no keys, and a sink that weighs as much as all of them."""
    sinks = np.full(4, math.log(4), FP32)
    calls = [
        target.call(probe([[1]], sink_logits=sinks if who_has_the_sink == "part" else None)),
        target.call(probe([[0, 0, 0]])),
        target.call(probe([[]])),
    ]
    own_sinks = target.memory.put(sinks) if who_has_the_sink == "merge" else None
    out, lse = target.memory.get_all(lt.merge([call.launch() for call in calls], sink_logits=own_sinks))
    np.testing.assert_allclose(out.astype(FP32), 1 / 8, rtol=2**-7)
    np.testing.assert_allclose(lse, math.log(8), atol=1e-5)

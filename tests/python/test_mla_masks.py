"""Which keys count: causality, alignment, windows, sink tokens, sink logits and left padding."""

import math

import numpy as np
import pytest
from cases import MASKS, assert_rows, id_of, probe, random_case
from memory import BF16, FP16, FP32, assert_same_bits


@pytest.mark.parametrize("starts", [None, (0, 1, 64, 131, 77)], ids=["unpadded", "left_padded"])
@pytest.mark.parametrize("mask", MASKS, ids=id_of)
def test_mask_matches_the_reference(target, mask, starts):
    case = random_case((0, 3, 129, 450, 77), 10, 5, starts=starts, **mask)
    target.check(case, splits=1)
    target.check(case, splits=3)


@pytest.mark.parametrize("page_size", [1, 16, 64])
def test_window_slides_through_a_long_prefill(target, page_size):
    mask = {"window": 70, "sink_tokens": 3, "starts": (10, 0)}
    target.check(random_case((500, 300), 4, (260, 1), sinks=FP32, page_size=page_size, **mask))


@pytest.mark.parametrize(
    ("position", "window", "sink_tokens", "mean", "keys"),
    [(9, 4, 0, 7.5, 4), (9, 4, 2, 31 / 6, 6), (4, 4, 2, 2, 5), (1, 2, 4, 0.5, 2), (9, 10, 0, 4.5, 10)],
)
def test_window_and_sink_tokens_count_each_key_once(target, position, window, sink_tokens, mean, keys):
    """The query is the first of three, so that there are later keys to see by mistake."""
    out, lse = target.run(probe([range(position + 3)], tokens=3, window=window, sink_tokens=sink_tokens))
    assert_rows((out[0, 0], lse[0, 0]), mean, math.log(keys))


@pytest.mark.parametrize("sink_tokens", [0, 63, 64, 65])
@pytest.mark.parametrize("window", [1, 64, 128, 129])
def test_window_edges_at_tile_boundaries(target, window, sink_tokens):
    """Key j's value is channel j alone, so the output spells out which keys a query saw."""
    lengths, tokens = (130, 194, 258, 386), 5
    case = probe([np.eye(length, 512) for length in lengths], tokens=tokens, window=window, sink_tokens=sink_tokens)
    out, lse = target.run(case)
    for request, token in np.ndindex(len(lengths), tokens):
        end = lengths[request] - tokens + token + 1
        seen = sorted({*range(sink_tokens), *range(max(end - window, 0), end)})
        assert [np.flatnonzero(row).tolist() for row in out[request, token].astype(FP32)] == [seen] * 3
        assert_rows((out[request, token][:, seen], lse[request, token]), 1 / len(seen), math.log(len(seen)))


@pytest.mark.parametrize("window", [200, 2**29, 2**31 - 1, 2**40, (None, None), (-1, -1)], ids=str)
def test_window_wider_than_the_context_is_no_window(target, window):
    case = random_case((200, 7), 16, 2)
    case.expected.check(*target.run(case, window=window))


def test_causal_mask_aligns_to_the_last_key(target):
    lses = [[-np.inf], [-np.inf], [-np.inf], [0], [math.log(2)]]
    assert_rows(target.run(probe([[2, 4]], tokens=5)), [[0], [0], [0], [2], [3]], lses)


def test_top_left_mask_aligns_to_the_first_key_after_the_padding(target):
    case = probe([[100, 2, 4]], tokens=3, align="top_left", kv_starts=np.array([1]))
    assert_rows(target.run(case), [[2], [3], [3]], np.log([[1], [2], [2]]))


def test_sink_tokens_count_from_the_end_of_the_padding(target):
    case = probe([range(100)], window=1, sink_tokens=2, kv_starts=np.array([63]))
    assert_rows(target.run(case), (63 + 64 + 99) / 3, math.log(3))


@pytest.mark.parametrize("lse_includes_sink", [True, False])
@pytest.mark.parametrize(("heads", "sinks"), [(10, FP32), (16, BF16), (65, FP16)], ids=str)
def test_each_head_has_its_own_sink_logit(target, heads, sinks, lse_includes_sink):
    case = random_case((0, 1, 300), heads, 2, sinks=sinks, lse_includes_sink=lse_includes_sink)
    target.check(case, splits=1)
    target.check(case, splits=4)


@pytest.mark.parametrize("splits", [1, 2, 8])
@pytest.mark.parametrize("window", [4096, 128])
def test_sink_logit_counts_once_and_is_not_scaled(target, window, splits):
    case = probe([np.ones(4096)], window=window, sink_logits=np.full(3, math.log(window), FP32))
    assert_rows(target.run(case, splits=splits), 0.5, math.log(2 * window))


@pytest.mark.parametrize("splits", [1, 2])
def test_infinite_sink_logits(target, splits):
    case = probe([np.ones(200), []], sink_logits=np.array([-np.inf, np.inf, 1000], FP32))
    values = [[[1, 0, 0]], [[0, 0, 0]]]
    lses = [[[math.log(200), np.inf, 1000]], [[-np.inf, np.inf, 1000]]]
    assert_rows(target.run(case, splits=splits), values, lses)
    assert_rows(target.run(case, splits=splits, lse_includes_sink=False), values, [[[math.log(200)]], [[-np.inf]]])


def test_sink_logit_of_minus_infinity_is_no_sink(target):
    case = random_case((300, 0, 1))
    assert_same_bits(target.run(case, sink_logits=np.full(16, -np.inf, FP32)), target.run(case))

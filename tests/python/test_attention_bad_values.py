"""Bad indices of `lt.attention`: NaN for that request alone on a GPU, and an exception where values are checked."""

import numpy as np
import pytest
from attention_calls import AttentionTarget
from attention_cases import random_case
from calls import check_bad_value, check_unruly_query_offsets
from memory import FP32

pytestmark = pytest.mark.attention

LENGTHS = (100, 300, 0, 700)
TOKENS = pytest.mark.parametrize("tokens", [2, (1, 70, 1, 2)], ids=["decode", "prefill"])
SPLITS = pytest.mark.parametrize("splits", [1, 4], ids=["unsplit", "split"])


def clean_case(tokens, **options):
    """It holds no NaN, so one in a result is the kernel's doing."""
    return random_case(LENGTHS, tokens, sinks=FP32, garbage=0, unused_entry=0, **options)


@TOKENS
@SPLITS
@pytest.mark.parametrize(("page_size", "position"), [(64, 0), (64, 230), (1, 130), (24, 130)])
def test_live_page_just_past_the_cache(target, page_size, position, splits, tokens):
    case = clean_case(tokens, page_size=page_size)
    check_bad_value(target, case, "page_table", (1, position // page_size), len(case.pool), splits=splits)


@TOKENS
@pytest.mark.parametrize("page", [-1, 2**31 - 1, 2**32 + 1])
def test_live_page_far_out_of_range(target, page, tokens):
    check_bad_value(target, clean_case(tokens), "page_table", (1, 2), page)


@TOKENS
@pytest.mark.parametrize(
    "options",
    [{"window": 20, "sink_tokens": 3}, {"e4m3": "head"}, {"softcap": 2.0}, {"widths": (128, 128)}],
    ids=["sink_tokens", "e4m3", "softcap", "width_128"],
)
def test_bad_first_page_on_other_paths(target, options, tokens):
    check_bad_value(target, clean_case(tokens, **options), "page_table", (1, 0), -1)


@TOKENS
@SPLITS
@pytest.mark.parametrize("form", ["paged", "batched", "spaced"])
def test_length_just_past_the_room_of_its_request(target, form, splits, tokens):
    case = clean_case(tokens, form=form)
    room = {"paged": case.page_table.shape[1] * 64, "batched": 700, "spaced": np.diff(case.kv_offsets)[1]}[form]
    check_bad_value(target, case, "kv_lengths", 1, int(room) + 1, splits=splits)


@TOKENS
def test_length_just_past_the_bias(target, tokens):
    check_bad_value(target, clean_case(tokens, bias=("H1N",)), "kv_lengths", 3, 701, request=3)


@TOKENS
@pytest.mark.parametrize(("name", "value"), [("kv_lengths", -1), ("kv_lengths", 2**32 + 5), ("kv_starts", -1)])
def test_length_or_start_far_out_of_range(target, name, value, tokens):
    check_bad_value(target, clean_case(tokens, starts=(0, 3, 0, 70)), name, 1, value)


@TOKENS
@pytest.mark.parametrize(("index", "offset", "request_hit"), [(0, -1, 0), (4, 1101, 3), (4, 399, 3), (4, 2**32, 3)])
def test_key_offset_outside_the_keys_or_backwards(target, index, offset, request_hit, tokens):
    check_bad_value(target, clean_case(tokens, form="packed"), "kv_offsets", index, offset, request_hit)


@pytest.mark.parametrize(("index", "offset", "request_hit"), [(0, -1, 0), (4, 75, 3), (4, 2**32 + 74, 3)])
def test_query_offset_outside_the_queries(target, index, offset, request_hit):
    check_bad_value(target, clean_case((1, 70, 1, 2)), "q_offsets", index, offset, request_hit)


@pytest.mark.parametrize("offsets", [(0, 71, 1, 72, 74), (0, 0, 72, 72, 74)], ids=["backwards", "past_max_q_len"])
def test_query_offsets_that_break_the_rules_stay_in_bounds(target, offsets):
    check_unruly_query_offsets(target, clean_case((1, 70, 1, 2)), offsets)


@pytest.mark.parametrize(
    ("form", "name", "index", "value"),
    [("paged", "page_table", (1, 2), -1), ("batched", "kv_lengths", 1, 701), ("packed", "kv_offsets", 4, 1101)],
    ids=["page_table", "kv_lengths", "kv_offsets"],
)
def test_environment_variable_makes_every_device_raise(memory, monkeypatch, form, name, index, value):
    monkeypatch.setenv("LATENTIA_CHECK", "1")
    target = AttentionTarget(None, memory)
    case = random_case(LENGTHS, (1, 70, 1, 2), form=form, window=200, starts=(0, 3, 0, 70))
    target.check(case, layout="padded")
    check_bad_value(target, case, name, index, value, layout="padded")

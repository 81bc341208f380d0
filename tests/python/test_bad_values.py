"""Indices out of range: NaN for that request alone on a GPU, and an exception where values are checked."""

import pytest
from calls import SCHEDULES, Target, check_bad_value, check_unruly_query_offsets
from cases import random_case
from memory import FP32

LENGTHS = (100, 300, 0, 700)


@SCHEDULES
@pytest.mark.parametrize(("page_size", "position"), [(64, 0), (64, 298), (1, 130), (16, 130)])
def test_live_page_just_past_the_cache(target, page_size, position, options):
    case = random_case(LENGTHS, 20, 2, page_size=page_size, sinks=FP32, garbage=0)
    check_bad_value(target, case, "page_table", (1, position // page_size), len(case.pool), **options)


@pytest.mark.parametrize("page", [-1, 2**31 - 1, 2**32 + 1, -(2**32) + 1])
def test_live_page_far_out_of_range(target, page):
    check_bad_value(target, random_case(LENGTHS, 128, garbage=0), "page_table", (1, 2), page)


@SCHEDULES
def test_length_just_past_the_page_table(target, options):
    case = random_case(LENGTHS, 20, 2, sinks=FP32, garbage=0, unused_entry=0)
    check_bad_value(target, case, "kv_lengths", 1, case.page_table.shape[1] * 64 + 1, **options)


@pytest.mark.parametrize("length", [-1, 2**31 - 1, 2**32 + 5])
def test_length_far_out_of_range(target, length):
    check_bad_value(target, random_case(LENGTHS, 128, garbage=0), "kv_lengths", 1, length)


def test_negative_start(target):
    check_bad_value(target, random_case(LENGTHS, starts=(0, 3, 0, 70), garbage=0), "kv_starts", 1, -1)


@pytest.mark.parametrize(("index", "offset", "request_hit"), [(0, -1, 0), (4, 8, 3), (4, 2**32 + 7, 3)])
def test_query_offset_outside_the_queries(target, index, offset, request_hit):
    case = random_case(LENGTHS, 10, (1, 3, 1, 2), garbage=0)
    check_bad_value(target, case, "q_offsets", index, offset, request_hit)


def test_query_offsets_that_break_the_rules_stay_in_bounds(target):
    case = random_case(LENGTHS, 10, (1, 3, 1, 2), garbage=0)
    for offsets in ([0, 4, 1, 5, 7], [0, 0, 5, 5, 7]):  # going backwards; more than max_q_len
        check_unruly_query_offsets(target, case, offsets)


@pytest.mark.parametrize(
    ("name", "index", "value"),
    [("page_table", (1, 2), -1), ("kv_lengths", 1, 2**32 + 5), ("kv_starts", 1, -1), ("q_offsets", 4, 8)],
    ids=["page_table", "kv_lengths", "kv_starts", "q_offsets"],
)
def test_environment_variable_makes_every_device_raise(memory, monkeypatch, name, index, value):
    monkeypatch.setenv("LATENTIA_CHECK", "1")
    target = Target(None, memory)
    case = random_case(LENGTHS, 10, (1, 3, 1, 2), starts=(0, 3, 0, 70))
    target.check(case, layout="padded")
    check_bad_value(target, case, name, index, value, layout="padded")

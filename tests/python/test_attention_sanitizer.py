"""Small cases that together reach every path of `lt.attention`. test_sanitizer.py says how to run them."""

import numpy as np
import pytest
from attention_cases import Repeated, random_case, sinks_of
from memory import FP16, FP32

pytestmark = [pytest.mark.attention, pytest.mark.sanitizer]

SMALL_MIX = {"lengths": (300, 9, 0, 200), "tokens": (40, 0, 1, 2)}


@pytest.mark.every_sink_mode
def test_window_with_the_sinks_of_the_kernel(target):
    mask = {"window": 70, "starts": (5, 0, 0, 0), **sinks_of(target.sinks)}
    target.check_splits(random_case(**SMALL_MIX, heads=(10, 2), page_size=16, **mask))


def test_full_and_partial_tiles_of_contiguous_keys(target):
    target.check(random_case((400, 400), 70, heads=(2, 1), form="batched"))


def test_padded_width_of_packed_keys(target):
    case = random_case(**SMALL_MIX, heads=(3, 1), widths=(40, 56), dtype=FP16, form="packed")
    target.check(case, index_dtype=np.int64, out_dtype=FP32)


@pytest.mark.parametrize(
    ("widths", "page_size"), [((96, 96), 24), ((128, 128), 1), ((192, 128), 64), ((256, 256), 8)], ids=str
)
def test_wider_heads(target, widths, page_size):
    target.check(random_case(**SMALL_MIX, heads=(2, 1), widths=widths, page_size=page_size))


def test_e4m3(target):
    target.check_splits(random_case(**SMALL_MIX, widths=(128, 128), e4m3="request"), [None, 3])


def test_every_change_of_logits_and_weights(target):
    changes = {"softcap": 3.0, "alibi": "request", "bias": ("HSN",), "dropout": 0.2, "dropout_seed": 7}
    target.check(random_case((301, 9, 0, 200), (2, 0, 1, 40), heads=(5, 1), form="spaced", **changes))


def test_batch_invariant_leaves(target):
    target.check(random_case((1400, 0, 600), heads=(8, 4), widths=(16, 16)), batch_invariant=True)


def test_one_request_in_many_parts(target):
    target.check(random_case((1400,), heads=(8, 1), widths=(256, 256), e4m3="head"))


@pytest.mark.parametrize("changes", [{}, {"softcap": 3.0}], ids=["plain", "softcap"])
def test_rings_of_jobs_wrap_round(target, changes):
    """Each of 132 blocks has more than the 16 jobs that a ring holds."""
    few = random_case((3, 20, 0, 9), (1, 2, 1, 0), heads=(16, 16), widths=(16, 16), page_size=8, **changes)
    target.check(Repeated.of(few, [0, 1] * 75 + [2, 3]))


def test_ring_of_keys_wraps_round(target):
    """A block has seven steps in several strips, whose windows pass over more keys than the ring holds."""
    few = random_case((330, 500), (70, 130), heads=(1, 1), widths=(16, 16), window=200, **sinks_of(target.sinks))
    target.check(Repeated.of(few, [0, 1] * 190))


def test_short_strips_take_turns_at_the_sink_tokens(target):
    """A block has five requests of one step each, so the third's sink tokens wait for the first's place."""
    few = random_case((3, 20, 0, 9), (1, 2, 1, 1), heads=(4, 4), widths=(16, 16), window=2, **sinks_of(target.sinks))
    target.check(Repeated.of(few, [0, 1, 2, 3] * 42))

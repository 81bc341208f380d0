"""Seeded random calls of `lt.attention` that combine every option."""

import random

import numpy as np
import pytest
from attention_calls import LAYOUTS
from attention_cases import FORMS, NATIVE_WIDTHS, PADDED_WIDTHS, random_case
from memory import BF16, FP16, FP32

pytestmark = pytest.mark.attention

TILE_ENDS = [0, 1, 63, 64, 65, 127, 128, 129, 144, 256]


def draw_shape(draw):
    batch = draw.randint(1, 5)
    lengths = tuple(draw.choice([draw.choice(TILE_ENDS), draw.randint(2, 500)]) for _ in range(batch))
    group, kv_heads = draw.choice([1, 2, 3, 4, 5, 7, 8, 16]), draw.randint(1, 3)
    most = 600 // (group * kv_heads)
    counts = [draw.choice([1, draw.randint(0, 5), draw.randint(1, min(most, 200))]) for _ in range(batch)]
    return {
        "lengths": lengths,
        "tokens": draw.choice([max(counts[0], 1), (*counts[1:], max(counts[0], 1))]),
        "heads": (group * kv_heads, kv_heads),
        "dtype": draw.choice([BF16, FP16]),
        "form": draw.choice([*FORMS, "paged"]),
        "page_size": draw.choice([1, 8, 16, 64, 128, draw.randint(2, 100)]),
        "starts": draw.choice([None, None, tuple(draw.randint(0, length) for length in lengths)]),
    }


def draw_mask(draw):
    sides = tuple(draw.choice([None, draw.randint(0, 150)]) for _ in range(2))
    window = draw.choice([None, draw.randint(1, 300), draw.randint(1, 130), sides])
    return {
        "causal": draw.random() < 0.7,
        "align": draw.choice(["bottom_right", "bottom_right", "top_left"]),
        "window": window,
        "sink_tokens": draw.choice([0, draw.randint(1, 80)]) if window else 0,
        "sinks": draw.choice([None, None, FP32, BF16]),
        "lse_includes_sink": draw.random() < 0.7,
    }


def draw_extras(draw, dtype):
    """What the window kernels do not serve."""
    extras = {
        "e4m3": draw.choice(["unit", "number", "one", "head", "request"]),
        "softcap": draw.choice([1.0, 5.0, 30.0]),
        "alibi": draw.choice(["head", "request"]),
        "bias": (draw.choice(["HSN", "H1N", "SN", "N"]), draw.choice([dtype, FP32])),
        "dropout": draw.uniform(0.05, 0.5),
    }
    chosen = {name: value for name, value in extras.items() if draw.random() < 0.35}
    if "dropout" in chosen:
        chosen |= {"dropout_seed": draw.getrandbits(64), "dropout_offset": draw.getrandbits(40)}
    return chosen | {"widths": draw.choice(NATIVE_WIDTHS + PADDED_WIDTHS)}


@pytest.mark.parametrize("seed", range(40))
@pytest.mark.parametrize("kind", ["narrow", "anything"])
def test_random_call_matches_the_reference(target, kind, seed):
    draw = random.Random(f"{kind} {seed}")
    shape = draw_shape(draw) | draw_mask(draw)
    narrow = {"widths": draw.choice([(64, 64), (64, 64), (32, 32), (40, 56)])}
    shape |= narrow if kind == "narrow" else draw_extras(draw, shape["dtype"])
    options = {
        "layout": draw.choice(LAYOUTS),
        "index_dtype": draw.choice([np.int32, np.int64]),
        "out_dtype": draw.choice([None, None, FP32]),
        "batch_invariant": "dropout" not in shape and draw.random() < 0.15,
    }
    splits = [None] if options["batch_invariant"] else [None, draw.randint(2, 9)]
    target.check_splits(random_case(**shape), splits, **options)

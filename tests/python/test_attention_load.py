"""Calls of `lt.attention` that give each of a GPU's 132 blocks many jobs, whose barriers and buffers it must reuse."""

import functools

import numpy as np
import pytest
from attention_cases import Repeated, random_case, sinks_of

pytestmark = pytest.mark.attention

FEW = 23  # distinct requests of a large batch
WINDOW = {"window": 128}
# The requests to draw from, the size of the batch, and the other arguments of `random_case`.
BATCHES = {
    "decode": ("decodes", 620, {"heads": (16, 8), "page_size": 16}),
    "decode_width_128": ("decodes", 620, {"heads": (8, 8), "widths": (128, 128)}),
    "decode_window": ("decodes", 620, {"heads": (16, 8), **WINDOW}),
    "decode_e4m3": ("decodes", 620, {"heads": (8, 8), "e4m3": "head", "page_size": 24}),
    "short_prefills": ("short", 450, {"heads": (8, 8), "widths": (16, 16), "page_size": 8}),
    "mix_of_33": ("mix", 33, {"heads": (8, 2), "page_size": 16}),
    "mix_of_133_width_256": ("mix", 133, {"heads": (2, 2), "widths": (256, 256)}),
    "mix_of_450": ("mix", 450, {"heads": (4, 2), "page_size": 16}),
    "mix_of_1100_window": ("mix", 1100, {"heads": (2, 1), **WINDOW}),
    "causal_prefills": ("prefills", 48, {"heads": (4, 2)}),
    "causal_prefills_e4m3_alibi": (
        "prefills",
        60,
        {"heads": (2, 2), "widths": (32, 32), "e4m3": "one", "alibi": "head"},
    ),
    "causal_prefills_width_128": ("prefills", 60, {"heads": (2, 1), "widths": (128, 128), "page_size": 16}),
    "window_prefills": ("prefills", 24, {"heads": (8, 1), **WINDOW}),
}


def shape_of(kind):
    """The lengths and the query tokens of a few requests. Some have no keys, and some of the ragged no tokens."""
    if kind == "prefills":
        return (520, 700, 333), (520, 600, 333)
    generator = np.random.default_rng(FEW)
    lengths = generator.permutation(np.geomspace(1, 400, FEW).astype(int))
    lengths[::8] = 0
    tokens = {"decodes": [1], "short": [0, 1, 5, 9, 20, 40], "mix": [0, 1, 1, 1, 2, 1, 4, 1, 17, 1, 150]}[kind]
    return tuple(lengths.tolist()), 1 if kind == "decodes" else tuple(np.resize(tokens, FEW).tolist())


@functools.lru_cache(maxsize=4)
def batch_of(name, sinks=frozenset()):
    kind, size, options = BATCHES[name]
    source = random_case(*shape_of(kind), **options, **sinks_of(sinks))
    order = np.random.default_rng(size).permutation(size) % len(source.keys)
    return Repeated.of(source, order.tolist())


@pytest.mark.parametrize("batch", [name for name in BATCHES if "window" not in name])
def test_many_jobs_for_each_block(target, batch):
    target.check(batch_of(batch))


@pytest.mark.every_sink_mode
@pytest.mark.parametrize("batch", [name for name in BATCHES if "window" in name])
def test_many_jobs_with_a_window_and_the_sinks_of_the_kernel(target, batch):
    target.check(batch_of(batch, frozenset(target.sinks)))


@pytest.mark.parametrize("batch", ["decode", "mix_of_450"])
def test_many_jobs_with_forced_splits(target, batch):
    target.check(batch_of(batch), splits=2)


@pytest.mark.parametrize(
    "shape",
    [
        {"lengths": (600, 600), "tokens": 600, "heads": (32, 4), "form": "batched", "sinks": np.float32, **WINDOW},
        {"lengths": (260,) * 3, "tokens": 260, "heads": (48, 48), "widths": (32, 32), "form": "batched"},
        {
            "lengths": (150,) * 3,
            "tokens": 130,
            "heads": (140, 140),
            "widths": (16, 16),
            "form": "batched",
            "causal": False,
        },
        {"lengths": (1700, 900), "tokens": (1700, 900), "heads": (1, 1), "widths": (128, 128), "form": "packed"},
    ],
    ids=["gpt_oss_window", "48_heads", "140_heads_unmasked", "long_causal"],
)
def test_large_prefill_over_contiguous_keys(target, shape):
    target.check(random_case(**shape))


@pytest.mark.parametrize("form", ["packed", "batched"])
def test_large_ragged_batch_over_contiguous_keys(target, form):
    generator = np.random.default_rng(0)
    lengths, tokens = (generator.integers(0, limit, 450) for limit in (40, 6))
    lengths[::17], tokens[100:170] = 0, 0
    target.check(random_case(tuple(lengths.tolist()), tuple(tokens.tolist()), widths=(32, 32), form=form))


@pytest.mark.parametrize("tokens", [(200, 1, 0, 70), 200], ids=["ragged", "batched"])
def test_page_table_far_wider_than_the_contexts(target, tokens):
    """The host plans by the table's width. Contexts that long would not fit a GPU's L2, so it orders jobs by parts."""
    case = random_case((200, 100, 5, 70), tokens, heads=(23, 23), widths=(64, 16))
    target.check(case, page_table=np.pad(case.page_table, [(0, 0), (0, 300)], constant_values=-1))

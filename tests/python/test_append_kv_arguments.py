"""A bad argument to `lt.append_kv` raises an exception that names it, before anything is written."""

import math

import numpy as np
import pytest
from appends import E4M3, Append, random_append
from calls import refused
from memory import BF16, FP16, FP32, NumpyMemory, TorchMemory

INT32 = np.dtype(np.int32)


@pytest.mark.parametrize(
    ("form", "argument", "shape", "dtype"),
    [
        ("paged", "k", (4, 3, 3, 32), BF16),
        ("paged", "k", (4, 3, 2, 64), BF16),
        ("paged", "k", (3, 64), BF16),
        ("paged", "k", (12, 3, 64), BF16),
        ("paged", "k", (4, 3, 3, 64), FP16),
        ("paged", "k", (4, 3, 3, 64), np.uint8),
        ("paged", "v", (4, 2, 3, 64), BF16),
        ("paged", "v", (4, 3, 3, 32), BF16),
        ("paged", "v", (4, 3, 3, 64), FP32),
        ("paged", "k_cache", (208, 3, 64), BF16),
        ("paged", "k_cache", (13, 0, 3, 64), BF16),
        ("paged", "k_cache", (13, 16, 3, 64), np.int8),
        ("contiguous", "k_cache", (5, 48, 3, 64), BF16),
        ("paged", "v_cache", (12, 16, 3, 64), BF16),
        ("paged", "v_cache", (13, 16, 3, 64), np.uint8),
        ("paged", "kv_lengths", (3,), INT32),
        ("paged", "kv_lengths", (4,), FP32),
        ("paged", "page_table", (3, 3), INT32),
        ("paged", "q_offsets", (5,), INT32),
        ("packed_paged", "q_offsets", (0,), INT32),
        ("paged", "slots", (4, 3), INT32),
        ("slots", "slots", (12,), INT32),
        ("packed_slots", "slots", (2,), INT32),
        ("slots", "slots", (4, 3), FP32),
        ("slots", "page_table", (4, 3), INT32),
        ("packed_slots", "q_offsets", (5,), INT32),
        ("paged", "cos", (48, 33), FP32),
        ("paged", "cos", (48, 0), FP32),
        ("paged", "cos", (0, 16), FP32),
        ("paged", "cos", (48, 1, 16), FP32),
        ("paged", "cos", (48, 16), np.float64),
        ("paged", "sin", (47, 16), FP32),
        ("paged", "sin", (48, 16), BF16),
        ("paged", "positions", (4,), INT32),
        ("paged", "positions", (4, 3), FP32),
        ("paged", "k_scale", (1,), FP32),
    ],
    ids=str,
)
def test_wrong_shape_or_dtype(memory, form, argument, shape, dtype):
    append = Append(memory, random_append(form, pairs=16))
    with refused(append, ValueError, argument):
        append.launch(**{argument: memory.put(np.zeros(shape, dtype))})


@pytest.mark.parametrize(
    ("form", "changes", "error", "argument"),
    [
        ("paged", {"k": None}, TypeError, "k"),
        ("paged", {"v": 1.0}, TypeError, "v"),
        ("paged", {"v_cache": [0]}, TypeError, "v_cache"),
        ("paged", {"kv_lengths": None}, ValueError, "slots and kv_lengths"),
        ("packed_paged", {"q_offsets": None}, ValueError, "q_offsets"),
        ("paged", {"sin": None}, ValueError, "sin"),
        ("paged", {"cos": None}, ValueError, "cos"),
        ("paged", {"cos": None, "sin": None, "interleaved": True}, ValueError, "interleaved"),
        ("paged", {"interleaved": "yes"}, TypeError, "interleaved"),
        ("slots", {"cos": None, "sin": None}, ValueError, "positions"),
        ("slots", {"positions": None}, ValueError, "positions"),
        ("paged", {"v_scale": 2.0}, ValueError, "v_scale"),
        ("paged", {"stream": "fast"}, TypeError, "stream"),
    ],
    ids=str,
)
def test_missing_or_needless_argument(memory, form, changes, error, argument):
    append = Append(memory, random_append(form, pairs=16))
    with refused(append, error, argument):
        append.launch(**changes)


@pytest.mark.parametrize(
    ("form", "argument", "value"),
    [
        ("paged", "k_scale", 0),
        ("paged", "k_scale", math.nan),
        ("paged", "v_scale", -1.0),
        ("paged", "v_scale", np.ones(4, FP32)),
        ("paged", "v_scale", np.ones(3, BF16)),
        ("packed_slots", "k_scale", np.ones((1, 3), FP32)),
        ("paged", "v", np.ones((4, 3, 3, 64), FP16)),
    ],
)
def test_bad_quantisation(memory, form, argument, value):
    append = Append(memory, random_append(form, cache_dtype=E4M3) | {argument: value})
    with refused(append, ValueError, argument):
        append.launch()


@pytest.mark.parametrize("argument", ["k", "v", "k_cache", "v_cache", "cos", "sin", "page_table"])
def test_gaps_in_a_row(memory, argument):
    append = Append(memory, random_append(pairs=16))
    doubled = memory.put(np.repeat(append.given[argument], 2, axis=-1))
    with refused(append, ValueError, argument):
        append.launch(**{argument: doubled[..., ::2]})


def test_one_tensor_as_both_caches(memory):
    append = Append(memory, random_append())
    with refused(append, ValueError, "v_cache"):
        append.launch(v_cache=append.placed["k_cache"])


@pytest.mark.parametrize("argument", ["k_cache", "v_cache"])
def test_cache_that_overlaps_itself(memory, argument):
    append = Append(memory, random_append())
    with refused(append, ValueError, argument):
        append.launch(**{argument: memory.blank((13, 16, 3, 64), BF16, (0, 192, 64, 1))})


def test_read_only_cache():
    append = Append(NumpyMemory(), random_append())
    append.placed["v_cache"].flags.writeable = False
    with refused(append, ValueError, "v_cache"):
        append.launch()


@pytest.mark.parametrize("argument", ["k", "v_cache", "cos"])
def test_tensor_that_requires_grad(argument):
    torch = pytest.importorskip("torch")
    append = Append(TorchMemory(torch, "cpu"), random_append(pairs=16))
    needy = {argument: append.placed[argument].detach().requires_grad_()}
    with refused(append, ValueError, argument):
        append.launch(**needy)
    with torch.no_grad():
        append.check(**needy)


def test_tensor_without_memory():
    torch = pytest.importorskip("torch")
    append = Append(TorchMemory(torch, "cpu"), random_append())
    with refused(append, ValueError, "v"):
        append.launch(v=append.placed["v"].to("meta"))

"""A bad argument to `lt.mla` raises an exception that names it, before anything is written."""

import math

import numpy as np
import pytest
from calls import Call, Target, refused
from cases import random_case
from memory import BF16, FP16, FP32, NumpyMemory

import latentia as lt

INT32 = np.dtype(np.int32)


@pytest.fixture
def call(memory):
    """2 requests, 3 query tokens each, 4 heads."""
    return Call(Target(None, memory), random_case((70, 5), 4, 3))


@pytest.fixture
def ragged_call(memory):
    return Call(Target(None, memory), random_case((70, 5), 4, (1, 3)))


@pytest.mark.parametrize(
    ("argument", "shape", "dtype"),
    [
        ("q_latent", (2, 3, 4, 256), BF16),
        ("q_latent", (4, 512), BF16),
        ("q_latent", (1, 2, 3, 4, 512), BF16),
        ("q_latent", (2, 3, 4, 512), FP16),
        ("q_latent", (2, 3, 4, 512), INT32),
        ("q_latent", (2, 3, 4, 512), np.float64),
        ("q_rope", (2, 3, 4, 32), BF16),
        ("q_rope", (2, 3, 5, 64), BF16),
        ("q_rope", (2, 2, 4, 64), BF16),
        ("q_rope", (6, 4, 64), BF16),
        ("q_rope", (2, 3, 4, 64), FP16),
        ("page_table", (3, 3), INT32),
        ("page_table", (2,), INT32),
        ("page_table", (2, 3), np.int16),
        ("page_table", (2, 3), FP32),
        ("kv_lengths", (1,), INT32),
        ("kv_lengths", (2, 1), INT32),
        ("kv_lengths", (2,), FP32),
        ("kv_starts", (3,), INT32),
        ("kv_starts", (2,), np.uint8),
        ("q_offsets", (3,), INT32),
        ("sink_logits", (3,), FP32),
        ("sink_logits", (1, 4), FP32),
        ("sink_logits", (4,), np.float64),
        ("out", (2, 3, 4, 576), BF16),
        ("out", (2, 4, 3, 512), BF16),
        ("out", (6, 4, 512), BF16),
        ("out", (2, 3, 4, 512), FP16),
        ("lse", (2, 4, 3), FP32),
        ("lse", (2, 3, 4, 1), FP32),
        ("lse", (2, 3, 4), BF16),
        ("workspace", (2**20,), FP32),
    ],
    ids=str,
)
def test_wrong_shape_or_dtype(call, argument, shape, dtype):
    with refused(call, ValueError, argument):
        call.launch(**{argument: call.memory.put(np.zeros(shape, dtype))})


TENSORS = ["q_latent", "q_rope", "page_table", "kv_lengths", "out", "lse"]


@pytest.mark.parametrize("argument", [name for name in TENSORS if name != "lse"])
def test_gaps_in_the_last_dimension(call, argument):
    doubled = call.memory.put(np.repeat(call.memory.get(call[argument]), 2, axis=-1))
    with refused(call, ValueError, argument):
        call.launch(**{argument: doubled[..., ::2]})


@pytest.mark.parametrize("argument", [*TENSORS, "cache", "kv_starts", "sink_logits", "workspace", "plan"])
def test_list_in_place_of_a_tensor(call, argument):
    with refused(call, TypeError, argument):
        call.launch(**{argument: [1, 2]})


@pytest.mark.parametrize(
    ("argument", "value", "error"),
    [
        ("q_latent", None, TypeError),
        ("q_rope", None, ValueError),
        *(("scale", value, ValueError) for value in (0.0, -1.0, math.nan, math.inf, 1e300, 1e-300)),
        ("scale", "0.1", TypeError),
        ("scale", None, TypeError),
        ("window", 0, ValueError),
        ("window", -4, ValueError),
        ("window", 2.5, TypeError),
        ("window", (1, 2, 3), (TypeError, ValueError)),
        ("sink_tokens", -1, ValueError),
        ("sink_tokens", 1.5, TypeError),
        ("align", "left", ValueError),
        ("splits", -1, ValueError),
        ("splits", "2", TypeError),
        ("kernel", "no_such_kernel", ValueError),
        ("kernel", 3, TypeError),
        ("max_q_len", 3, ValueError),
        ("stream", "default", TypeError),
        ("out_dtype", "int8", (TypeError, ValueError)),
    ],
    ids=str,
)
def test_bad_option(call, argument, value, error):
    with refused(call, error, argument):
        call.launch(**{argument: value})


def test_output_over_the_query(call):
    with refused(call, ValueError, "out"):
        call.launch(out=call["q_latent"])


def test_scale_is_required(call):
    del call.arguments["scale"]
    with refused(call, TypeError, "scale"):
        call.launch()


def test_out_dtype_must_agree_with_out(call):
    with refused(call, ValueError, "out_dtype"):
        call.launch(out_dtype=call.memory.dtype(FP32))


def test_out_dtype_is_the_query_dtype_or_fp32(call):
    with refused(call, ValueError, "out(_dtype)?"):
        call.launch(out=None, out_dtype=call.memory.dtype(FP16))


@pytest.mark.parametrize(
    ("shape", "dtype"), [((4, 64, 320), BF16), ((4, 64, 512), BF16), ((4, 64, 576), FP16)], ids=str
)
def test_cache_that_does_not_fit_the_query(call, shape, dtype):
    with refused(call, ValueError, "cache"):
        call.launch(cache=lt.LatentCache(call.memory.blank(shape, dtype)))


@pytest.mark.parametrize(("argument", "value"), [("q_offsets", None), ("max_q_len", None), ("max_q_len", -1)])
def test_packed_queries_need_their_description(ragged_call, argument, value):
    with refused(ragged_call, ValueError, argument):
        ragged_call.launch(**{argument: value})


@pytest.mark.parametrize(("shape", "dtype"), [((2,), INT32), ((3,), FP32), ((1, 3), INT32)], ids=str)
def test_wrong_query_offsets(ragged_call, shape, dtype):
    with refused(ragged_call, ValueError, "q_offsets"):
        ragged_call.launch(q_offsets=ragged_call.memory.put(np.zeros(shape, dtype)))


def test_planning_checks_its_arguments_too(call):
    with refused(call, ValueError, "kv_lengths"):
        lt.plan_mla(**call.arguments | {"kv_lengths": call["kv_lengths"][:1]})


def test_workspace_one_byte_short(target):
    call = Call(target, random_case((900,)), splits=4)
    if call.plan.workspace_bytes == 0:
        pytest.skip("this kernel needs no workspace")
    with refused(call, ValueError, "workspace"):
        call.launch(workspace=call["workspace"][:-1])


def test_kernel_that_cannot_run_on_this_device(call):
    backend = "cuda" if call.memory.on_gpu else "cpu"
    dense = [kernel for kernel in lt.kernels() if kernel.operator == "mla"]
    others = [kernel.name for kernel in dense if kernel.backend != backend or not kernel.available]
    if not others:
        pytest.skip("every kernel of this build runs on this device")
    for name in others:
        with refused(call, (ValueError, NotImplementedError), name):
            call.launch(kernel=name)


@pytest.mark.parametrize("argument", ["out", "lse"])
def test_read_only_output(argument):
    call = Call(Target(None, NumpyMemory()), random_case((70, 5)))
    call[argument].flags.writeable = False
    with refused(call, ValueError, argument):
        call.launch()


@pytest.mark.parametrize("argument", [*TENSORS[1:], "cache", "kv_starts", "sink_logits", "workspace"])
def test_tensor_on_another_device(gpu_memory, argument):
    call = Call(Target(None, gpu_memory), random_case((70, 5), sinks=FP32, starts=(0, 1)), splits=2)
    on_host = lt.LatentCache(call["cache"].data.cpu()) if argument == "cache" else call[argument].cpu()
    with refused(call, ValueError, argument):
        call.launch(**{argument: on_host})


@pytest.mark.parametrize(
    "shape", [{"widths": (128, 64)}, {"widths": (512, 12)}, {"widths": (512, 72)}, {"dtype": FP32}], ids=str
)
def test_what_only_the_cpu_serves_is_refused_on_a_gpu(gpu_memory, shape):
    with pytest.raises((NotImplementedError, ValueError), match=r"q_latent|q_rope|cache|data"):
        Target(None, gpu_memory).run(random_case((70, 5), **shape))

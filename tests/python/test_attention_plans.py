"""How `lt.attention` chooses a kernel, and its plans, workspaces and buffers."""

import itertools

import numpy as np
import pytest
from attention_calls import FAMILIES, AttentionTarget, compiled_modes, family_and_mode, gpu_kernels
from attention_cases import DECODE, MIX, PHASES, PREFILL, SINK_MODES, each_form, random_case, sinks_of
from memory import BF16, FP32, assert_same_bits

import latentia as lt

pytestmark = pytest.mark.attention


@pytest.mark.skipif("cuda" not in lt.backends(), reason="this build has no CUDA back end")
def test_every_family_of_gpu_kernels_has_every_compiled_mode():
    assert set() < compiled_modes() <= SINK_MODES.keys()
    assert sorted(map(family_and_mode, gpu_kernels())) == sorted(itertools.product(FAMILIES, compiled_modes()))


@pytest.mark.parametrize("mode", SINK_MODES)
@pytest.mark.parametrize("widths", [(64, 64), (128, 128)], ids=str)
@pytest.mark.parametrize("queries", [DECODE, PREFILL, MIX], ids=["decode", "prefill", "mix"])
def test_automatic_selection_takes_the_smallest_compiled_sink_mode(gpu_memory, queries, widths, mode):
    case = random_case(**queries, widths=widths, window=128, **sinks_of(SINK_MODES[mode]))
    _, chosen = family_and_mode(AttentionTarget(None, gpu_memory).call(case).plan.kernel)
    covering = [compiled for compiled in compiled_modes() if SINK_MODES[mode] <= SINK_MODES[compiled]]
    assert chosen == min(covering, key=lambda compiled: len(SINK_MODES[compiled]))


@pytest.mark.parametrize(
    ("shape", "family"),
    [
        ({"lengths": (4096,), "heads": (32, 8), "widths": (128, 128)}, "sm75_decode"),
        ({"lengths": (1024,), "tokens": 1024, "heads": (16, 16), "widths": (192, 128)}, "sm90_prefill"),
        ({"lengths": (2048,), "tokens": 2048, "heads": (64, 8), "window": 256}, "sm90_sliding"),
    ],
    ids=["decode", "short_prompt", "window_256"],
)
def test_automatic_selection_on_hopper(gpu_memory, shape, family):
    if not any(kernel.available and kernel.name.startswith(family) for kernel in lt.kernels()):
        pytest.skip("this GPU is not a Hopper")
    assert family_and_mode(AttentionTarget(None, gpu_memory).call(random_case(**shape)).plan.kernel)[0] == family


@pytest.mark.every_sink_mode
def test_plan_names_a_kernel_that_can_run_here_and_writes_nothing(target):
    call = target.call(random_case(**MIX))
    kernel = next(kernel for kernel in lt.kernels() if kernel.name == call.plan.kernel)
    backend = "cuda" if target.memory.on_gpu else "cpu"
    assert (kernel.operator, kernel.backend, kernel.available) == ("attention", backend, True)
    assert target.kernel in (None, kernel.name)
    call.assert_nothing_written()


def test_planned_call_gives_the_bits_of_an_unplanned_one(target):
    for call in target.call(random_case(**MIX)).with_splits([None, 5]):
        assert_same_bits(call.check(plan=call.plan), call.run(workspace=None, out=None, lse=None))


@each_form()
def test_plan_serves_new_lengths_and_tables(target, form):
    short, uneven = (random_case(lengths, capacity=1025, form=form) for lengths in [(16,) * 4, (1025, 0, 1, 700)])
    call = target.call(short)
    for case in (uneven, short):
        call.load(case)
        call.check(case, plan=call.plan)


@PHASES
def test_each_call_uses_its_own_scale(target, phase):
    cases = [random_case(**phase, scale=scale) for scale in (0.05, 0.15)]
    call = target.call(cases[0])
    for case in cases:
        call.check(case, scale=case.options["scale"], plan=call.plan)


def test_workspace_needs_no_alignment(target):
    for call in target.call(random_case(**MIX)).with_splits([None, 4]):
        call.check(workspace=target.memory.blank((call.plan.workspace_bytes,), np.uint8, shift=1))


@pytest.mark.parametrize(("batch", "tokens"), [(1, 1), (128, 1), (2, 4096)])
def test_workspace_does_not_grow_with_the_context(target, batch, tokens):
    memory, width = target.memory, max(target.least_width, 64)
    q, pool = (memory.uninitialised((*rows, width), BF16) for rows in [(batch, tokens, 32), (1, 256, 8)])

    def workspace_bytes(length):
        table, lengths = np.zeros((batch, length // 256), np.int32), np.full(batch, length, np.int32)
        paging = {"page_table": memory.put(table), "kv_lengths": memory.put(lengths)}
        mask = {"causal": True, "window": 128 if "sliding" in (target.kernel or "") else None}
        return lt.plan_attention(q, pool, pool, kernel=target.kernel, **mask, **paging).workspace_bytes

    assert workspace_bytes(2**22) == workspace_bytes(2**18) < 128e6


@pytest.mark.parametrize("queries", [DECODE, MIX], ids=["batched", "ragged"])
@pytest.mark.parametrize("out_dtype", [None, FP32], ids=str)
def test_call_makes_its_own_outputs(target, out_dtype, queries):
    asked = None if out_dtype is None else target.memory.dtype(out_dtype)
    call = target.call(random_case(**queries, widths=(64, 32)))
    out, lse = call.check(out=None, lse=None, workspace=None, out_dtype=asked)
    assert (out.dtype, lse.dtype) == (BF16 if out_dtype is None else out_dtype, FP32)


def test_defaults_are_no_mask_and_the_scale_of_the_keys_width(target):
    width = max(target.least_width, 64)
    case = random_case((70, 70), 5, widths=(width, 32), form="batched", causal=False, scale=width**-0.5)
    memory = target.memory
    result = lt.attention(*map(memory.put, (case.q, *case.split(case.kv))), kernel=target.kernel)
    case.expected.check(*memory.get_all(result))

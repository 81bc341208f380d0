"""Graphs, streams and devices."""

import numpy as np
import pytest
from calls import Call, Target
from cases import random_case
from gpu import (
    capture,
    check_allocates_nothing,
    check_on_another_device,
    check_replays,
    check_side_by_side,
    check_thousand_calls,
    check_waits_for_its_stream,
)

import latentia as lt


@pytest.mark.parametrize("heads", [16, 128])
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_graph_replays_with_new_lengths_and_tables(gpu_target, batch_invariant, heads):
    short, uneven = (random_case(lengths, heads, capacity=4097) for lengths in [(16, 16, 16, 16), (4097, 0, 1, 700)])
    call = Call(gpu_target, short, batch_invariant=batch_invariant)
    check_replays(call, [short, uneven, short])


def test_decode_step_can_be_captured_whole(gpu_memory):
    case = random_case((1,), 16)
    call = Call(Target(None, gpu_memory), case)
    slots = gpu_memory.put(case.page_table[:, 0] * 64)
    rows = [gpu_memory.put(part) for part in case.split(case.keys[0])]

    def step():
        call["cache"].append(*rows, slots)
        return lt.merge([call.launch(out=None, lse=None, workspace=None)])

    graph, merged = capture(gpu_memory, step)
    call["cache"].data[...] = np.nan
    graph.replay()
    case.expected.check(*gpu_memory.get_all(merged))


def test_call_with_its_buffers_allocates_nothing(gpu_target):
    check_allocates_nothing(Call(gpu_target, random_case((900, 70)), splits=4))


@pytest.mark.parametrize("how", ["current", "object", "handle"])
def test_call_waits_for_earlier_work_on_its_stream(gpu_target, how):
    check_waits_for_its_stream(gpu_target, random_case((900, 70)), how)


@pytest.mark.parametrize("own_workspace", [True, False])
def test_two_streams_run_side_by_side(gpu_target, own_workspace):
    calls = [Call(gpu_target, random_case(lengths), splits=8) for lengths in [(2000, 70), (65, 1500, 300)]]
    check_side_by_side(calls, own_workspace)


@pytest.mark.parametrize("heads", [16, 128])
def test_thousand_calls_back_to_back_under_load(gpu_target, heads):
    call = Call(gpu_target, random_case((1025, 257, 600, 64), heads))
    check_thousand_calls(call, "kv_lengths", [(1025, 0, 255, 64), (256, 257, 600, 1)])


def test_tensors_on_a_device_that_is_not_current(gpu_memory):
    check_on_another_device(Target(None, gpu_memory), random_case((900, 70)))

"""Graphs, streams and devices."""

import numpy as np
import pytest
from calls import DELAY_CYCLES, Call, Target
from cases import random_case
from gpu import capture, check_allocates_nothing, check_replays, check_thousand_calls
from memory import TorchMemory, assert_same_bits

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
    cuda = gpu_target.memory.torch.cuda
    case = random_case((900, 70))
    call = Call(gpu_target, case)
    call.launch()  # loading a kernel for the first time may synchronise, which would hide a wrong stream
    inputs = [call[name] for name in ("q_latent", "q_rope", "page_table", "kv_lengths")] + [call["cache"].data]
    saved = [tensor.clone() for tensor in inputs]
    for tensor in inputs:
        tensor.zero_()
    cuda.synchronize()

    stream = cuda.Stream()
    with cuda.stream(stream):
        cuda._sleep(DELAY_CYCLES)
        for tensor, values in zip(inputs, saved, strict=True):
            tensor.copy_(values)
        if how == "current":
            call.launch()
    if how != "current":
        call.launch(stream=stream if how == "object" else stream.cuda_stream)
    cuda.synchronize()
    case.expected.check(*call.result())


@pytest.mark.parametrize("own_workspace", [True, False])
def test_two_streams_run_side_by_side(gpu_target, own_workspace):
    cuda = gpu_target.memory.torch.cuda
    calls = [Call(gpu_target, random_case(lengths), splits=8) for lengths in [(2000, 70), (65, 1500, 300)]]
    serial = [call.run() for call in calls]
    streams = [cuda.Stream() for _ in calls]
    results = []
    for stream in streams:
        with cuda.stream(stream):
            cuda._sleep(DELAY_CYCLES)  # lets both queues fill, so that their kernels do overlap
    for _ in range(10):
        for call, stream in zip(calls, streams, strict=True):
            with cuda.stream(stream):
                results.append(call.launch(out=None, lse=None, workspace=call["workspace"] if own_workspace else None))
    cuda.synchronize()
    for result, expected in zip(results, serial * 10, strict=True):
        assert_same_bits(gpu_target.memory.get_all(result), expected)


@pytest.mark.parametrize("heads", [16, 128])
def test_thousand_calls_back_to_back_under_load(gpu_target, heads):
    call = Call(gpu_target, random_case((1025, 257, 600, 64), heads))
    check_thousand_calls(call, "kv_lengths", [(1025, 0, 255, 64), (256, 257, 600, 1)])


def test_tensors_on_a_device_that_is_not_current(gpu_memory):
    torch = gpu_memory.torch
    if torch.cuda.device_count() < 2:
        pytest.skip("there is only one GPU")
    memory = TorchMemory(torch, "cuda:1")
    Target(None, memory).check(random_case((900, 70)))
    assert torch.cuda.current_device() == 0
    memory.release()

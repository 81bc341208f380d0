"""Every operator gives the bits that it gives alone: in graph replays under load, on two streams and in two threads."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from gpu import capture
from operators import OPERATORS, torch
from steps import EVERY_STEP, TURNS, copies_of, differences, make_step, small


@EVERY_STEP
def test_thousand_replays_with_changing_lengths_under_load(gpu_memory, name):
    """The load holds multiprocessors as the call starts, so its blocks cannot count on running together."""
    step, rival = make_step(name, "cuda"), make_step("attention_prefill", "cuda")
    expected, inputs = step.expected(), copies_of(step.turns[0])
    graph, results = capture(gpu_memory, lambda: step.function(*inputs))
    square = torch.ones(1024, 1024, dtype=torch.float16, device="cuda")
    load, _ = capture(gpu_memory, lambda: [square @ square, rival.function(*rival.turns[0]), square + 1])
    wrong = torch.zeros((), dtype=torch.int64, device="cuda")
    writes = [capture(gpu_memory, lambda turn=turn: torch._foreach_copy_(inputs, turn))[0] for turn in step.turns]
    checks = [capture(gpu_memory, lambda each=each: wrong.add_(differences(results, each)))[0] for each in expected]
    wrong.zero_()

    other_stream = torch.cuda.Stream()
    for turn in torch.randint(TURNS, (1000,)).tolist():
        with torch.cuda.stream(other_stream):
            load.replay()
        for part in (writes[turn], graph, checks[turn]):
            part.replay()
    torch.cuda.synchronize()
    assert wrong.item() == 0


def check_two_threads(step, streams, calls):
    """The threads are new, so each makes its first call without a current context."""
    expected, start = step.expected(), threading.Barrier(2)
    turns = [[copies_of(turn) for turn in step.turns] for _ in streams]
    if streams[0] is not None:
        torch.cuda.synchronize()

    def work(thread):
        order = [(call + thread) % TURNS for call in range(calls)]
        with torch.cuda.stream(streams[thread]):
            start.wait()
            results = [step.function(*turns[thread][turn]) for turn in order]
            return int(sum(differences(result, expected[turn]) for result, turn in zip(results, order, strict=True)))

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(work, range(2))) == [0, 0]


@EVERY_STEP
@pytest.mark.parametrize("shared", [False, True], ids=["two_streams", "one_stream"])
def test_two_threads_on_a_gpu(gpu_memory, name, shared):
    streams = [torch.cuda.default_stream()] * 2 if shared else [torch.cuda.Stream() for _ in range(2)]
    check_two_threads(make_step(name, "cuda"), streams, calls=60)


@OPERATORS
def test_two_threads_on_the_cpu(operator):
    check_two_threads(small(operator), [None, None], calls=12)

"""`lt.sparse_mla` in graphs, under load, and started beside the kernel that writes its indices."""

import numpy as np
import pytest
from calls import SCHEDULES
from gpu import EarlyCall, check_allocates_nothing, check_replays, check_thousand_calls, scramble
from sparse_cases import Draw, random_case
from storage import FP8_584, FP8_640_TENSOR, FP8_656, PLAIN_BF16, each

pytestmark = pytest.mark.sparse


@each([FP8_656, FP8_584, FP8_640_TENSOR])
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_graph_replays_with_new_indices_counts_tables_and_scales(gpu_target, storage, batch_invariant):
    short, uneven = (
        random_case(storage, (4, 1), 20, Draw(2048, counts, paged=True), Draw(70, "tokens"), seed=seed)
        for seed, counts in enumerate([(16, 16, 16, 16), (2048, 0, 1, 700)])
    )
    call = gpu_target.call(short, batch_invariant=batch_invariant, max_logits=True)
    check_replays(call, [short, uneven, short])


def test_call_with_its_buffers_allocates_nothing(gpu_target):
    check_allocates_nothing(gpu_target.call(random_case(FP8_656, (2,), 16, Draw(900)), splits=4))


def test_thousand_calls_back_to_back_under_load(gpu_target):
    call = gpu_target.call(random_case(FP8_656, (4,), 20, Draw(1025, (1025, 257, 600, 64))))
    check_thousand_calls(call, "counts", [(1025, 0, 255, 64), (256, 257, 600, 1)])


def outdated(values):
    """What an index tensor may hold before the case's own values replace it, by name."""
    one_other = values.copy()
    one_other.flat[0] //= 2
    return {
        "in another order": np.roll(values, 1),
        "one other value": one_other,
        "smaller": values // 3,
        "zero": np.zeros_like(values),
        "negative": np.full_like(values, -1),
        "too large": np.full_like(values, 2**31 - 1),
    }


UNEVEN = (700, 65, 0, 1025)


@pytest.mark.parametrize(
    ("shape", "options"),
    [
        pytest.param((PLAIN_BF16, (4,), 16, Draw(300)), {"splits": 1}, id="unsplit"),
        pytest.param((FP8_656, (4, 1), 128, Draw(1025, UNEVEN, True)), {"splits": 4}, id="split"),
        pytest.param((FP8_584, (4,), 16, Draw(70), Draw(1025, UNEVEN)), {"batch_invariant": True}, id="invariant"),
        pytest.param((FP8_656, (410,), 2, Draw(20, "tokens")), {}, id="many_tokens"),
    ],
)
def test_indices_written_after_the_call_has_started(gpu_target, shape, options):
    memory = gpu_target.memory
    early = EarlyCall(gpu_target, random_case(*shape), **options)
    for position, tensor in enumerate(early.call.index_tensors):
        for name, values in outdated(memory.get(tensor)).items():
            memory.write(tensor, values)
            early.call.launch()  # the previous step, whose notes in the workspace are then outdated too
            early.check(f"before the write, index tensor {position} was: {name}")


@SCHEDULES
def test_random_workspace_changes_no_bit_of_a_call_that_is_held_back(gpu_target, options):
    early = EarlyCall(gpu_target, random_case(FP8_656, (4,), 16, Draw(1025, UNEVEN)), max_logits=True, **options)
    for seed in range(6):
        scramble(gpu_target.memory, early.call["workspace"], np.int32 if seed else np.uint8, seed)
        early.check(f"seed {seed}")

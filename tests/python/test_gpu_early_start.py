"""GPU kernels start beside the kernel before them. What they read that early must never reach the results."""

import numpy as np
import pytest
from calls import Call
from cases import random_case
from gpu import EarlyCall, scramble
from memory import assert_same_bits

UNEVEN = (700, 65, 0, 1025)
BATCHES = pytest.mark.parametrize(
    ("lengths", "heads", "options"),
    [
        pytest.param((300,) * 4, 16, {"splits": 1}, id="unsplit"),  # an uneven batch would still be cut
        pytest.param(UNEVEN, 16, {"splits": 4}, id="split"),
        pytest.param(UNEVEN, 128, {"splits": 4}, id="split_128_heads"),
        pytest.param(UNEVEN, 16, {"batch_invariant": True}, id="invariant"),
        pytest.param((3, 20, 0, 9) * 100, 2, {}, id="more_requests_than_threads"),
    ],
)


def outdated_indices(case):
    """Lengths and page tables that the case's own replace, by name."""
    lengths, table = case.kv_lengths, case.page_table
    capacity = table.shape[1] * case.page_size
    is_live = table >= 0
    other_pages = table.copy()
    other_pages[is_live] = np.roll(table[is_live], 1)
    one_other_page = table.copy()
    one_other_page[0, 0] = table[-1, 0]
    one_key_fewer = lengths.copy()
    one_key_fewer[-1] -= 1
    return {
        "longer": (np.minimum(lengths + 100, capacity), table),
        "shorter": (lengths // 3, table),
        "one key fewer": (one_key_fewer, table),
        "zero": (np.zeros_like(lengths), table),
        "negative": (np.full_like(lengths, -1), table),
        "past the table": (np.full_like(lengths, capacity + 1), table),
        "other pages": (lengths, other_pages),
        "one other page": (lengths, one_other_page),
        "freed pages": (lengths, np.full_like(table, -1)),
        "pages past the cache": (lengths, np.full_like(table, 2**31 - 1)),
        "shorter, on other pages": (lengths // 3, other_pages),
        "longer, on one page": (np.full_like(lengths, capacity), np.ones_like(table)),
    }


@pytest.mark.parametrize("page_size", [64, 1])
@BATCHES
def test_indices_written_after_the_call_has_started(gpu_target, lengths, heads, options, page_size):
    case = random_case(lengths, heads, page_size=page_size, capacity=max(lengths) * 3 // 2)
    early = EarlyCall(gpu_target, case, **options)
    for name, (old_lengths, old_table) in outdated_indices(case).items():
        gpu_target.memory.write(early.call["kv_lengths"], old_lengths)
        gpu_target.memory.write(early.call["page_table"], old_table)
        early.call.launch()  # the previous step, whose notes in the workspace are then outdated too
        early.check(f"before the write: {name}")


@pytest.mark.parametrize("dtype", [np.uint8, np.int32], ids=["bytes", "small_integers"])
@BATCHES
class TestRandomWorkspace:
    def test_changes_no_bit(self, gpu_target, lengths, heads, options, dtype):
        case = random_case(lengths, heads)
        call = Call(gpu_target, case, **options)
        expected = call.run()
        case.expected.check(*expected)
        for seed in range(6):
            scramble(gpu_target.memory, call["workspace"], dtype, seed)
            call.load(case)
            assert_same_bits(call.run(), expected)

    def test_changes_no_bit_of_a_call_that_is_held_back(self, gpu_target, lengths, heads, options, dtype):
        """The wait gives the merge time to read the workspace before the main kernel has written any of it."""
        early = EarlyCall(gpu_target, random_case(lengths, heads), **options)
        for seed in range(6):
            scramble(gpu_target.memory, early.call["workspace"], dtype, seed)
            early.check(f"seed {seed}")

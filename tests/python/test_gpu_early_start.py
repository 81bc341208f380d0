"""GPU kernels start beside the kernel before them. What they read that early must never reach the results."""

import numpy as np
import pytest
from calls import DELAY_CYCLES, Call
from cases import random_case
from memory import assert_same_bits

# PyTorch's kernels never let the next one start early, so this one stands in for an engine's that does.
LATE_WRITER = r"""
extern "C" __global__ void write_late(int* lengths, const int* new_lengths, int requests,
                                      int* table, const int* new_table, int entries) {
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
  const long long start = clock64();
  while (clock64() - start < 400000) {}  // about 200 microseconds
  asm volatile("" ::: "memory");
  for (int i = threadIdx.x; i < requests; i += blockDim.x) lengths[i] = new_lengths[i];
  for (int i = threadIdx.x; i < entries; i += blockDim.x) table[i] = new_table[i];
}
"""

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


@pytest.fixture(scope="module")
def cupy():
    return pytest.importorskip("cupy")


class EarlyCall:
    """A call that starts while the kernel before it has yet to write the case's lengths and page table."""

    def __init__(self, cupy, target, case, **options):
        if target.memory.checks_values:
            pytest.skip("checking the values waits for the GPU")
        self.call = call = Call(target, case, **options)
        self.expected = call.run()
        case.expected.check(*self.expected)

        self._cuda = target.memory.torch.cuda
        self._stream = self._cuda.Stream()
        self._cupy_stream = cupy.cuda.Stream.from_external(self._stream)
        self._writer = cupy.RawKernel(LATE_WRITER, "write_late")
        self._copies = [(call[name], call[name].clone()) for name in ("kv_lengths", "page_table")]
        self.check("warming up")  # loading a kernel for the first time may synchronise

    def check(self, label):
        call = self.call
        arguments = tuple(
            value
            for old, new in self._copies
            for value in (np.uint64(old.data_ptr()), np.uint64(new.data_ptr()), np.int32(old.numel()))
        )
        call["out"][...] = np.nan
        call["lse"][...] = np.nan
        self._cuda.synchronize()
        with self._cuda.stream(self._stream), self._cupy_stream:
            self._cuda._sleep(DELAY_CYCLES)  # so that the call is queued before the writer starts
            self._writer((1,), (32,), arguments)
            call.launch()
        self._cuda.synchronize()
        try:
            assert_same_bits(call.result(), self.expected)
        except AssertionError as error:
            error.add_note(label)
            raise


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
def test_indices_written_after_the_call_has_started(gpu_target, cupy, lengths, heads, options, page_size):
    case = random_case(lengths, heads, page_size=page_size, capacity=max(lengths) * 3 // 2)
    early = EarlyCall(cupy, gpu_target, case, **options)
    for name, (old_lengths, old_table) in outdated_indices(case).items():
        gpu_target.memory.write(early.call["kv_lengths"], old_lengths)
        gpu_target.memory.write(early.call["page_table"], old_table)
        early.call.launch()  # the previous step, whose notes in the workspace are then outdated too
        early.check(f"before the write: {name}")


def scramble(memory, workspace, dtype, seed):
    """Small integers pass for the notes that kernels leave there, which random bytes almost never do."""
    generator = memory.torch.Generator(memory.device).manual_seed(seed)
    bounds = (0, 256) if dtype == np.uint8 else (-1, 5 << seed)
    workspace[: len(workspace) // 4 * 4].view(memory.dtype(dtype)).random_(*bounds, generator=generator)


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

    def test_changes_no_bit_of_a_call_that_is_held_back(self, gpu_target, cupy, lengths, heads, options, dtype):
        """The wait gives the merge time to read the workspace before the main kernel has written any of it."""
        early = EarlyCall(cupy, gpu_target, random_case(lengths, heads), **options)
        for seed in range(6):
            scramble(gpu_target.memory, early.call["workspace"], dtype, seed)
            early.check(f"seed {seed}")

"""A call that cannot get its memory raises, and the next one is right. A C++ test fails each host allocation."""

import contextlib
import os
import resource
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cases
import dual_path_cases
import numpy as np
import pytest
import q8_cases
from calls import Target
from memory import FP32
from q8_calls import Q8Target

import latentia as lt


def product_that_needs_a_terabyte(call):
    """One token, repeated by a stride of 0. A GPU converts all of them into its workspace."""
    memory, tokens = call.memory, 2**23
    x = memory.put_broadcast(call.case.x[:1], (tokens, call.case.x.shape[-1]))
    return {"x": x, "out": memory.uninitialised((tokens, 1), FP32), "workspace": None}


@pytest.mark.whole_gpu
@pytest.mark.parametrize("allocator", ["pytorch", "library"])
def test_workspace_larger_than_the_gpu(gpu_memory, allocator):
    """The library's own pool must not keep what it got on the way."""
    cuda = gpu_memory.torch.cuda
    call = Q8Target(None, gpu_memory).call(q8_cases.random_case(3, 1, 2**16, FP32))
    huge = product_that_needs_a_terabyte(call)
    assert lt.plan_q8_matmul(**call.arguments | huge).workspace_bytes >= 2**40
    if allocator == "library":
        cupy = pytest.importorskip("cupy")
        huge |= {name: cupy.from_dlpack(huge[name]) for name in ("x", "out")}
        huge["w"] = lt.Q8Matrix(cupy.from_dlpack(call["w"].data), 1, call["w"].largest_scale)
    free_before, _ = cuda.mem_get_info()
    for _ in range(2):
        with pytest.raises(MemoryError if allocator == "pytorch" else RuntimeError, match="out of memory"):
            call.launch(**huge)
        call.check(workspace=None)
    assert cuda.mem_get_info()[0] > free_before - 2**30


@contextlib.contextmanager
def no_more_gpu_memory(cuda):
    cuda.empty_cache()
    cuda.set_per_process_memory_fraction(1e-9)
    try:
        yield
    finally:
        cuda.set_per_process_memory_fraction(1.0)


@pytest.mark.parametrize("operator", ["mla", "dual_path_mla"])
def test_pytorch_has_no_memory_for_the_workspace(gpu_memory, operator):
    target = Target(None, gpu_memory)
    case = cases.random_case((900, 70)) if operator == "mla" else dual_path_cases.dual_case((900, 70))
    call = target.call(case) if operator == "mla" else dual_path_cases.DualCall(target, case, newest=64)

    def work():  # in a new thread, which has kept no workspace
        with no_more_gpu_memory(gpu_memory.torch.cuda), pytest.raises(MemoryError, match="out of memory"):
            call.launch(workspace=None)
        call.assert_nothing_written()
        case.expected.check(*call.run(workspace=None))

    with ThreadPoolExecutor(1) as pool:
        pool.submit(work).result()


@contextlib.contextmanager
def address_space_of(spare_bytes):
    limits = resource.getrlimit(resource.RLIMIT_AS)
    in_use = int(Path("/proc/self/statm").read_text().split()[0]) * os.sysconf("SC_PAGE_SIZE")
    resource.setrlimit(resource.RLIMIT_AS, (in_use + spare_bytes, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, limits)


@pytest.mark.gigabytes
def test_host_has_no_memory_for_the_workspace(memory):
    """Absorbing 2^21 queries of width 8 makes 4 GB of them."""
    if memory.on_gpu:
        pytest.skip("the workspace is on the GPU")
    case = dual_path_cases.dual_case((70,), heads=1, widths=(512, 0, 8, 8))
    call, tokens = dual_path_cases.DualCall(Target(None, memory), case), 2**21
    huge = {
        "q": memory.put_broadcast(case.q, (1, tokens, 1, 8)),
        "out": memory.uninitialised((1, tokens, 1, 8), case.q.dtype),
        "lse": memory.uninitialised((1, tokens, 1), np.float32),
    }
    with address_space_of(2**29), pytest.raises(MemoryError, match="host memory"):
        call.launch(**huge, workspace=None)
    case.expected.check(*call.run(workspace=None))

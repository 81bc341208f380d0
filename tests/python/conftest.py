"""Runs each test on every kernel (the `target` fixture), or in every kind of memory (the `memory` fixture).

The kernels are those of `lt.sparse_mla` under the marker `sparse`, of `lt.attention` under `attention`, of
`lt.q8_matmul` under `q8`, and otherwise of `lt.mla`.
An attention kernel whose twin has more sinks runs only the tests that are marked `every_sink_mode`.
`-m gpu` selects all that runs on a GPU. Kernels that cannot run on this machine report as skipped.
"""

import functools
import os
import sys

# The reference's matrix products are small; a pool of threads in every pytest-xdist worker would only slow them.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# JAX would otherwise reserve most of the GPU's memory.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
# Tuning records on this machine must not change which kernels the tests run.
os.environ["LATENTIA_TUNING"] = "off"

import pytest

pytest.register_assert_rewrite(
    "attention_calls",
    "calls",
    "cases",
    "dual_path_cases",
    "gpu",
    "memory",
    "pools",
    "q8_calls",
    "quantised_cases",
    "random_calls",
    "sparse_cases",
    "storage",
)

from attention_calls import AttentionTarget, has_twin_with_more_sinks  # noqa: E402
from calls import Target  # noqa: E402
from memory import Memory, NumpyMemory, TorchMemory  # noqa: E402
from q8_calls import Q8Target  # noqa: E402
from records import open_records  # noqa: E402

import latentia as lt  # noqa: E402

GPU = next((device for device in lt.devices() if device.backend == "cuda"), None)
GPU_ID = f"cuda_sm{GPU.compute_capability}" if GPU else "cuda"
NO_GPU = "there is no GPU" if "cuda" in lt.backends() else "this build has no CUDA back end"
ON_GPU = [pytest.mark.gpu, pytest.mark.skipif(GPU is None, reason=NO_GPU)]


def pytest_addoption(parser):
    parser.addoption("--random-cases", type=int, default=150, help="how many cases test_random_calls.py draws")
    parser.addoption("--random-seed", type=int, default=0, help="the seed of the first; the others count on from it")
    parser.addoption("--initcheck", action="store_true", help="prepare memory for compute-sanitizer's initcheck")


def pytest_configure(config):
    Memory.is_under_initcheck = config.getoption("--initcheck")
    config.addinivalue_line("markers", "gpu: runs on a GPU")
    config.addinivalue_line("markers", "gigabytes: reserves about 9 GB, of which it touches little")
    config.addinivalue_line("markers", "whole_gpu: may take all of a GPU's memory, so pytest-xdist's workers skip it")
    config.addinivalue_line("markers", "sparse: tests lt.sparse_mla")
    config.addinivalue_line("markers", "attention: tests lt.attention")
    config.addinivalue_line("markers", "q8: tests lt.q8_matmul")
    config.addinivalue_line("markers", "every_sink_mode: runs on the attention kernels of each compiled sink mode")
    config.addinivalue_line("markers", "sanitizer: small cases that reach every path, for compute-sanitizer")


def targets(operator, backend, every_sink_mode):
    """Each kernel of a back end by name, and automatic selection. Only the second takes PyTorch tensors on the CPU."""
    on_gpu = backend == "cuda"
    marks = ON_GPU if on_gpu else []
    for kernel in lt.kernels():
        is_wanted = every_sink_mode or not has_twin_with_more_sinks(kernel.name)
        if (kernel.operator, kernel.backend) == (operator, backend) and is_wanted:
            skip = pytest.mark.skipif(not kernel.available, reason=f"{kernel.name} cannot run on this machine")
            yield pytest.param((kernel.name, "torch_cuda" if on_gpu else "numpy"), id=kernel.name, marks=[*marks, skip])
    automatic = f"{GPU_ID if on_gpu else 'torch_cpu'}_automatic"
    yield pytest.param((None, f"torch_{backend}"), id=automatic, marks=marks)
    if operator == "q8_matmul":
        yield pytest.param((None, f"torch_{backend}", "int8"), id=f"{automatic}_int8", marks=marks)


GPU_MEMORY = pytest.param("torch_cuda", id=GPU_ID, marks=ON_GPU)
GPU_RECORDS = pytest.param("cuda", id=GPU_ID, marks=ON_GPU)


@functools.cache
def parameters_of(operator, every_sink_mode):
    on_cpu, on_gpu = ([*targets(operator, backend, every_sink_mode)] for backend in ("cpu", "cuda"))
    return {
        "target": on_cpu + on_gpu,
        "cpu_target": on_cpu,
        "gpu_target": on_gpu,
        "memory": ["numpy", "torch_cpu", GPU_MEMORY],
        "gpu_memory": [GPU_MEMORY],
        "records": ["cpu", GPU_RECORDS],
        "cpu_records": ["cpu"],
        "gpu_records": [GPU_RECORDS],
    }


def operator_of(test):
    markers = {"attention": "attention", "sparse": "sparse_mla", "q8": "q8_matmul"}
    return next((operator for marker, operator in markers.items() if test.get_closest_marker(marker)), "mla")


# Coming last makes the kernel vary fastest, so that neighbouring tests share a cached case.
@pytest.hookimpl(trylast=True)
def pytest_generate_tests(metafunc):
    test = metafunc.definition
    parameters = parameters_of(operator_of(test), test.get_closest_marker("every_sink_mode") is not None)
    for fixture in parameters.keys() & metafunc.fixturenames:
        metafunc.parametrize(fixture, parameters[fixture], indirect=True)


def pytest_runtest_setup(item):
    if item.get_closest_marker("whole_gpu") and "PYTEST_XDIST_WORKER" in os.environ:
        pytest.skip("it must run alone: pytest -m whole_gpu")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    """Turing has no bf16, which most cases use."""
    try:
        return (yield)
    except NotImplementedError as error:
        if item.get_closest_marker("gpu") and GPU.compute_capability < 80 and "bfloat16" in str(error):
            pytest.skip("this GPU has no bf16")
        raise


# Coming last lets pytest-xdist send the report first.
@pytest.hookimpl(trylast=True)
def pytest_runtest_logreport(report):
    """A GPU fault would fail every later test of its process. pytest-xdist replaces a worker that exits."""
    torch = sys.modules.get("torch")
    if report.failed and "PYTEST_XDIST_WORKER" in os.environ and torch and torch.cuda.is_initialized():
        try:
            torch.cuda.synchronize()
        except RuntimeError:
            os._exit(1)


def open_memory(request, library):
    if library == "numpy":
        memory = NumpyMemory()
    else:
        torch = pytest.importorskip("torch")
        if library == "torch_cuda" and not torch.cuda.is_available():
            pytest.skip("this PyTorch cannot use the GPU")
        memory = TorchMemory(torch, "cuda:0" if library == "torch_cuda" else "cpu")
        if request.node.get_closest_marker("gigabytes"):
            request.addfinalizer(torch.cuda.empty_cache)  # other workers share the card
    request.addfinalizer(memory.release)
    return memory


def _memory(request):
    return open_memory(request, request.param)


def _target(request):
    kernel, library, *options = request.param
    kind = {"attention": AttentionTarget, "q8_matmul": Q8Target}.get(operator_of(request.node), Target)
    return kind(kernel, open_memory(request, library), *options)


def _records(request, tmp_path, monkeypatch):
    yield from open_records(tmp_path, request.param, monkeypatch)


records = pytest.fixture(_records, name="records")
cpu_records = pytest.fixture(_records, name="cpu_records")
gpu_records = pytest.fixture(_records, name="gpu_records")
memory = pytest.fixture(_memory, name="memory")
gpu_memory = pytest.fixture(_memory, name="gpu_memory")
target = pytest.fixture(_target, name="target")
cpu_target = pytest.fixture(_target, name="cpu_target")
gpu_target = pytest.fixture(_target, name="gpu_target")

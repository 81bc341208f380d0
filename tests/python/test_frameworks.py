"""What is particular to each array library. NumPy and PyTorch carry the rest of the suite."""

import numpy as np
import pytest
from calls import Call, Target
from cases import random_case
from memory import BF16, FP16, TorchMemory, assert_same_bits

import latentia as lt


def check_round_trip(dtype, upload, download):
    case = random_case((70, 300), 5, 2, dtype=dtype)
    q_latent, q_rope = (upload(np.ascontiguousarray(part)) for part in case.split(case.q))
    cache = lt.LatentCache(upload(case.pool))
    attended = lt.mla(q_latent, q_rope, cache, upload(case.page_table), upload(case.kv_lengths), **case.options)
    merged = lt.merge([attended])
    gathered = cache.gather(upload(case.page_table[:, 0] * 64))
    for array in (*attended, *merged, *gathered):
        assert type(array) is type(q_latent)
        assert array.device == q_latent.device
    case.expected.check(*map(download, attended))
    case.expected.check(*map(download, merged))
    assert_same_bits(map(download, gathered), case.split(np.stack([keys[0] for keys in case.keys])))


def check_jax(platform):
    jax = pytest.importorskip("jax")
    try:
        device = jax.devices(platform)[0]
    except RuntimeError:
        pytest.skip(f"this JAX has no {platform} back end")
    check_round_trip(BF16, lambda values: jax.device_put(values, device), np.asarray)


def test_jax_on_the_cpu():
    check_jax("cpu")


def test_jax_on_a_gpu(gpu_memory):
    check_jax("cuda")


class Lender:
    """A DLPack producer that the package does not know."""

    def __init__(self, tensor):
        self.tensor, self.__dlpack_device__, self.streams = tensor, tensor.__dlpack_device__, []

    def __dlpack__(self, stream=None, **options):
        self.streams.append(stream)
        return self.tensor.__dlpack__(stream=stream, **options)


def test_another_producer_is_told_pytorchs_current_stream(gpu_memory):
    torch = gpu_memory.torch
    with torch.cuda.stream(stream := torch.cuda.Stream()):
        out, lse = torch.ones(1, 2, 8, device="cuda"), Lender(torch.zeros(1, 2, device="cuda"))
        assert torch.equal(lt.merge([(out, lse)])[0], out)
    assert lse.streams == [stream.cuda_stream]


def check_negative_strides(upload, download):
    case = random_case((70, 300), 5, 2, dtype=FP16)
    q, pool, table = (upload(values[::-1].copy())[::-1] for values in (case.q, case.pool, case.page_table))
    result = lt.mla(*case.split(q), lt.LatentCache(pool), table, upload(case.kv_lengths), **case.options)
    case.expected.check(*map(download, result))


def test_numpy_negative_strides():
    check_negative_strides(np.asarray, np.asarray)


def test_cupy_negative_strides_are_served_or_refused(gpu_memory):
    cupy = pytest.importorskip("cupy")
    try:
        check_negative_strides(cupy.asarray, cupy.asnumpy)
    except NotImplementedError:
        pass
    except ValueError as error:  # CuPy exports a negative stride as a huge positive one
        if "its offsets must fit in 64 bits" not in str(error):
            raise


def test_query_that_requires_grad_is_served_only_without_autograd():
    torch = pytest.importorskip("torch")
    case = random_case((70, 5))
    call = Call(Target(None, TorchMemory(torch, "cpu")), case)
    query = call["q_latent"].clone().requires_grad_()
    with pytest.raises(ValueError, match="q_latent"):
        call.launch(q_latent=query)
    call.assert_nothing_written()
    with torch.no_grad():
        case.expected.check(*call.run(q_latent=query))


def test_cupy(gpu_memory):
    cupy = pytest.importorskip("cupy")
    check_round_trip(FP16, cupy.asarray, cupy.asnumpy)
    with cupy.cuda.Stream(non_blocking=True):
        check_round_trip(FP16, cupy.asarray, cupy.asnumpy)

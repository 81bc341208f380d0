"""What holds for every operator alike: gradients, streams, graphs, and the same bits from CuPy's and JAX's arrays."""

import numpy as np
import pytest
from calls import DELAY_CYCLES
from gpu import capture
from memory import assert_same_bits
from operators import OPERATORS, READERS, append, append_kv, dual_path_mla, expected_of, inputs_of, mla, on_host, torch


@OPERATORS
def test_each_input_that_requires_grad_is_refused(operator):
    inputs = inputs_of(operator, "cpu")
    for index in [index for index, tensor in enumerate(inputs) if tensor.is_floating_point()]:
        tracked = [tensor.clone().requires_grad_(place == index) for place, tensor in enumerate(inputs)]
        with pytest.raises(ValueError, match="requires grad, but Latentia has no backward pass"):
            operator(*tracked)
        assert all(map(torch.equal, tracked, inputs))
        with torch.no_grad():
            assert_same_bits(on_host(operator(*tracked)), expected_of(operator, inputs))


@OPERATORS
def test_cuda_graph_sees_new_inputs(operator, gpu_memory):
    inputs, new = inputs_of(operator, "cuda"), inputs_of(operator, "cuda")
    graph, results = capture(gpu_memory, lambda: operator(*inputs))
    torch._foreach_copy_(inputs, new)
    graph.replay()
    assert_same_bits(on_host(results), expected_of(operator, new))


@pytest.mark.parametrize(
    ("operator", "how"),
    [(operator, how) for operator in [*READERS, append, append_kv] for how in ("torch", "cupy")]
    + [(operator, "compiled") for operator in (mla, append_kv)],
)
def test_call_follows_slow_work_on_the_current_stream(operator, how, gpu_memory):
    inputs, new = inputs_of(operator, "cuda"), inputs_of(operator, "cuda")
    expected, stream = expected_of(operator, new), torch.cuda.Stream()
    arrays, scope = inputs, torch.cuda.stream(stream)
    if how == "cupy":
        cupy = pytest.importorskip("cupy")
        arrays, scope = [cupy.from_dlpack(tensor) for tensor in inputs], cupy.cuda.Stream.from_external(stream)
    elif how == "compiled":
        operator = torch.compile(operator, fullgraph=True, backend="eager")
    operator(*arrays)  # the first call may synchronise, which would hide a wrong stream
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(DELAY_CYCLES)
        torch._foreach_copy_(inputs, new)
    with scope:
        results = operator(*arrays)
    torch.cuda.synchronize()
    assert all(type(result) is type(arrays[0]) for result in results)
    assert_same_bits(on_host(map(torch.from_dlpack, results)), expected)


@pytest.mark.parametrize("operator", [operator for operator in READERS if operator is not dual_path_mla])
def test_jax_arrays_on_a_gpu(operator, gpu_memory):
    """An expanded cache is written, which a JAX array cannot be."""
    jax = pytest.importorskip("jax")
    if jax.default_backend() != "gpu":
        pytest.skip("this JAX has no GPU back end")
    inputs = inputs_of(operator, "cuda")
    results = operator(*map(jax.device_put, on_host(inputs)))
    assert all(isinstance(result, jax.Array) for result in results)
    assert_same_bits(map(np.asarray, results), expected_of(operator, inputs))


@pytest.mark.parametrize("operator", [append, append_kv])
def test_jax_arrays_are_not_written(operator):
    jax = pytest.importorskip("jax")
    with pytest.raises(ValueError, match="read-only"):
        operator(*map(jax.device_put, on_host(inputs_of(operator, "cpu"))))

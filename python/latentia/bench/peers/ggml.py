"""ggml on the CPU, through ggml-python. Queries and outputs are fp32, as in llama.cpp; the cache's type varies."""

import ctypes
import functools
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import ggml
import numpy as np
from numpy.typing import NDArray

from latentia.bench.machines import Call, Cpu
from latentia.bench.peers.contiguous import Block, Work, contender_of, cuts_of, fits
from latentia.bench.shapes import DTYPES
from latentia.bench.workload import Contender

Node = Any  # a pointer to a ggml tensor

_TYPES = {DTYPES["bf16"]: ggml.GGML_TYPE_BF16, DTYPES["fp16"]: ggml.GGML_TYPE_F16, DTYPES["fp32"]: ggml.GGML_TYPE_F32}
_CONTEXT_BYTES = 1 << 18  # descriptions of tensors and of the graph; NumPy holds the data
_ALIGNMENT = 64


def _aligned_bytes(count: int) -> NDArray[np.uint8]:
    """ggml's own allocator starts a tensor on a cache line, and NumPy's does not."""
    memory = np.empty(count + _ALIGNMENT, np.uint8)
    return memory[-memory.ctypes.data % _ALIGNMENT :][:count]


def _aligned_copy(array: NDArray[Any]) -> NDArray[Any]:
    copy = _aligned_bytes(array.nbytes).view(array.dtype).reshape(array.shape)
    copy[...] = array
    return copy


class _Shared:
    """What the blocks and buffer sets of one form have in common, as a model's layers do."""

    def __init__(self, logits: int) -> None:
        self.logits = _aligned_bytes(logits * DTYPES["fp32"].itemsize)
        self._constants: dict[int, tuple[NDArray[Any], NDArray[Any]]] = {}

    def constant(self, values: NDArray[Any], dtype: Any) -> NDArray[Any]:
        if id(values) not in self._constants:  # which holds on to `values`, so that no other array gets its id
            self._constants[id(values)] = values, _aligned_copy(np.array(values, dtype, ndmin=4))
        return self._constants[id(values)][1]


class _Graph:
    """One block's graph."""

    def __init__(self, build: "Build", work: Work, block: Block, shared: _Shared) -> None:
        assert isinstance(work.machine, Cpu)
        self.context: Any = ggml.ggml_init(ggml.ggml_init_params(_CONTEXT_BYTES, None, True))
        weakref.finalize(self, ggml.ggml_free, self.context)
        self._inputs: list[tuple[NDArray[Any], list[Node]]] = []
        self._shared = shared
        self._graph = ggml.ggml_new_graph(self.context)
        out = build(self, work, block)
        ggml.ggml_build_forward_expand(self._graph, out)
        # Every node but the last is the logits, or is computed over them in place.
        for index in range(ggml.ggml_graph_n_nodes(self._graph)):
            ggml.ggml_graph_node(self._graph, index).contents.data = shared.logits.ctypes.data
        self._out = _aligned_bytes(ggml.ggml_nbytes(out)).view(np.float32)
        out.contents.data = self._out.ctypes.data
        self._plan = ggml.ggml_graph_plan(self._graph, work.machine.threads)
        self._scratch = _aligned_bytes(self._plan.work_size)
        self._plan.work_data = ctypes.cast(self._scratch.ctypes.data, type(self._plan.work_data))

    def inputs(self, array: NDArray[Any], *views: NDArray[Any]) -> list[Node]:
        """A tensor for each view. The views have four dimensions and start where the contiguous `array` starts."""
        nodes = list(map(self._new_tensor, views))
        for node, view in zip(nodes, views, strict=True):
            for axis, (size, stride) in enumerate(zip(view.shape[::-1], view.strides[::-1], strict=True)):
                if size > 1:  # NumPy's stride along a single element is arbitrary
                    node.contents.nb[axis] = stride
        self._inputs.append((array, nodes))
        return nodes

    def input(self, values: NDArray[Any], dtype: Any = None) -> Node:
        array = np.ascontiguousarray(values, dtype)
        return self.inputs(array, array)[0]

    def constant(self, values: NDArray[Any] | None, dtype: Any) -> Node:
        """An input that the buffer sets share, or None."""
        if values is None:
            return None
        array = self._shared.constant(values, dtype)
        node = self._new_tensor(array)
        node.contents.data = array.ctypes.data
        return node

    def _new_tensor(self, like: NDArray[Any]) -> Node:
        return ggml.ggml_new_tensor_4d(self.context, _TYPES[like.dtype], *like.shape[::-1])

    def new_call(self) -> Call:
        copies = [(_aligned_copy(array), nodes) for array, nodes in self._inputs]

        def call() -> NDArray[np.float32]:
            for copy, nodes in copies:
                for node in nodes:
                    node.contents.data = copy.ctypes.data
            if ggml.ggml_graph_compute(self._graph, ctypes.pointer(self._plan)) != ggml.GGML_STATUS_SUCCESS:
                raise RuntimeError("ggml_graph_compute failed")
            return self._out

        return call


Build = Callable[[_Graph, Work, Block], Node]


def _flash(graph: _Graph, work: Work, block: Block, q: NDArray[Any], mask: NDArray[Any] | None) -> Node:
    shape = work.shape
    if block.values is None:
        cache = graph.inputs(block.keys, block.keys, block.keys[..., : shape.value_dim])
    else:
        cache = [graph.input(block.keys), graph.input(block.values)]
    tensors = graph.input(q, np.float32), *cache, graph.constant(mask, np.float16)
    out = ggml.ggml_flash_attn_ext(graph.context, *tensors, shape.scale, 0.0, shape.softcap)
    if work.sink_logits is not None:
        ggml.ggml_flash_attn_ext_add_sinks(out, graph.constant(work.sink_logits, np.float32))
    return out


def _flash_by_head(graph: _Graph, work: Work, block: Block) -> Node:
    return _flash(graph, work, block, block.q, block.masks.by_head)


def _flash_folded(graph: _Graph, work: Work, block: Block) -> Node:
    return _flash(graph, work, block, block.folded_q, block.masks.folded)


def _mul_mat(graph: _Graph, work: Work, block: Block) -> Node:
    context, shape, scale = graph.context, work.shape, work.shape.scale
    products = ggml.ggml_mul_mat(context, graph.input(block.keys), graph.input(block.folded_q, np.float32))
    if shape.softcap:
        products = ggml.ggml_tanh_inplace(context, ggml.ggml_scale_inplace(context, products, scale / shape.softcap))
        scale = shape.softcap
    # The softmax takes its masks and sinks by head.
    keys = block.keys.shape[2]
    by_head = ggml.ggml_reshape_4d(context, products, keys, *block.q.shape[2::-1])
    mask = graph.constant(block.masks.by_head, np.float32)
    weights = ggml.ggml_soft_max_ext_inplace(context, by_head, mask, scale, 0.0)
    if work.sink_logits is not None:
        ggml.ggml_soft_max_add_sinks(weights, graph.constant(work.sink_logits, np.float32))
    folded = ggml.ggml_reshape_4d(context, weights, keys, *block.folded_q.shape[2::-1])
    # The second product wants the values transposed. They are stored so beforehand, at no charge.
    values = block.keys[..., : shape.value_dim] if block.values is None else block.values
    return ggml.ggml_mul_mat(context, graph.input(values.swapaxes(2, 3)), folded)


def _to_rows(build: Build, block: Block, out: NDArray[Any]) -> NDArray[Any]:
    """ggml_flash_attn_ext writes its rows before its heads."""
    runs, heads, rows, _ = (block.q if build is _flash_by_head else block.folded_q).shape
    return out if build is _mul_mat else out.reshape(runs, rows, heads, -1).swapaxes(1, 2)


_BUILDS: dict[str, Build] = {
    "flash_attn_ext": _flash_by_head,
    "flash_attn_ext folded": _flash_folded,
    "mul_mat": _mul_mat,
}


def _dense_forms(work: Work) -> Iterator[Contender]:
    if not ggml.ggml_cpu_has_llamafile():
        warnings.warn("ggml was built without GGML_LLAMAFILE, so it is slower here than in llama.cpp", stacklevel=1)
    for dtype in DTYPES:
        for cut, blocks in cuts_of(work, dtype):
            for name, build in _BUILDS.items():
                is_folded, is_fused = build is _flash_folded, build is not _mul_mat
                if is_folded and work.sink_logits is not None:  # which it takes by head
                    continue
                if fits(work, blocks, is_folded=is_folded, is_fused=is_fused):
                    shared = _Shared(0 if is_fused else max(block.logits for block in blocks))
                    new_calls = [_Graph(build, work, block, shared).new_call for block in blocks]
                    yield contender_of(work, f"{name}, {cut}", blocks, new_calls, functools.partial(_to_rows, build))


FORMS = {"mla": _dense_forms, "attention": _dense_forms}

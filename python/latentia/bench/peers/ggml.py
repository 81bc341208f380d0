"""ggml on the CPU, through ggml-python. Queries and outputs are fp32, as in llama.cpp; the cache's type varies."""

import ctypes
import warnings
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import ggml
import numpy as np
from numpy.typing import NDArray

from latentia.bench.dense import DenseWorkload
from latentia.bench.machines import Call, Cpu
from latentia.bench.peers.contiguous import Block, blocks_of, contender_of
from latentia.bench.shapes import DTYPES, MlaShape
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


class _Graph:
    """One block's graph. Its buffer sets share the intermediate tensors, as a model's layers do."""

    def __init__(self, build: "Build", shape: MlaShape, block: Block, threads: int) -> None:
        self.context: Any = ggml.ggml_init(ggml.ggml_init_params(_CONTEXT_BYTES, None, True))
        weakref.finalize(self, ggml.ggml_free, self.context)
        self._inputs: list[tuple[NDArray[Any], list[Node]]] = []
        self._graph = ggml.ggml_new_graph(self.context)
        ggml.ggml_build_forward_expand(self._graph, build(self, shape, block))
        self._memory = []
        for index in range(ggml.ggml_graph_n_nodes(self._graph)):
            node = ggml.ggml_graph_node(self._graph, index)
            self._memory.append(_aligned_bytes(ggml.ggml_nbytes(node)))
            node.contents.data = self._memory[-1].ctypes.data
        self._plan = ggml.ggml_graph_plan(self._graph, threads)
        self._scratch = _aligned_bytes(self._plan.work_size)
        self._plan.work_data = ctypes.cast(self._scratch.ctypes.data, type(self._plan.work_data))

    def inputs(self, array: NDArray[Any], *views: NDArray[Any]) -> list[Node]:
        """A tensor for each view. The views have four dimensions and start where the contiguous `array` starts."""
        nodes = [ggml.ggml_new_tensor_4d(self.context, _TYPES[view.dtype], *view.shape[::-1]) for view in views]
        for node, view in zip(nodes, views, strict=True):
            for axis, (size, stride) in enumerate(zip(view.shape[::-1], view.strides[::-1], strict=True)):
                if size > 1:  # NumPy's stride along a single element is arbitrary
                    node.contents.nb[axis] = stride
        self._inputs.append((array, nodes))
        return nodes

    def input(self, values: NDArray[Any], dtype: Any = None) -> Node:
        array = np.ascontiguousarray(values, dtype)
        return self.inputs(array, array)[0]

    def new_call(self) -> Call:
        copies = [(_aligned_copy(array), nodes) for array, nodes in self._inputs]

        def call() -> NDArray[np.float32]:
            for copy, nodes in copies:
                for node in nodes:
                    node.contents.data = copy.ctypes.data
            if ggml.ggml_graph_compute(self._graph, ctypes.pointer(self._plan)) != ggml.GGML_STATUS_SUCCESS:
                raise RuntimeError("ggml_graph_compute failed")
            return self._memory[-1].view(np.float32)

        return call


Build = Callable[[_Graph, MlaShape, Block], Node]


def _folded(graph: _Graph, shape: MlaShape, block: Block, mask_dtype: Any) -> tuple[Node, Node]:
    """The queries and the mask, with the heads as further query rows."""
    q = graph.input(block.q.reshape(len(block.q), 1, -1, shape.width), np.float32)
    return q, None if block.mask is None else graph.input(block.mask.repeat(shape.heads, 0)[None, None], mask_dtype)


def _flash(graph: _Graph, shape: MlaShape, block: Block, q: Node, mask: Node) -> Node:
    rows = block.keys[:, None]
    keys, values = graph.inputs(rows, rows, rows[..., : shape.latent_dim])
    return ggml.ggml_flash_attn_ext(graph.context, q, keys, values, mask, shape.scale, 0.0, 0.0)


def _flash_by_head(graph: _Graph, shape: MlaShape, block: Block) -> Node:
    mask = None if block.mask is None else graph.input(block.mask[None, None], np.float16)
    return _flash(graph, shape, block, graph.input(block.q.swapaxes(1, 2), np.float32), mask)


def _flash_folded(graph: _Graph, shape: MlaShape, block: Block) -> Node:
    return _flash(graph, shape, block, *_folded(graph, shape, block, np.float16))


def _mul_mat(graph: _Graph, shape: MlaShape, block: Block) -> Node:
    # The second product wants the values transposed. They are stored so beforehand, at no charge.
    rows = block.keys[:, None]
    q, mask = _folded(graph, shape, block, np.float32)
    products = ggml.ggml_mul_mat(graph.context, graph.input(rows), q)
    weights = ggml.ggml_soft_max_ext(graph.context, products, mask, shape.scale, 0.0)
    return ggml.ggml_mul_mat(graph.context, graph.input(rows[..., : shape.latent_dim].swapaxes(2, 3)), weights)


_BUILDS: dict[str, Build] = {
    "flash_attn_ext": _flash_by_head,
    "flash_attn_ext folded": _flash_folded,
    "mul_mat": _mul_mat,
}


def _dense_forms(work: DenseWorkload) -> Iterator[Contender]:
    assert isinstance(work.machine, Cpu)
    if not ggml.ggml_cpu_has_llamafile():
        warnings.warn("ggml was built without GGML_LLAMAFILE, so it is slower here than in llama.cpp", stacklevel=1)
    for dtype in DTYPES:
        blocks = blocks_of(work, dtype)
        for name, build in _BUILDS.items():
            graphs = [_Graph(build, work.shape, block, work.machine.threads) for block in blocks]
            yield contender_of(work, f"{name}, {dtype}", [graph.new_call for graph in graphs])


FORMS = {"mla": _dense_forms}

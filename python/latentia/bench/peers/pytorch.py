"""PyTorch on the CPU. Heads are folded into the query rows, so that each request's keys are read once."""

import functools
import itertools
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from latentia.bench.dense import DenseWorkload
from latentia.bench.machines import Call, Cpu
from latentia.bench.peers.contiguous import Block, blocks_of, contender_of
from latentia.bench.peers.pytorch_gather import Gather, as_torch
from latentia.bench.shapes import Shape
from latentia.bench.sparse import SparseWorkload
from latentia.bench.workload import Contender, Workload

# From q [requests, rows, width], keys [requests, keys, width] and a mask [rows, keys] to [requests, rows, value_dim].
Attend = Callable[[Shape, Tensor, Tensor, Tensor | None], Tensor]


def _sdpa(shape: Shape, q: Tensor, keys: Tensor, mask: Tensor | None) -> Tensor:
    # The fused kernel needs values as wide as keys, which costs less than the unfused path that narrower ones take.
    keys = keys[:, None]
    out = torch.nn.functional.scaled_dot_product_attention(q[:, None], keys, keys, mask, scale=shape.scale)
    return out[:, 0, :, : shape.value_dim]


def _weigh(shape: Shape, products: Tensor, keys: Tensor, mask: Tensor | None) -> Tensor:
    logits = products if mask is None else products.add_(mask)
    return torch.bmm(logits.softmax(-1), keys[..., : shape.value_dim])


def _bmm(shape: Shape, q: Tensor, keys: Tensor, mask: Tensor | None) -> Tensor:
    return _weigh(shape, torch.bmm(q * shape.scale, keys.mT), keys, mask)


def _bmm_keys_first(shape: Shape, q: Tensor, keys: Tensor, mask: Tensor | None) -> Tensor:
    return _weigh(shape, torch.bmm(keys, (q * shape.scale).mT).mT, keys, mask)


_ATTENDS: dict[str, Attend] = {"sdpa": _sdpa, "bmm": _bmm, "bmm keys first": _bmm_keys_first}
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# Query tokens a step. One keeps the gathered keys in the processor's cache; several share the cost of each operation.
_STEPS = (1, 4, 16)


def _set_threads(work: Workload) -> None:
    assert isinstance(work.machine, Cpu)
    torch.set_num_threads(work.machine.threads)


def _new_call(shape: Shape, attend: Attend, block: Block, dtype: torch.dtype) -> Call:
    q, keys = as_torch(block.q).clone(), as_torch(block.keys).clone()
    q = q.flatten(1, 2)
    mask = None if block.mask is None else torch.from_numpy(block.mask).to(dtype).repeat_interleave(shape.heads, 0)
    return lambda: attend(shape, q, keys, mask).float().numpy()


def _dense_forms(work: DenseWorkload) -> Iterator[Contender]:
    _set_threads(work)
    for dtype in dict.fromkeys((work.shape.dtype, "fp32")):
        blocks = blocks_of(work, dtype)
        for name, attend in _ATTENDS.items():
            new_calls = [functools.partial(_new_call, work.shape, attend, block, _DTYPES[dtype]) for block in blocks]
            yield contender_of(work, f"{name}, {dtype}", new_calls)


def _new_sparse_call(work: SparseWorkload, attend: Attend, gather: Gather, buffer_set: int) -> Call:
    shape = work.shape
    q = as_torch(work.q).flatten(0, 1).to(gather.dtype, copy=True)
    lists = (as_torch(indices).flatten(0, 1).split(gather.step) for indices in work.lists[buffer_set])
    out = q.new_empty(len(q), shape.heads, shape.value_dim)
    steps = list(zip(out.split(gather.step), q.split(gather.step), *lists, strict=True))

    def call() -> Tensor:
        for step_out, step_q, *step_lists in steps:
            step_out.copy_(attend(shape, step_q, gather.keys(step_lists), gather.mask))
        return out.unflatten(0, (shape.batch, shape.q_len))

    return call


def _sparse_forms(work: SparseWorkload) -> Iterator[Contender]:
    _set_threads(work)
    steps = dict.fromkeys(min(step, work.shape.batch * work.shape.q_len) for step in _STEPS)
    for dtype, step in itertools.product(("bf16", "fp32"), steps):
        gather = Gather(work, _DTYPES[dtype], step)
        for name, attend in _ATTENDS.items():
            new_call = functools.partial(_new_sparse_call, work, attend, gather)
            yield Contender(f"{name}, {dtype}, {step} at a time", new_call, lambda out: out.float().numpy())


FORMS = {"mla": _dense_forms, "sparse_mla": _sparse_forms}

"""PyTorch on the CPU. Most forms fold heads into the query rows, so that each KV head's keys are read once."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from latentia.bench.machines import Call, Cpu
from latentia.bench.peers.contiguous import Block, Masks, Work, contender_of, cuts_of, fits, is_prefill
from latentia.bench.peers.pytorch_gather import Gather, as_torch
from latentia.bench.shapes import Shape
from latentia.bench.sparse import SparseWorkload
from latentia.bench.workload import Contender, Workload


class Inputs(NamedTuple):
    q: Tensor  # [batch, heads, rows, width]
    keys: Tensor  # [batch, kv_heads, keys, width]
    values: Tensor  # the same; channels past the shape's value_dim are not wanted
    mask: Tensor | None  # added to the logits
    sink_logits: Tensor | None = None  # [heads, rows]; all but `_sdpa` then need a last key and value of zeros
    softcap: float = 0
    is_causal: bool = False


Attend = Callable[[Shape, Inputs], Tensor]  # to [batch, heads, rows, value_dim]


def _sdpa(shape: Shape, inputs: Inputs) -> Tensor:
    q, keys, values, mask, sink_logits, _, is_causal = inputs
    options = {"attn_mask": mask, "is_causal": is_causal, "scale": shape.scale}
    if sink_logits is None:
        grouped = q.shape[1] != keys.shape[1]
        out = scaled_dot_product_attention(q, keys, values, enable_gqa=grouped, **options)
    else:  # the same kernel, by the name that also returns the LSE
        out, lse = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu(q, keys, values, **options)
        out.mul_(torch.sigmoid(lse - sink_logits).to(out.dtype)[..., None])
    return out[..., : shape.value_dim]


def _weigh(shape: Shape, products: Tensor, inputs: Inputs) -> Tensor:
    logits = products.unflatten(0, inputs.q.shape[:2])
    if inputs.softcap:
        logits.div_(inputs.softcap).tanh_().mul_(inputs.softcap)
    if inputs.mask is not None:
        logits.add_(inputs.mask)
    if inputs.sink_logits is not None:
        logits[..., -1] = inputs.sink_logits
    out = torch.bmm(products.softmax(-1), inputs.values.flatten(0, 1)[..., : shape.value_dim])
    return out.unflatten(0, inputs.q.shape[:2])


def _factors(shape: Shape, inputs: Inputs) -> tuple[Tensor, Tensor]:
    """In three dimensions: given four and a batch of one, `matmul` is several times slower than `bmm`."""
    return inputs.q.flatten(0, 1) * shape.scale, inputs.keys.flatten(0, 1)


def _bmm(shape: Shape, inputs: Inputs) -> Tensor:
    q, keys = _factors(shape, inputs)
    return _weigh(shape, torch.bmm(q, keys.mT), inputs)


def _bmm_keys_first(shape: Shape, inputs: Inputs) -> Tensor:
    q, keys = _factors(shape, inputs)
    return _weigh(shape, torch.bmm(keys, q.mT).mT, inputs)


_ATTENDS: dict[str, Attend] = {"sdpa": _sdpa, "bmm": _bmm, "bmm keys first": _bmm_keys_first}
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# Query tokens a step. One keeps the gathered keys in the processor's cache; several share the cost of each operation.
_STEPS = (1, 4, 16)


def _set_threads(work: Workload) -> None:
    assert isinstance(work.machine, Cpu)
    torch.set_num_threads(work.machine.threads)


class _DenseForm:
    """One way through one cut of a workload. Its blocks and buffer sets share masks, as a model's layers do."""

    def __init__(self, work: Work, attend: Attend, is_folded: bool) -> None:
        self._work, self._attend, self._is_folded = work, attend, is_folded
        # The fused kernel needs one width for all three, which costs less than the unfused path that others take.
        self._width = max(work.shape.width, work.shape.value_dim) if attend is _sdpa else 0
        self._sink_keys = int(work.sink_logits is not None and attend is not _sdpa)
        self._mask = functools.cache(self._new_mask)

    def serves(self, blocks: list[Block]) -> bool:
        is_fused = self._attend is _sdpa
        if is_fused and self._work.shape.softcap:
            return False
        has_no_table = all(self._is_causal(block.masks) for block in blocks)
        return has_no_table or fits(self._work, blocks, is_folded=self._is_folded, is_fused=is_fused)

    def new_call(self, block: Block) -> Call:
        work = self._work
        q = self._padded_copy(block.folded_q if self._is_folded else block.q, 0)
        keys = self._padded_copy(block.keys, self._sink_keys)
        values = keys if block.values is None else self._padded_copy(block.values, self._sink_keys)
        sink_logits = None
        if work.sink_logits is not None:
            sink_logits = as_torch(work.sink_logits).repeat_interleave(block.q.shape[2]).view(q.shape[1:3])
        mask, is_causal = self._mask(block.masks, q.dtype), self._is_causal(block.masks)
        inputs = Inputs(q, keys, values, mask, sink_logits, work.shape.softcap, is_causal)
        return functools.partial(self._attend, work.shape, inputs)

    def _is_causal(self, masks: Masks) -> bool:
        return masks.is_triangle and not self._is_folded

    def _new_mask(self, masks: Masks, dtype: torch.dtype) -> Tensor | None:
        table = None if self._is_causal(masks) else masks.folded if self._is_folded else masks.by_head
        return None if table is None else pad(as_torch(table).to(dtype), (0, self._sink_keys))

    def _padded_copy(self, rows: NDArray[Any], more_rows: int) -> Tensor:
        return pad(as_torch(rows), (0, max(self._width - rows.shape[-1], 0), 0, more_rows))


def _to_rows(_: Block, out: Tensor) -> NDArray[Any]:
    rows: NDArray[Any] = out.float().numpy()
    return rows


def _dense_forms(work: Work) -> Iterator[Contender]:
    _set_threads(work)
    ways = {name: (attend, True) for name, attend in _ATTENDS.items()}
    if is_prefill(work.shape):
        ways["sdpa by head"] = _sdpa, False
    for dtype in dict.fromkeys((work.shape.dtype, "fp32")):
        for cut, blocks in cuts_of(work, dtype):
            for name, (attend, is_folded) in ways.items():
                form = _DenseForm(work, attend, is_folded)
                if form.serves(blocks):
                    new_calls = [functools.partial(form.new_call, block) for block in blocks]
                    yield contender_of(work, f"{name}, {cut}", blocks, new_calls, _to_rows)


def _new_sparse_call(work: SparseWorkload, attend: Attend, gather: Gather, buffer_set: int) -> Call:
    shape = work.shape
    q = as_torch(work.q).flatten(0, 1)[:, None].to(gather.dtype, copy=True)
    lists = (as_torch(indices).flatten(0, 1).split(gather.step) for indices in work.lists[buffer_set])
    out = q.new_empty(len(q), 1, shape.heads, shape.value_dim)
    steps = list(zip(out.split(gather.step), q.split(gather.step), *lists, strict=True))

    def call() -> Tensor:
        for step_out, step_q, *step_lists in steps:
            keys = gather.keys(step_lists)[:, None]
            step_out.copy_(attend(shape, Inputs(step_q, keys, keys, gather.mask)))
        return out.view(shape.batch, shape.q_len, shape.heads, -1)

    return call


def _sparse_forms(work: SparseWorkload) -> Iterator[Contender]:
    _set_threads(work)
    steps = dict.fromkeys(min(step, work.shape.batch * work.shape.q_len) for step in _STEPS)
    for dtype, step in itertools.product(("bf16", "fp32"), steps):
        gather = Gather(work, _DTYPES[dtype], step)
        for name, attend in _ATTENDS.items():
            new_call = functools.partial(_new_sparse_call, work, attend, gather)
            yield Contender(f"{name}, {dtype}, {step} at a time", new_call, lambda out: out.float().numpy())


FORMS = {"mla": _dense_forms, "sparse_mla": _sparse_forms, "attention": _dense_forms}

"""PyTorch on the CPU. Heads are folded into the query rows, so that each request's keys are read once."""

import functools
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from latentia.bench.cases import MlaShape
from latentia.bench.machines import Call, Cpu
from latentia.bench.peers.contiguous import Block, blocks_of, contender_of
from latentia.bench.workload import Contender, Workload

# From q [requests, rows, width], keys [requests, keys, width] and a mask [rows, keys] to [requests, rows, latent_dim].
Attend = Callable[[MlaShape, Tensor, Tensor, Tensor | None], Tensor]


def _sdpa(shape: MlaShape, q: Tensor, keys: Tensor, mask: Tensor | None) -> Tensor:
    # The fused kernel needs values as wide as keys, which costs less than the unfused path that narrower ones take.
    keys = keys[:, None]
    out = torch.nn.functional.scaled_dot_product_attention(q[:, None], keys, keys, mask, scale=shape.scale)
    return out[:, 0, :, : shape.latent_dim]


def _weigh(shape: MlaShape, products: Tensor, keys: Tensor, mask: Tensor | None) -> Tensor:
    logits = products if mask is None else products.add_(mask)
    return torch.bmm(logits.softmax(-1), keys[..., : shape.latent_dim])


def _bmm(shape: MlaShape, q: Tensor, keys: Tensor, mask: Tensor | None) -> Tensor:
    return _weigh(shape, torch.bmm(q * shape.scale, keys.mT), keys, mask)


def _bmm_keys_first(shape: MlaShape, q: Tensor, keys: Tensor, mask: Tensor | None) -> Tensor:
    return _weigh(shape, torch.bmm(keys, (q * shape.scale).mT).mT, keys, mask)


_FORMS: dict[str, Attend] = {"sdpa": _sdpa, "bmm": _bmm, "bmm keys first": _bmm_keys_first}
_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}


def _new_call(shape: MlaShape, attend: Attend, block: Block, dtype: torch.dtype) -> Call:
    # PyTorch cannot take bf16 from NumPy, so every type crosses as bytes.
    q, keys = (torch.from_numpy(rows.view(np.uint8)).view(dtype).clone() for rows in (block.q, block.keys))
    q = q.flatten(1, 2)
    mask = None if block.mask is None else torch.from_numpy(block.mask).to(dtype).repeat_interleave(shape.heads, 0)
    return lambda: attend(shape, q, keys, mask).float().numpy()


def forms(work: Workload) -> Iterator[Contender]:
    assert isinstance(work.machine, Cpu)
    torch.set_num_threads(work.machine.threads)
    for dtype in dict.fromkeys((work.shape.dtype, "fp32")):
        blocks = blocks_of(work, dtype)
        for name, attend in _FORMS.items():
            new_calls = [functools.partial(_new_call, work.shape, attend, block, _DTYPES[dtype]) for block in blocks]
            yield contender_of(work, f"{name}, {dtype}", new_calls)

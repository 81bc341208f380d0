"""A workload's tensors in the forms that several GPU peers take."""

import torch

from latentia.bench.machines import Tensor
from latentia.bench.pool import Pool


def bf16_rows(pool: Pool) -> Tensor:
    """[slots, width]. An FP8 pool is expanded here, outside the timed calls."""
    data = pool.cache.data
    if pool.cache.format == "bf16":
        return data.flatten(0, 1)
    return torch.cat(pool.cache.gather(torch.arange(len(data) * pool.cache.page_size, device=data.device)), dim=1)

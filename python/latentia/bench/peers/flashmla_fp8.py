"""The dense FP8 decode of vLLM's fork of FlashMLA, which takes e4m3 queries and an e4m3 cache."""

import functools
from collections.abc import Iterator

import torch
from vllm.v1.attention.ops import flashmla

from latentia.bench.dense import E4M3_SCALE, QuantisedDenseWorkload
from latentia.bench.machines import Call
from latentia.bench.workload import Contender


def _forms(work: QuantisedDenseWorkload) -> Iterator[Contender]:
    shape = work.shape
    if (shape.q_dtype, shape.page_size, shape.latent_dim, shape.rope_dim, shape.window) != ("e4m3", 64, 512, 64, 0):
        return
    schedule = functools.cache(
        lambda: flashmla.get_mla_metadata_dense_fp8(work.kv_lengths, shape.q_len * shape.heads, 1)
    )
    q_scale = torch.full((1,), E4M3_SCALE, device=work.q.device)

    def new_call(buffer_set: int) -> Call:
        keys = work.key_arguments(buffer_set)
        return functools.partial(
            flashmla.flash_mla_with_kvcache_fp8,
            work.q.clone().view(torch.float8_e4m3fn),
            keys["cache"].data.view(torch.float8_e4m3fn).unsqueeze(2),
            keys["page_table"],
            work.kv_lengths,
            shape.latent_dim,
            *schedule(),
            softmax_scale=shape.scale,
            causal=True,
            descale_q=q_scale,
            descale_k=keys["cache"].scale,
        )

    yield Contender("flash_mla_with_kvcache_fp8", new_call, lambda results: results[0])


FORMS = {"quantised_mla": _forms}

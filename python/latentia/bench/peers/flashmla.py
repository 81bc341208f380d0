"""FlashMLA's dense decode, with its own choice of splits."""

from collections.abc import Iterator

import flash_mla

from latentia.bench.dense import DenseWorkload
from latentia.bench.machines import Call, Tensor
from latentia.bench.workload import Contender


def _dense_forms(work: DenseWorkload) -> Iterator[Contender]:
    shape = work.shape
    if (shape.page_size, shape.latent_dim, shape.rope_dim, shape.window) != (64, 512, 64, 0):
        return
    # Recent versions fill the schedule in during the first call, which is the check, and so outside the graph.
    schedule = flash_mla.get_mla_metadata(work.kv_lengths, shape.q_len * shape.heads, 1)

    def new_call(_: int) -> Call:
        q, pages, page_table = work.new_inputs()
        keys = pages.unsqueeze(2)

        def call() -> Tensor:
            out, _lse = flash_mla.flash_mla_with_kvcache(
                q,
                keys,
                page_table,
                work.kv_lengths,
                shape.latent_dim,
                *schedule,
                softmax_scale=shape.scale,
                causal=True,
            )
            return out

        return call

    yield Contender("flash_mla_with_kvcache", new_call)


FORMS = {"mla": _dense_forms}

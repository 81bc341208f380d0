"""FlashAttention-3 on top-k lists: each query token is a request, whose list is a table of one-token bf16 pages."""

import functools
from collections.abc import Iterator

from latentia.bench.machines import Call
from latentia.bench.peers.fa3 import mla_call, mla_schedule
from latentia.bench.sparse import SparseWorkload
from latentia.bench.workload import Contender


def _forms(work: SparseWorkload) -> Iterator[Contender]:
    shape = work.shape
    if shape.extra_topk or shape.has_sink_logits:
        return
    pages = work.pools[0].bf16_rows().unsqueeze(1)
    q = work.q.flatten(0, 1).unsqueeze(1)
    tables = [indices.flatten(0, 1) for [indices] in work.lists]
    lengths = tables[0].new_full((len(q),), shape.topk)
    schedule = functools.cache(lambda: mla_schedule(shape, q, 1, tables[0], lengths))

    def new_call(buffer_set: int) -> Call:
        return mla_call(work, q, pages, tables[buffer_set], cache_seqlens=lengths, scheduler_metadata=schedule())

    yield Contender("flash_attn_with_kvcache", new_call, lambda out: out.view(*work.q.shape[:-1], -1))


FORMS = {"sparse_mla": _forms}

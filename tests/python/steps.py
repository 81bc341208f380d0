"""An engine's step for each way in which a call divides its work, with inputs that differ from one turn to the next.

They are too large for the reference, and serve tests that compare bits. The library allocates results and workspace.
"""

import dataclasses
from collections.abc import Callable

import operators
import pytest
from operators import torch

import latentia as lt

TURNS = 3
PAGES, PAGE_SIZE = 48, 64  # of each request
CAPACITY = PAGES * PAGE_SIZE


@dataclasses.dataclass
class Step:
    function: Callable
    turns: list  # the arguments of each

    def expected(self):
        return [[result.clone() for result in self.function(*copies_of(turn))] for turn in self.turns]


def copies_of(tensors):
    return [tensor.clone() for tensor in tensors]


def differences(results, expected):
    """A count on the device, so that nothing waits."""
    pairs = zip(results, expected, strict=True)
    return sum((one.view(torch.uint8) != other.view(torch.uint8)).sum() for one, other in pairs)


def normal(*shape):
    return torch.randn(shape, dtype=torch.float16)


def over_lengths(function, batch, least=0):
    """`function` takes a page table and lengths. Some requests are empty, and one fills its table."""
    turns = []
    for turn in range(TURNS):
        lengths = torch.randint(least, least + (CAPACITY - least) // 3**turn, (batch,))
        lengths[torch.rand(batch) < 0.15], lengths[turn % batch] = 0, CAPACITY
        table = torch.rand(PAGES).argsort().repeat(batch, 1)
        turns.append([table.int(), lengths.int()])
    return Step(function, turns)


def latent_cache(format):
    cache = lt.LatentCache.empty(PAGES, PAGE_SIZE, format, like=normal(1))
    cache.append(normal(CAPACITY, 512), normal(CAPACITY, 64), torch.arange(CAPACITY))
    return cache


def mla(heads, batch, format="fp16", **options):
    q, cache = normal(batch, 1, heads, 576), latent_cache(format)
    q = q.bfloat16() if format == "fp8_656" else q
    return over_lengths(
        lambda table, lengths: lt.mla(q[..., :512], q[..., 512:], cache, table, lengths, scale=0.05, **options),
        batch,
        options.get("shared_prefix", 0),
    )


def sparse_mla(heads, batch):
    q, cache = normal(batch, 1, heads, 576), latent_cache("fp16")
    indices = torch.randint(CAPACITY, (batch, 1, CAPACITY))
    return over_lengths(
        lambda table, counts: lt.sparse_mla(
            q[..., :512], q[..., 512:], cache, indices, counts=counts, page_table=table, scale=0.05
        ),
        batch,
    )


def dual_path_mla(span):
    batch, heads, tokens = (4, 16, 64) if span == "newest" else (64, 16, 1)
    q, weights, cache = normal(batch, tokens, heads, 192), [normal(heads, 512, 128) / 23] * 2, latent_cache("fp16")

    def step(table, lengths):
        if span == "newest":
            expanded, shared = lt.ExpandedCache.of_newest(cache, table, lengths, 512, *weights), 0
        else:
            expanded, shared = lt.ExpandedCache.of_prefix(cache, table[0], 1024, *weights), 1500
        inputs = q[..., :128], q[..., 128:], *weights, cache, table, lengths, expanded
        return lt.dual_path_mla(*inputs, scale=0.07, shared_prefix=shared)

    return over_lengths(step, batch, least=1500)


def attention(batch, tokens, width, **options):
    q, (k, v) = normal(batch, tokens, 16, width), normal(2, PAGES, PAGE_SIZE, 2, width)
    return over_lengths(
        lambda table, lengths: lt.attention(q, k, v, page_table=table, kv_lengths=lengths, causal=True, **options),
        batch,
    )


def q8_matmul(tokens, experts=0, **options):
    w = lt.Q8Matrix.quantize(normal(*[experts] * bool(experts), 512, 4096))
    turns = [
        [normal(tokens, 4096), *([torch.randint(-1, experts, (tokens, 2))] if experts else [])] for _ in range(TURNS)
    ]
    return Step(lambda x, ids=None: (lt.q8_matmul(x, w, expert_ids=ids, **options),), turns)


def small(operator):
    return Step(operator, [operators.inputs_of(operator, torch.empty(0).device) for _ in range(TURNS)])


STEPS = {
    "mla_16_heads": lambda: mla(16, 20),
    "mla_128_heads": lambda: mla(128, 9),
    "mla_invariant": lambda: mla(32, 5, batch_invariant=True),
    "mla_fp8": lambda: mla(64, 9, "fp8"),
    "mla_fp8_656": lambda: mla(32, 9, "fp8_656"),
    "mla_int4": lambda: mla(16, 20, "int4"),
    "mla_shared_prefix": lambda: mla(16, 32, shared_prefix=1500),
    "sparse_mla": lambda: sparse_mla(64, 6),
    "dual_path_prefix": lambda: dual_path_mla("prefix"),
    "dual_path_newest": lambda: dual_path_mla("newest"),
    "attention_decode": lambda: attention(20, 1, 128),
    "attention_chunk": lambda: attention(5, 16, 128),
    "attention_prefill": lambda: attention(6, 300, 128),
    "attention_window": lambda: attention(6, 600, 64, window=128),
    "attention_sinks": lambda: attention(200, 12, 64, window=100, sink_tokens=4),
    "q8_decode": lambda: q8_matmul(4),
    "q8_prefill": lambda: q8_matmul(150),
    "q8_int8": lambda: q8_matmul(40, activations="int8"),
    "q8_experts": lambda: q8_matmul(30, experts=6),
    **{name: lambda name=name: small(getattr(operators, name)) for name in ("merge", "append", "gather", "append_kv")},
}
EVERY_STEP = pytest.mark.parametrize("name", STEPS)


def make_step(name, device):
    torch.manual_seed(0)
    with torch.device(device):
        return STEPS[name]()

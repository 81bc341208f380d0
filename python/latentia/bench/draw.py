"""Seeded random cases, across every operator, format and option, from tiny to ten times the usual size."""

import itertools
import json
import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from latentia.bench.cases import CPU_CASES, GPU_CASES, Case, parse_case, read_cases
from latentia.bench.shapes import AnyShape, CaseError, DenseShape, Q8Shape

Line = dict[str, Any]

PAGE_SIZES = (1, 16, 64, 256)
LATENT_HEADS = (1, 2, 4, 5, 8, 10, 16, 16, 16, 20, 24, 32, 32, 40, 48, 64, 64, 96, 128, 128)
LATENT_WIDTHS = ((512, 64),) * 7 + ((512, 0), (256, 32), (256, 64))
CACHES = ("plain",) * 7 + ("fp8", "fp8", "int8", "int4", "fp8_656", "fp8_584", "fp8_640")
HEAD_WIDTHS = ((128, 128),) * 6 + ((64, 64),) * 3 + ((256, 256), (256, 256), (192, 128), (96, 96), (80, 80), (32, 32))
MATRIX_SIDES = (512, 768, 1024, 1536, 2048, 2560, 2880, 3584, 4096, 4096, 5120, 7168, 8192, 11008, 14336, 28672)


@dataclass(frozen=True)
class Sizes:
    """The largest that a back end is given."""

    context: int
    batch: int
    prompt: int
    pool_slots: int
    bytes: float
    flops: float


SIZES = {
    "cuda": Sizes(context=1 << 20, batch=2048, prompt=1 << 17, pool_slots=1 << 20, bytes=3e9, flops=2e13),
    "cpu": Sizes(context=1 << 16, batch=256, prompt=1 << 13, pool_slots=1 << 17, bytes=1e8, flops=3e10),
}


class _Drawer:
    """Each public method gives the line of one kind of case, which may be invalid or too large."""

    def __init__(self, seed: int, sizes: Sizes) -> None:
        self._random = random.Random(seed)
        self._choose = self._random.choice
        self._most = sizes

    def mla(self) -> Line:
        line = {"op": "mla_decode", "heads": self._choose(LATENT_HEADS), **self._decoding(), **self._latent_cache()}
        line |= self._sometimes(0.1, q_len=self._size(8, self._most.prompt // 16), batch=self._size(1, 8))
        line |= self._sometimes(0.1, window=self._size(64, 8192))
        return line | self._sometimes(0.5 if line["cache"] == "fp8" else 0, q_dtype="e4m3")

    def sparse_decode(self) -> Line:
        size = {"batch": self._size(1, self._most.batch), "q_len": self._choose((1, 1, 1, 2, 4))}
        return {"op": "mla_sparse_decode", **self._lists(), **size, "slots": self._most.pool_slots}

    def sparse_prefill(self) -> Line:
        size = {"q_len": self._size(16, self._most.prompt // 4), "kv_len": self._size(4096, self._most.pool_slots)}
        return {"op": "mla_sparse_prefill", **self._lists(), **size}

    def shared_prefix(self) -> Line:
        prefix = {"prefix": self._size(256, self._most.prompt), "batch": self._size(2, self._most.batch // 2)}
        own = {"kv_len": self._size(4, 4096), "q_len": self._choose((1, 1, 1, 2, 4))}
        return self.dual_path() | {"op": "mla_shared_prefix"} | prefix | own

    def dual_path(self) -> Line:
        size = {"batch": self._size(1, 64), "q_len": self._size(1, 512), "kv_len": self._size(256, 32768)}
        heads = {"heads": self._choose((8, 16, 32, 64, 128)), "page_size": self._choose(PAGE_SIZES)}
        return {"op": "mla_dual_path", **heads, **size, **self._sometimes(0.15, dtype="fp16")}

    def decode(self) -> Line:
        return {"op": "attention_decode", **self._heads(), **self._decoding(), **self._pages(contiguous=0.15)}

    def prefill(self) -> Line:
        size = {"batch": self._size(1, 32), "q_len": self._size(16, self._most.prompt)}
        size |= self._sometimes(0.3, kv_len=size["q_len"] + self._size(64, self._most.prompt))
        size |= self._sometimes(0.15, lengths="skewed") | self._sometimes(0.1, causal=False)
        return {"op": "attention_prefill", **self._heads(), **size, **self._pages(contiguous=0.6)}

    def mixed(self) -> Line:
        queries = self._size(32, self._most.prompt // 16)
        prompt = {"prefill_q_len": queries, "prefill_kv_len": queries * self._choose((1, 1, 2, 8))}
        return self.decode() | {"op": "attention_mixed"} | prompt

    def q8(self) -> Line:
        line = {"op": "q8_matmul", "rows": self._choose(MATRIX_SIDES), "cols": self._choose(MATRIX_SIDES)}
        line |= self._sometimes(0.15, rows=self._size(64, 262144))
        line |= {
            "tokens": self._size(1, self._most.prompt // 8),
            "dtype": self._choose(("bf16", "bf16", "fp16", "fp32")),
        }
        experts, slots = self._choose(((8, 2), (32, 4), (64, 6), (128, 8), (256, 8)))
        line |= self._sometimes(0.3, experts=experts, slots=slots, own_inputs=self._choose((False, True)))
        return line | self._sometimes(0.15, activations="int8")

    def copy(self) -> Line:
        op, dim = self._choose(("append", "gather", "append_kv", "merge")), self._choose(HEAD_WIDTHS)[0]
        line = {"op": op, "tokens": self._size(1, self._most.context)}
        if op == "merge":
            rows = {"heads": self._choose(LATENT_HEADS), "dim": self._choose((dim, 512))}
            return line | rows | {"parts": self._size(2, 32), "dtype": self._choose(("bf16", "fp16", "fp32"))}
        if op == "append_kv":
            rows = {"kv_heads": self._choose((1, 2, 4, 8, 32)), "dim": dim, "page_size": self._choose(PAGE_SIZES)}
            return line | rows | self._sometimes(0.3, kv_dtype="e4m3")
        return line | self._latent_cache()

    def _size(self, least: int, most: int) -> int:
        return round(math.exp(self._random.uniform(math.log(least), math.log(most))))

    def _sometimes(self, chance: float, **keys: Any) -> Line:
        return keys if self._random.random() < chance else {}

    def _decoding(self) -> Line:
        size = {"batch": self._size(1, self._most.batch), "kv_len": self._size(16, self._most.context)}
        return size | {"q_len": self._choose((1, 1, 1, 1, 2, 3, 4, 8))} | self._sometimes(0.25, lengths="skewed")

    def _latent_cache(self) -> Line:
        line = {"cache": self._choose(CACHES), "page_size": self._choose(PAGE_SIZES)}
        if line["cache"] in ("fp8_656", "fp8_584", "fp8_640"):
            return line | {"latent_dim": 448 if line["cache"] == "fp8_584" else 512}
        latent_dim, rope_dim = self._choose(LATENT_WIDTHS)
        return line | {"latent_dim": latent_dim, "rope_dim": rope_dim} | self._sometimes(0.15, dtype="fp16")

    def _lists(self) -> Line:
        layout = self._choose(("bf16", "fp8_656", "fp8_656", "fp8_584", "fp8_640"))
        line = {"layout": layout, "heads": self._choose(LATENT_HEADS), "page_size": self._choose(PAGE_SIZES)}
        line["topk"] = self._choose((128, 512, 1024, 2048, 2048, self._size(16, 16384)))
        line |= self._sometimes(0.6 if layout == "fp8_584" else 0.1, extra_topk=self._size(64, 2048))
        line |= self._sometimes(0.5 if layout == "fp8_640" else 0, scale_block=self._choose((32, 64, 128, 512)))
        return line | self._sometimes(0.2 if layout == "fp8_656" else 0, scales="arbitrary")

    def _heads(self) -> Line:
        kv_heads, group = self._choose((1, 1, 2, 4, 8, 8, 8, 16, 32)), self._choose((1, 1, 2, 4, 4, 5, 7, 8, 8, 16))
        dim, dim_v = self._choose(HEAD_WIDTHS)
        line: Line = {"heads": min(group, 128 // kv_heads) * kv_heads, "kv_heads": kv_heads, "dim": dim, "dim_v": dim_v}
        line |= self._sometimes(0.25, window=self._size(32, 8192), sink_tokens=self._choose((0, 0, 4)))
        line |= self._sometimes(0.15, dtype="fp16") | self._sometimes(0.15, kv_dtype="e4m3")
        line |= self._sometimes(0.15, sink_logits=True) | self._sometimes(0.08, softcap=50)
        return line | self._sometimes(0.05, alibi=True)

    def _pages(self, contiguous: float) -> Line:
        return {"page_size": self._choose(PAGE_SIZES)} | self._sometimes(contiguous, page_size=0)


def _held_bytes(shape: AnyShape) -> int:
    """Roughly what a buffer set takes, with the keys outside a window and the experts that no token uses."""
    if isinstance(shape, DenseShape):
        unread = 2 * shape.batch * (shape.kv_len + shape.page_size) * shape.kv_heads * shape.width
    else:
        unread = shape.experts * shape.rows * shape.cols if isinstance(shape, Q8Shape) else 0
    return max(shape.least_bytes(), unread)


def draw_cases(count: int, seed: int, backend: str) -> list[Case]:
    """Distinct cases that neither shipped list has. A longer draw starts with the cases of a shorter one."""
    most = SIZES[backend]
    draw = _Drawer(seed, most)
    mix = [draw.mla, draw.decode, draw.prefill, draw.q8, draw.sparse_decode] * 3
    mix += [draw.mla, draw.mla, draw.sparse_prefill, draw.shared_prefix, draw.dual_path, draw.mixed, *[draw.copy] * 2]
    extremes: list[tuple[Callable[[], Line], Line]] = [
        *((kind, {"batch": 1, "kv_len": most.context}) for kind in (draw.mla, draw.decode)),
        *((kind, {"batch": most.batch}) for kind in (draw.mla, draw.decode, draw.sparse_decode)),
        (draw.prefill, {"batch": 1, "q_len": most.prompt, "kv_len": most.prompt}),
    ]
    seen = {case.shape for path in (GPU_CASES, CPU_CASES) for case in read_cases(path)}

    def first_fitting(kind: Callable[[], Line], pinned: Line) -> Case:
        while True:
            line = kind() | pinned
            try:
                case = parse_case(json.dumps({"group": line["op"]} | line))
            except CaseError:
                continue
            shape = case.shape
            if shape and shape not in seen and _held_bytes(shape) <= most.bytes and shape.flops() <= most.flops:
                seen.add(shape)
                return case

    kinds = itertools.chain(extremes, zip(itertools.cycle(mix), itertools.repeat({})))
    return list(itertools.starmap(first_fitting, itertools.islice(kinds, count)))

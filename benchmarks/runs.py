"""The saved output of `latentia bench --json`, and the names that the docs give its groups and peers."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from latentia.bench.cases import Case, Result, parse_case
from latentia.cli.report import Outcomes

RESULTS = Path(__file__).parent / "results"
DIVISIONS = RESULTS / "h100_divisions.jsonl"

TITLES = {
    "dense_small": "Dense MLA, small",
    "dense_large": "Dense MLA, large",
    "dense_fp8": "Dense MLA, FP8",
    "sparse_few_heads": "Sparse MLA, up to 16 heads",
    "sparse_many_heads": "Sparse MLA, 64 and 128 heads",
    "shared_prefix": "Dual-path MLA, shared prefix",
    "dual_path": "Dual-path MLA, many query tokens",
    "prefill_full": "Attention, prefill",
    "prefill_window": "Attention, prefill with a window",
    "gqa_decode": "Attention, decode",
    "q8_decode": "Q8_0, up to 8 tokens",
    "q8_prefill": "Q8_0, 32 tokens and more",
    "q8_more": "Q8_0, without a recorded peer",
    "dense_more": "Other shapes",
    "dense_formats": "Quantised caches, with bf16 queries",
    "mma_sync": "The kernels for [other GPUs](gpus.md), forced",
    "cpu_16_heads": "Dense MLA, 16 heads",
    "cpu_128_heads": "Dense MLA, 128 heads",
    "cpu_formats": "Dense MLA, by cache format",
    "cpu_shared_prefix": "Dual-path MLA, shared prefix",
    "cpu_dual_path": "Dual-path MLA, many query tokens",
    "cpu_sparse_16_heads": "Sparse MLA, 16 heads",
    "cpu_sparse_128_heads": "Sparse MLA, 128 heads",
    "cpu_prefill_full": "Attention, prefill",
    "cpu_prefill_window": "Attention, prefill with a window",
    "cpu_gqa_decode": "Attention, decode",
    "cpu_q8_decode": "Q8_0 with int8, one token",
    "cpu_q8_prefill": "Q8_0 with int8, 32 tokens and more",
    "cpu_q8_float": "Q8_0 with bf16",
    "cpu_q8_experts": "Q8_0 with int8, experts",
}
_LIBRARY_NAMES = {
    "cascade": "Cascade",
    "cudnn": "cuDNN",
    "fa3": "FA3",
    "flashmla": "FlashMLA",
    "llama": "llama.cpp",
    "pytorch": "PyTorch",
}


def library_name(peer: str) -> str:
    """A peer is named after its library, and then how it is used."""
    return _LIBRARY_NAMES.get(peer.partition("_")[0], peer)


def read_outcomes(path: Path) -> Outcomes:
    keys = {field.name for field in dataclasses.fields(Result)}
    return [
        (parse_case(line), Result(**{key: value for key, value in json.loads(line).items() if key in keys}))
        for line in path.read_text(encoding="utf-8-sig").splitlines()
        if line.strip()
    ]


def result_of(case: Case, outcomes: Outcomes) -> Result:
    """That of the same shape in another run, or an empty one."""
    return next((result for other, result in outcomes if other.shape == case.shape), Result())


def in_groups(outcomes: Outcomes, *groups: str) -> dict[str, list[tuple[Case, Result]]]:
    """Those of the groups that have cases."""
    members = {group: [outcome for outcome in outcomes if outcome[0].group == group] for group in groups}
    return {group: found for group, found in members.items() if found}


@dataclass(frozen=True)
class Division:
    """A line of divisions.py's output."""

    case: str
    kind: str  # dual_path_mla as "planned", "swept" or all "latent"; "extend"; "mla" or "mla_shared"; "failure"
    device: str
    us: float | None = None
    length: int = 0  # the positions expanded, their share of the prefix or the context, and their size
    share: float = 0
    nbytes: int = 0
    estimated_us: float | None = None
    error: str | None = None


def read_divisions(path: Path) -> list[Division]:
    return [Division(**json.loads(line)) for line in path.read_text(encoding="utf-8").splitlines()]


def by_case(divisions: list[Division]) -> dict[str, list[Division]]:
    return {first.case: [each for each in divisions if each.case == first.case] for first in divisions}


@dataclass(frozen=True)
class Runs:
    h100: Outcomes
    h100_batch_invariant: Outcomes
    h100_drawn: Outcomes
    epyc: Outcomes
    xeon: Outcomes
    h100_divisions: list[Division] = dataclasses.field(default_factory=list)
    h100_live: Outcomes = dataclasses.field(default_factory=list)

    @classmethod
    def read(cls) -> Self:
        def files(*names: str) -> Outcomes:
            return [outcome for name in names for outcome in read_outcomes(RESULTS / f"{name}.jsonl")]

        invariant, drawn, epyc, xeon = map(files, ("h100_batch_invariant", "h100_drawn", "epyc", "xeon"))
        h100 = files("h100_listed", "h100_more", "h100_q8")
        return cls(h100, invariant, drawn, epyc, xeon, read_divisions(DIVISIONS), files("h100_live"))

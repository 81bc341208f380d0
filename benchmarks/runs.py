"""The saved output of `latentia bench --json`, and the names that the docs give its groups and peers."""

import dataclasses
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from latentia.bench.cases import Case, Result, parse_case
from latentia.bench.runner import with_best_peer
from latentia.cli.report import Outcomes

RESULTS = Path(__file__).parent / "results"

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
    "fa4": "FA4",
    "flashinfer": "FlashInfer",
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
class Runs:
    """Each field is a file."""

    h100: Outcomes
    h100_batch_invariant: Outcomes
    h100_peers: Outcomes  # only the peers' times are read, so it need not be repeated when the kernels change
    h100_drawn: Outcomes
    epyc: Outcomes
    xeon: Outcomes

    @classmethod
    def read(cls, folder: Path = RESULTS) -> Self:
        return cls(*(read_outcomes(folder / f"{field.name}.jsonl") for field in dataclasses.fields(cls)))

    def against_every_peer(self) -> Outcomes:
        """The H100's cases that have a recorded peer, each against the least of all recorded and live times."""
        outcomes = []
        for case, result in self.h100:
            if case.recorded_us:
                live_us = result_of(case, self.h100_peers).live_us or {}
                faster = {peer: us for peer, us in live_us.items() if us <= case.recorded_us.get(peer, us)}
                outcomes.append((case, with_best_peer(case, dataclasses.replace(result, live_us=faster))))
        return outcomes

"""Case files: one JSON object a line, giving a shape and, optionally, the peers' recorded times."""

import dataclasses
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

GPU_CASES = Path(__file__).parent / "data" / "h100.jsonl"
CPU_CASES = GPU_CASES.with_name("cpu.jsonl")
RECORDED_DEVICE = "NVIDIA H100 80GB HBM3"

DTYPES: dict[str, np.dtype[Any]] = {
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "fp16": np.dtype(np.float16),
    "fp32": np.dtype(np.float32),
}
MAX_SIZE = 1 << 29  # the library's bound on lengths and windows


class CaseError(ValueError):
    """A case file that cannot be used."""


@dataclass(frozen=True)
class Result:
    """What a run adds to a case's line. A case has either a time, or a reason why it was skipped, or an error."""

    us: float | None = None
    kernel: str | None = None
    device: str | None = None
    skipped: str | None = None
    error: str | None = None
    best_peer: str | None = None
    best_peer_us: float | None = None
    best_peer_source: str | None = None  # "live" or "recorded"
    ratio: float | None = None
    live_us: dict[str, float] | None = None
    live_forms: dict[str, str] | None = None
    peer_errors: dict[str, str] | None = None
    after_foreign_us: float | None = None
    foreign_us: float | None = None
    host_us: float | None = None
    host_planned_us: float | None = None


@dataclass(frozen=True)
class MlaShape:
    """A causal dense MLA decode step. The fields are the keys of an "mla_decode" line."""

    heads: int
    batch: int
    kv_len: int
    q_len: int = 1
    lengths: str = "equal"
    page_size: int = 64
    dtype: str = "bf16"
    latent_dim: int = 512
    rope_dim: int = 64
    window: int = 0

    @property
    def width(self) -> int:
        return self.latent_dim + self.rope_dim

    @property
    def scale(self) -> float:
        """Gives unit normal inputs unit normal logits."""
        return 1 / math.sqrt(self.width)

    def key_ranges(self) -> list[range]:
        """For each request, the positions that some query sees. Each range ends at the request's length."""
        lengths = [self.kv_len] * self.batch
        if self.lengths == "skewed":
            ranks = range(1, self.batch + 1)
            harmonic = sum(1 / rank for rank in ranks)
            lengths = [int(self.batch * self.kv_len / rank / harmonic) for rank in ranks]
        return [range(self.visible_keys(length, query=0).start, length) for length in lengths]

    def visible_keys(self, length: int, query: int) -> range:
        end = length - self.q_len + query + 1
        return range(max(end - self.window, 0) if self.window else 0, end)

    def bytes_moved(self) -> int:
        """The keys and queries read once, and the output written once."""
        keys = sum(map(len, self.key_ranges()))
        rows = self.batch * self.q_len * self.heads
        return ((keys + rows) * self.width + rows * self.latent_dim) * DTYPES[self.dtype].itemsize

    def flops(self) -> int:
        pairs = sum(
            len(self.visible_keys(keys.stop, query)) for keys in self.key_ranges() for query in range(self.q_len)
        )
        return 2 * pairs * self.heads * (self.width + self.latent_dim)


@dataclass(frozen=True)
class Case:
    line: dict[str, Any]  # as written, less the results of an earlier run
    group: str
    op: str
    shape: MlaShape | None  # None for an operator that the library does not have
    recorded_us: dict[str, float]  # by peer, on RECORDED_DEVICE

    def to_json(self, result: Result) -> str:
        added = {key: value for key, value in dataclasses.asdict(result).items() if value is not None}
        return json.dumps(self.line | {"us": None, "kernel": None} | added)


@dataclass(frozen=True)
class _Rule:
    wanted: str
    accepts: Callable[[Any], bool]


def _is_number(value: Any) -> bool:
    return type(value) in (int, float)  # which leaves out true and false


def _whole(least: int) -> _Rule:
    return _Rule(
        f"a whole number from {least} to {MAX_SIZE}",
        lambda value: _is_number(value) and least <= value <= MAX_SIZE and value == int(value),
    )


def _one_of(*choices: str) -> _Rule:
    return _Rule(" or ".join(map(json.dumps, choices)), lambda value: value in choices)


_TEXT = _Rule("a string", lambda value: isinstance(value, str))
_NAME = _Rule(
    "a name such as " + json.dumps("mla_decode"), lambda value: isinstance(value, str) and value.isidentifier()
)
_TIME = _Rule("a positive number", lambda value: _is_number(value) and 0 < value < math.inf)
_TIMES = _Rule(
    "an object of positive numbers", lambda value: isinstance(value, dict) and all(map(_TIME.accepts, value.values()))
)
_COMMON_KEYS = {
    "op": _NAME,
    "group": _TEXT,
    "note": _TEXT,
    "peer": _TEXT,
    "peer_us": _TIME,
    "floor_us": _TIME,
    "goal_us": _TIME,
    "measured_us": _TIMES,
}
_MLA_KEYS = {
    "heads": _whole(1),
    "batch": _whole(1),
    "kv_len": _whole(1),
    "q_len": _whole(1),
    "lengths": _one_of("equal", "skewed"),
    "page_size": _whole(1),
    "dtype": _one_of(*DTYPES),
    "latent_dim": _whole(1),
    "rope_dim": _whole(0),
    "window": _whole(0),
}
_RESULT_KEYS = {field.name for field in dataclasses.fields(Result)}


def _check(given: dict[str, Any], rules: dict[str, _Rule], required: tuple[str, ...]) -> None:
    for key in required:
        if key not in given:
            raise CaseError(f'"{key}" is missing')
    for key, rule in rules.items():
        if key in given and not rule.accepts(given[key]):
            raise CaseError(f'"{key}" is {json.dumps(given[key])}, but must be {rule.wanted}')


def _parse_mla(given: dict[str, Any]) -> MlaShape:
    for key in given:
        if key not in _MLA_KEYS and key not in _COMMON_KEYS:
            raise CaseError(f"unknown key {json.dumps(key)}; the keys are {', '.join(_MLA_KEYS | _COMMON_KEYS)}")
    _check(given, _MLA_KEYS, required=("heads", "batch", "kv_len"))
    values: dict[str, Any] = {key: int(v) if _is_number(v) else v for key, v in given.items() if key in _MLA_KEYS}
    shape = MlaShape(**values)
    shortest = shape.key_ranges()[-1].stop
    if shortest < shape.q_len:
        raise CaseError(f'"q_len" is {shape.q_len}, but a request has only {shortest} tokens, its queries included')
    return shape


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs]
    for key in keys:
        if keys.count(key) > 1:
            raise CaseError(f"{json.dumps(key)} is given twice")
    return dict(pairs)


def _parse_case(text: str) -> Case:
    try:
        written = json.loads(text, object_pairs_hook=_without_repeats)
    except json.JSONDecodeError as error:
        raise CaseError(f"not one JSON object a line: {error.msg} (column {error.colno})") from None
    if not isinstance(written, dict):
        raise CaseError("each line must be one JSON object, in braces")
    line = {key: value for key, value in written.items() if key not in _RESULT_KEYS}
    given = {key: value for key, value in line.items() if value is not None}  # tables export an empty cell as null
    _check(given, _COMMON_KEYS, required=("op",))
    recorded_us = dict(given.get("measured_us", {}))
    if "peer_us" in given:
        recorded_us[given.get("peer", "peer")] = given["peer_us"]
    shape = _parse_mla(given) if given["op"] == "mla_decode" else None
    return Case(line, given.get("group", "ungrouped"), given["op"], shape, recorded_us)


def read_cases(path: Path) -> list[Case]:
    """Reads a whole file, or raises CaseError with the file, the line and the cause."""
    try:
        text = path.read_text(encoding="utf-8-sig")
    except OSError as error:
        raise CaseError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError as error:
        number = error.object.count(b"\n", 0, error.start) + 1
        raise CaseError(f"{path}, line {number}: not UTF-8 text; save the file as UTF-8") from None
    cases = []
    for number, line in enumerate(text.split("\n"), start=1):
        if line.strip():
            try:
                cases.append(_parse_case(line))
            except CaseError as error:
                raise CaseError(f"{path}, line {number}: {error}") from None
    if not cases:
        raise CaseError(f"{path}: the file has no cases")
    return cases

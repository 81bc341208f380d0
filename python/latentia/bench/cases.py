"""Case files: one JSON object a line, giving a shape and, optionally, the peers' recorded times."""

import dataclasses
import json
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from latentia.bench.shapes import DTYPES, SHAPE_OF_OP, TOKEN_BYTES, AnyShape, AttentionShape, CaseError

GPU_CASES = Path(__file__).parent / "data" / "h100.jsonl"
CPU_CASES = GPU_CASES.with_name("cpu.jsonl")
RECORDED_DEVICE = "NVIDIA H100 80GB HBM3"
MAX_SIZE = 1 << 29  # the library's bound on lengths and windows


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
    variants: dict[str, dict[str, Any]] | None = None  # the "us" and "kernel" of a Q8_0 case in other arithmetic
    after_foreign_us: float | None = None
    foreign_us: float | None = None
    host_us: float | None = None
    host_planned_us: float | None = None
    bound: str | None = None  # the resource that sets the floor
    of_allowed: float | None = None  # the time over twice the floor plus 6 us


@dataclass(frozen=True)
class Case:
    line: dict[str, Any]  # as written, less the results of an earlier run
    group: str
    op: str
    shape: AnyShape | None  # None for an operator that the library does not have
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


def _one_of(*choices: str | int) -> _Rule:
    return _Rule(" or ".join(map(json.dumps, choices)), lambda value: value is not False and value in choices)


_TEXT = _Rule("a string", lambda value: isinstance(value, str))
_NAME = _Rule(
    "a name such as " + json.dumps("mla_decode"), lambda value: isinstance(value, str) and value.isidentifier()
)
_FLAG = _Rule("true or false", lambda value: isinstance(value, bool))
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
_SHAPE_KEYS = {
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
    "cache": _one_of("plain", "fp8", "int8", "int4", "fp8_656", "fp8_584", "fp8_640"),
    "q_dtype": _one_of("same", "e4m3"),
    "prefix": _whole(0),
    "dim": _whole(1),
    "dim_v": _whole(1),
    "topk": _whole(1),
    "extra_topk": _whole(0),
    "slots": _whole(1),
    "layout": _one_of(*TOKEN_BYTES),
    "scales": _one_of("power_of_two", "arbitrary"),
    "scale_block": _one_of(0, 32, 64, 128, 256, 512),
    "extra_page_size": _whole(1),
    "rows": _whole(1),
    "cols": _whole(1),
    "tokens": _whole(1),
    "activations": _one_of("float", "int8"),
    "experts": _whole(0),
    "own_inputs": _FLAG,
    "kv_heads": _whole(1),
    "kv_dtype": _one_of("same", "e4m3"),
    "parts": _whole(1),
}
_ATTENTION_KEYS = _SHAPE_KEYS | {
    "page_size": _whole(0),
    "causal": _FLAG,
    "sink_tokens": _whole(0),
    "sink_logits": _FLAG,
    "softcap": _Rule(f"a number from 0 to {MAX_SIZE}", lambda value: _is_number(value) and 0 <= value <= MAX_SIZE),
    "alibi": _FLAG,
    "prefill_q_len": _whole(1),
    "prefill_kv_len": _whole(1),
}
_RESULT_KEYS = {field.name for field in dataclasses.fields(Result)}


def _check(given: dict[str, Any], rules: dict[str, _Rule], required: tuple[str, ...]) -> None:
    for key in required:
        if key not in given:
            raise CaseError(f'"{key}" is missing')
    for key, rule in rules.items():
        if key in given and not rule.accepts(given[key]):
            raise CaseError(f'"{key}" is {json.dumps(given[key])}, but must be {rule.wanted}')


def _parse_shape(kind: type[AnyShape], given: dict[str, Any]) -> AnyShape:
    fields = dataclasses.fields(kind)
    every_rule = _ATTENTION_KEYS if issubclass(kind, AttentionShape) else _SHAPE_KEYS
    rules = {field.name: every_rule[field.name] for field in fields}
    known = rules | _COMMON_KEYS
    for key in given:
        if key not in known:
            raise CaseError(f"unknown key {json.dumps(key)}; the keys of {given['op']} are {', '.join(known)}")
    _check(given, rules, required=tuple(field.name for field in fields if field.default is dataclasses.MISSING))
    whole = {field.name for field in fields if field.type is int}
    values: dict[str, Any] = {key: int(v) if key in whole else v for key, v in given.items() if key in rules}
    return kind(**values)


def _without_repeats(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    keys = [key for key, _ in pairs]
    for key in keys:
        if keys.count(key) > 1:
            raise CaseError(f"{json.dumps(key)} is given twice")
    return dict(pairs)


def parse_case(text: str) -> Case:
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
    kind = SHAPE_OF_OP.get(given["op"])
    shape = _parse_shape(kind, given) if kind else None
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
                cases.append(parse_case(line))
            except CaseError as error:
                raise CaseError(f"{path}, line {number}: {error}") from None
    if not cases:
        raise CaseError(f"{path}: the file has no cases")
    return cases

"""A dense workload as the CPU peers like it best: unpaged, head by head, cut to the window, and batched."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from latentia import reference
from latentia.bench.attention import AttentionWorkload, alibi_bias
from latentia.bench.dense import DenseWorkload
from latentia.bench.machines import Call
from latentia.bench.shapes import DTYPES, DenseShape, Run
from latentia.bench.workload import Contender

Work = DenseWorkload | AttentionWorkload

LEAST_STEP = 32
PREFILL_BLOCK_LOGITS = 1 << 19  # enough to share each operation's cost, and few enough to stay in the cache
MAX_TABLE_ENTRIES = 1 << 28  # of a form's masks or logits; one that needs more could exhaust the memory


class Masks:
    """What is added to the logits of a run, and of any like it."""

    def __init__(self, work: Work, run: Run) -> None:
        self._shape, self._slopes, self._run = work.shape, work.alibi_slopes, run
        self.entries = len(run.own_keys) * work.shape.key_count(run)  # for one head

    @property
    def is_triangle(self) -> bool:
        """Whether it is the plain causal mask of a prompt's first tokens."""
        return self._shape.causal and self._run.own_keys.start == 0 and not self._shape.window and self._slopes is None

    @functools.cached_property
    def by_head(self) -> NDArray[np.float32] | None:
        """[1, 1 or heads, tokens, keys]."""
        shape, own_keys, slopes = self._shape, np.array(self._run.own_keys), self._slopes
        positions = shape.positions(self._run)
        visible = reference.visible_keys(
            len(own_keys),
            int(positions[-1]) + 1,
            causal=shape.causal,
            window=shape.window or None,
            sink_tokens=shape.sink_tokens,
        )[:, positions]
        if slopes is None and visible.all():
            return None
        bias = np.zeros((1, 1, 1), np.float32) if slopes is None else alibi_bias(slopes, own_keys, positions)
        return np.ascontiguousarray(np.where(visible, bias, np.float32(-np.inf))[None])

    @functools.cached_property
    def folded(self) -> NDArray[np.float32] | None:
        """[1, 1 or kv_heads, rows, keys]."""
        if self.by_head is None:
            return None
        group = self._shape.heads // self._shape.kv_heads
        _, heads, tokens, keys = self.by_head.shape
        return self.by_head.repeat(group if heads == 1 else 1, axis=1).reshape(1, -1, group * tokens, keys)


class Block:
    """Runs of query tokens that have the same mask, each with a copy of the keys that it sees."""

    def __init__(self, work: Work, runs: Sequence[Run], masks: Masks, dtype: str) -> None:
        shape = work.shape
        self.masks = masks
        self.tokens = np.array([run.tokens for run in runs])

        def head_major(rows: Any) -> NDArray[Any]:
            return np.asarray(rows).swapaxes(1, 2).astype(DTYPES[dtype], order="C")

        keys, values = zip(*(work.context(run.request, shape.positions(run)) for run in runs), strict=True)
        self.q = head_major(work.q.reshape(-1, shape.heads, shape.width)[self.tokens])  # [runs, heads, tokens, width]
        self.keys = head_major(keys)  # [runs, kv_heads, keys, width]
        self.values = None if values[0] is None else head_major(values)  # None: they are the keys' first channels

    @property
    def folded_q(self) -> NDArray[Any]:
        """[runs, kv_heads, rows, width]: the heads of a group as further rows, so that their keys are read once."""
        return self.q.reshape(*self.keys.shape[:2], -1, self.q.shape[-1])

    @property
    def logits(self) -> int:
        return len(self.q) * int(self.q.shape[1]) * self.masks.entries


def is_prefill(shape: DenseShape) -> bool:
    return any(queries > LEAST_STEP for queries, _ in shape.sizes())


def _steps(shape: DenseShape) -> list[int]:
    """Query tokens a run. Short runs leave out more of the hidden keys, and long ones suit the kernels better."""
    most = max(queries for queries, _ in shape.sizes())
    if not shape.causal:
        return [most]
    reach = min(shape.window or math.inf, max(length for _, length in shape.sizes()) / 2)
    return sorted({min(max(int(reach / parts), LEAST_STEP), most) for parts in (0.5, 1, 2, 4, 8)})


def _blocks(work: Work, step: int, dtype: str) -> list[Block]:
    def mask_identity(run: Run) -> tuple[int, ...]:
        sinks, rest = work.shape.key_spans(run)
        distance_to_sinks = rest.start if sinks and work.alibi_slopes is not None else 0
        return len(run.own_keys), len(sinks), len(rest), distance_to_sinks

    runs = [run.part(start, step) for run in work.shape.requests() for start in range(0, len(run.own_keys), step)]
    blocks = []
    for (tokens, sinks, rest, _), members in itertools.groupby(sorted(runs, key=mask_identity), mask_identity):
        alike = list(members)
        fitting = max(PREFILL_BLOCK_LOGITS // (work.shape.heads * tokens * (sinks + rest)), 1)
        size = fitting if tokens >= LEAST_STEP else len(alike)
        masks = Masks(work, alike[0])
        blocks += [Block(work, alike[start : start + size], masks, dtype) for start in range(0, len(alike), size)]
    return blocks


def cuts_of(work: Work, dtype: str) -> Iterator[tuple[str, list[Block]]]:
    """Each way to cut the workload into blocks, after the end of a form's name that tells it."""
    most = max(queries for queries, _ in work.shape.sizes())
    for step in _steps(work.shape):
        yield dtype if step == most else f"{dtype}, {step} at a time", _blocks(work, step, dtype)


def fits(work: Work, blocks: Sequence[Block], *, is_folded: bool, is_fused: bool) -> bool:
    """Whether there is room for a form's masks and, unless it is fused, for a block's logits."""
    shape = work.shape
    heads = shape.heads if work.alibi_slopes is not None else shape.heads // shape.kv_heads if is_folded else 1
    mask_entries = heads * sum(masks.entries for masks in {block.masks for block in blocks})
    return max(mask_entries, 0 if is_fused else max(block.logits for block in blocks)) <= MAX_TABLE_ENTRIES


def contender_of(
    work: Work,
    form: str,
    blocks: Sequence[Block],
    new_block_calls: Sequence[Callable[[], Call]],
    to_rows: Callable[[Block, Any], NDArray[Any]],
) -> Contender:
    """Joins the blocks' calls. `to_rows` gives the result of one in the order [runs, heads, tokens, value_dim]."""
    shape = work.shape

    def new_call(_: int) -> Call:
        calls = [new_block_call() for new_block_call in new_block_calls]
        return lambda: [call() for call in calls]

    def to_out(results: list[Any]) -> NDArray[np.float32]:
        out = np.empty((math.prod(shape.token_shape), shape.heads, shape.value_dim), np.float32)
        for block, result in zip(blocks, results, strict=True):
            out[block.tokens] = to_rows(block, result).reshape(*block.q.shape[:-1], -1).swapaxes(1, 2)
        return out.reshape(*shape.token_shape, *out.shape[1:])

    return Contender(form, new_call, to_out)

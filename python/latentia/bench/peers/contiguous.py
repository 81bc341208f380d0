"""A dense workload as the CPU peers like it best: unpaged, cut to the window, and batched where lengths are equal."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from latentia import reference
from latentia.bench.dense import DenseWorkload
from latentia.bench.machines import Call
from latentia.bench.shapes import DTYPES
from latentia.bench.workload import Contender


@dataclass(frozen=True)
class Block:
    """Consecutive requests of one length."""

    q: NDArray[Any]  # [requests, q_len, heads, width]
    keys: NDArray[Any]  # [requests, keys, width]
    mask: NDArray[np.float32] | None  # [q_len, keys], added to the logits; a single query sees every key


def blocks_of(work: DenseWorkload, dtype: str) -> list[Block]:
    shape = work.shape
    ranges = shape.key_ranges()
    blocks = []
    for keys, members in itertools.groupby(range(shape.batch), ranges.__getitem__):
        requests = list(members)
        entries, offsets = np.divmod(keys, shape.page_size)
        rows = work.pages[work.page_table[requests][:, entries], offsets]
        visible = reference.visible_keys(shape.q_len, keys.stop, window=shape.window or None)[:, keys.start :]
        mask = None if visible.all() else np.where(visible, 0, -np.inf).astype(np.float32)
        blocks.append(Block(work.q[requests].astype(DTYPES[dtype]), rows.astype(DTYPES[dtype], order="C"), mask))
    return blocks


def contender_of(work: DenseWorkload, form: str, new_block_calls: Sequence[Callable[[], Call]]) -> Contender:
    """Joins the blocks' calls, each of which returns its requests' output rows in order, as fp32."""
    shape = work.shape

    def new_call(_: int) -> Call:
        calls = [new_block_call() for new_block_call in new_block_calls]
        return lambda: [call() for call in calls]

    def to_out(results: list[NDArray[np.float32]]) -> NDArray[np.float32]:
        return np.concatenate([rows.reshape(-1, shape.q_len, shape.heads, shape.latent_dim) for rows in results])

    return Contender(form, new_call, to_out)

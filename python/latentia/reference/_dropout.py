"""Dropout's mask: which attention weights a seed and an offset keep."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike

from ._attention import Array

_WORD = 2**32 - 1


def philox(counter: tuple[ArrayLike, ArrayLike, ArrayLike, ArrayLike], key: tuple[int, int]) -> Array:
    """Philox 4x32 with 10 rounds. The counter's words are broadcast together, and the result's are its last axis."""
    a, b, c, d = np.broadcast_arrays(*(np.asarray(word, np.uint64) for word in counter))
    low, high = key
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (second >> 32) ^ b ^ low, second & _WORD, (first >> 32) ^ d ^ high, first & _WORD
        low, high = (low + 0x9E3779B9) & _WORD, (high + 0xBB67AE85) & _WORD
    return np.stack([a, b, c, d], axis=-1)


def dropout_keeps(
    probability: float, seed: int, offset: int, *, request: int, heads: int, tokens: Array, positions: Array
) -> Array:
    """`[tokens, heads, positions]`: true where the weight is kept. Tokens and positions count within the request."""
    seed, offset = int(seed), int(offset)
    # Keys k, k + 1, k + 8 and k + 9 of every 16 take the four words of one draw.
    draws, draw_of_key = np.unique(positions // 16 * 4 + positions % 8 // 2, return_inverse=True)
    word_of_key = positions % 16 // 8 * 2 + positions % 2
    streams = request * heads + np.arange(heads)
    key = seed & _WORD, ((seed >> 32) + (offset >> 32)) & _WORD
    words = philox((draws, tokens[:, None, None], streams[:, None], offset & _WORD), key)
    return words[..., draw_of_key, word_of_key] >= math.floor(probability * 2**32)

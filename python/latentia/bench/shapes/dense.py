"""The shapes of cases that attend to whole requests, and those of dense MLA."""

from abc import abstractmethod
from collections import Counter
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from latentia.bench.shapes.base import CaseError, LatentShape, Shape, latent_token_bytes


class Run(NamedTuple):
    """Consecutive query tokens of one request."""

    request: int
    length: int  # the request's
    first_token: int  # counted across the batch
    own_keys: range  # each token's position

    @property
    def tokens(self) -> range:
        return range(self.first_token, self.first_token + len(self.own_keys))

    def part(self, start: int, count: int) -> "Run":
        return self._replace(first_token=self.first_token + start, own_keys=self.own_keys[start : start + count])


class DenseShape(Shape):
    """Requests whose queries are their last tokens, and see every key that the mask leaves."""

    kv_len: int
    lengths: str
    page_size: int
    kv_heads: int
    causal: bool
    window: int
    sink_tokens: int
    softcap: float

    def __post_init__(self) -> None:
        for queries, length in self.sizes():
            if length < queries:
                raise CaseError(
                    f'"q_len" is {self.q_len}, but a request has only {length} tokens, its queries included'
                )

    @property
    @abstractmethod
    def token_bytes(self) -> int:
        """What the cache holds for one position."""

    def sizes(self) -> list[tuple[int, int]]:
        """Each request's query tokens and length."""
        return [(self.q_len, length) for length in self._shares(self.kv_len)]

    def requests(self) -> list[Run]:
        runs, first_token = [], 0
        for request, (queries, length) in enumerate(self.sizes()):
            runs.append(Run(request, length, first_token, range(length - queries, length)))
            first_token += queries
        return runs

    def key_spans(self, run: Run) -> tuple[range, range]:
        """The positions that some query of the run sees: the sink tokens before the window, and the rest."""
        start = max(run.own_keys.start + 1 - self.window, 0) if self.window else 0
        return range(min(self.sink_tokens, start)), range(start, run.own_keys.stop if self.causal else run.length)

    def key_count(self, run: Run) -> int:
        return sum(map(len, self.key_spans(run)))

    def positions(self, run: Run) -> NDArray[np.int64]:
        return np.concatenate([np.arange(span.start, span.stop) for span in self.key_spans(run)])

    def key_bytes(self) -> int:
        return sum(map(self.key_count, self.requests())) * self.token_bytes

    def query_key_pairs(self) -> int:
        pairs = 0
        for (queries, length), requests in Counter(self.sizes()).items():
            seen = np.arange(length - queries, length) + 1 if self.causal else np.full(queries, length)
            pairs += requests * int((seen.clip(max=self.window + self.sink_tokens) if self.window else seen).sum())
        return pairs

    def _shares(self, mean: int) -> list[int]:
        if self.lengths == "equal":
            return [mean] * self.batch
        ranks = range(1, self.batch + 1)
        harmonic = sum(1 / rank for rank in ranks)
        return [int(self.batch * mean / rank / harmonic) for rank in ranks]


@dataclass(frozen=True, kw_only=True)
class MlaShape(DenseShape, LatentShape):
    """A causal dense MLA decode step."""

    operator = "mla"
    kv_heads = 1
    causal = True
    sink_tokens = 0
    softcap = 0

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
    cache: str = "plain"
    q_dtype: str = "same"

    def __post_init__(self) -> None:
        if self.q_dtype == "e4m3" and self.cache != "fp8":
            raise CaseError(f'"q_dtype" is "e4m3", but "cache" is "{self.cache}", not "fp8"')
        if self.cache != "plain" and self.dtype == "fp32":
            raise CaseError(f'"dtype" is "fp32", but a cache of {self.cache} needs "bf16" or "fp16"')
        super().__post_init__()

    @property
    def value_dim(self) -> int:
        return self.width if self.cache == "fp8_584" else self.latent_dim

    @property
    def token_bytes(self) -> int:
        return latent_token_bytes(self.cache, self.width, self.dtype)

    def bytes_moved(self) -> int:
        query_values = self.batch * self.q_len * self.heads * self.width
        return super().bytes_moved() - (query_values if self.q_dtype == "e4m3" else 0)


@dataclass(frozen=True, kw_only=True)
class Fp8MlaShape(MlaShape):
    cache: str = "fp8"
    q_dtype: str = "e4m3"

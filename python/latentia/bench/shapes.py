"""What each kind of case computes, and the sizes that follow. A shape's fields are the keys of its line."""

import functools
import math
from abc import ABC, abstractmethod
from collections import Counter
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

DTYPES: dict[str, np.dtype[Any]] = {
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "fp16": np.dtype(np.float16),
    "fp32": np.dtype(np.float32),
}
TOKEN_BYTES = {"bf16": 1152, "fp8_656": 656, "fp8_584": 584, "fp8_640": 640}  # by layout


class CaseError(ValueError):
    """A case file that cannot be used."""


def latent_token_bytes(cache: str, width: int, dtype: str) -> int:
    sizes = {"plain": width * DTYPES[dtype].itemsize, "fp8": width, "int8": width + 4, "int4": width // 2 + 4}
    return (sizes | TOKEN_BYTES)[cache]


class OperatorShape(ABC):
    operator: ClassVar[str]  # as `latentia.kernels` names it
    dtype: str  # of the activations and the output

    @property
    def arithmetic(self) -> str:
        """What is multiplied: a dtype, or "int8"."""
        return self.dtype

    @abstractmethod
    def bytes_moved(self) -> int: ...

    @abstractmethod
    def flops(self) -> int: ...

    def least_bytes(self) -> int:
        """The same as `bytes_moved`, but that what a call reads twice counts once."""
        return self.bytes_moved()


class Shape(OperatorShape):
    """Queries of [*token_shape, heads, width], and the keys that they attend to."""

    heads: int
    batch: int
    q_len: int

    @property
    @abstractmethod
    def width(self) -> int: ...

    @property
    @abstractmethod
    def value_dim(self) -> int: ...

    @property
    def token_shape(self) -> tuple[int, ...]:
        return self.batch, self.q_len

    @property
    def scale(self) -> float:
        """Gives unit normal inputs unit normal logits."""
        return 1 / math.sqrt(self.width)

    @abstractmethod
    def key_bytes(self) -> int: ...

    @abstractmethod
    def query_key_pairs(self) -> int: ...

    def bytes_moved(self) -> int:
        """The keys, the queries read once, and the output written once."""
        rows = math.prod(self.token_shape) * self.heads
        return self.key_bytes() + rows * (self.width + self.value_dim) * DTYPES[self.dtype].itemsize

    def flops(self) -> int:
        return 2 * self.query_key_pairs() * self.heads * (self.width + self.value_dim)


class LatentShape(Shape):
    """Every head reads one row a token: a latent part, which is also the value, and then a rotary part."""

    latent_dim: int
    rope_dim: int

    @property
    def width(self) -> int:
        return self.latent_dim + self.rope_dim

    @property
    def value_dim(self) -> int:
        return self.latent_dim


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


@dataclass(frozen=True, kw_only=True)
class AttentionShape(DenseShape):
    """Multi-head attention, in which groups of query heads share a KV head."""

    operator = "attention"

    heads: int
    kv_heads: int
    dim: int
    batch: int
    q_len: int
    kv_len: int
    dim_v: int = 0  # 0 is `dim`
    lengths: str = "equal"
    page_size: int = 0  # 0 is a cache without pages
    dtype: str = "bf16"
    kv_dtype: str = "same"
    causal: bool = True
    window: int = 0
    sink_tokens: int = 0
    sink_logits: bool = False
    softcap: float = 0
    alibi: bool = False

    def __post_init__(self) -> None:
        if self.heads % self.kv_heads:
            raise CaseError(f'"heads" is {self.heads}, but must be a multiple of "kv_heads", which is {self.kv_heads}')
        if self.window and not self.causal:
            raise CaseError(f'"causal" is false, but "window" is {self.window}, and a window ends at its query')
        if self.kv_dtype == "e4m3" and self.dtype == "fp32":
            raise CaseError('"dtype" is "fp32", but an e4m3 cache needs "bf16" or "fp16"')
        super().__post_init__()

    @property
    def width(self) -> int:
        return self.dim

    @property
    def value_dim(self) -> int:
        return self.dim_v or self.dim

    @property
    def token_shape(self) -> tuple[int, ...]:
        """The queries are packed if their number differs between requests."""
        counts = [queries for queries, _ in self.sizes()]
        return (len(counts), counts[0]) if len(set(counts)) == 1 else (sum(counts),)

    @property
    def token_bytes(self) -> int:
        value_bytes = 1 if self.kv_dtype == "e4m3" else DTYPES[self.dtype].itemsize
        return self.kv_heads * (self.width + self.value_dim) * value_bytes

    @property
    def has_sinks(self) -> bool:
        return self.sink_logits or self.sink_tokens > 0


@dataclass(frozen=True, kw_only=True)
class PrefillShape(AttentionShape):
    """Prompts, or their last chunks. Skew applies to the queries too."""

    kv_len: int = 0  # 0 is `q_len`

    def __post_init__(self) -> None:
        if 0 < self.kv_len < self.q_len:
            raise CaseError(f'"kv_len" is {self.kv_len}, but it includes the queries, and "q_len" is {self.q_len}')
        if not self._shares(self.q_len)[-1]:
            raise CaseError(f'"q_len" is {self.q_len}, which leaves the last of the skewed requests no query token')
        super().__post_init__()

    def sizes(self) -> list[tuple[int, int]]:
        return list(zip(self._shares(self.q_len), self._shares(self.kv_len or self.q_len), strict=True))


@dataclass(frozen=True, kw_only=True)
class DecodeShape(AttentionShape):
    q_len: int = 1
    page_size: int = 16


@dataclass(frozen=True, kw_only=True)
class MixedShape(DecodeShape):
    """One request in prefill, followed by `batch` that decode."""

    prefill_q_len: int
    prefill_kv_len: int = 0  # 0 is `prefill_q_len`

    def __post_init__(self) -> None:
        queries, length = self.sizes()[0]
        if length < queries:
            raise CaseError(f'"prefill_kv_len" is {length}, but it includes the queries, and there are {queries}')
        super().__post_init__()

    def sizes(self) -> list[tuple[int, int]]:
        return [(self.prefill_q_len, self.prefill_kv_len or self.prefill_q_len), *super().sizes()]


@dataclass(frozen=True, kw_only=True)
class SparseShape(LatentShape):
    """Sparse MLA: every query token has its own list of slots, and with `extra_topk` a second one in a second cache."""

    operator = "sparse_mla"
    dtype = "bf16"
    rope_dim = 64

    heads: int
    topk: int
    extra_topk: int = 0
    layout: str = "bf16"
    scales: str = "power_of_two"
    scale_block: int = 0
    page_size: int = 64
    extra_page_size: int = 64

    def __post_init__(self) -> None:
        if self.scales == "arbitrary" and self.layout not in ("fp8_656", "fp8_640"):
            raise CaseError(f'"scales" is "arbitrary", but the layout is {self.layout}, not fp8_656 or fp8_640')
        if self.scale_block and self.layout != "fp8_640":
            raise CaseError(f'"scale_block" is {self.scale_block}, but the layout is {self.layout}, not fp8_640')

    @property
    @abstractmethod
    def pool_slots(self) -> int:
        """How many slots a list chooses among."""

    @property
    def latent_dim(self) -> int:  # type: ignore[override]
        return 448 if self.layout == "fp8_584" else 512

    @property
    def value_dim(self) -> int:
        return 512  # fp8_584's rotary values count too

    @property
    def has_sink_logits(self) -> bool:
        """As in the models that use the layout."""
        return self.layout == "fp8_584"

    def key_bytes(self) -> int:
        """A token's bytes, for each time that it is selected."""
        scale_bytes = 4 * self.latent_dim // self.scale_block if self.scale_block else 0
        return self.query_key_pairs() * (TOKEN_BYTES[self.layout] + scale_bytes)

    def query_key_pairs(self) -> int:
        return self.batch * self.q_len * (self.topk + self.extra_topk)

    def least_bytes(self) -> int:
        pairs = self.query_key_pairs()
        distinct = sum(min(self.batch * self.q_len * topk, self.pool_slots) for topk in (self.topk, self.extra_topk))
        return self.bytes_moved() - self.key_bytes() // pairs * (pairs - distinct)


@dataclass(frozen=True, kw_only=True)
class SparseDecodeShape(SparseShape):
    """A batch whose requests share a pool far larger than any cache."""

    batch: int
    q_len: int = 1
    slots: int = 1 << 21

    @property
    def pool_slots(self) -> int:
        return self.slots


@dataclass(frozen=True, kw_only=True)
class SparsePrefillShape(SparseShape):
    """One request, whose many query tokens all choose among its own context."""

    batch = 1

    q_len: int
    kv_len: int

    @property
    def pool_slots(self) -> int:
        return self.kv_len


@dataclass(frozen=True, kw_only=True)
class Q8Shape(OperatorShape):
    """Tokens times Q8_0 weights. With `experts`, each token goes to `slots` different ones, chosen uniformly."""

    operator = "q8_matmul"

    rows: int
    cols: int
    tokens: int
    dtype: str = "bf16"
    activations: str = "float"
    experts: int = 0
    slots: int = 1
    own_inputs: bool = False  # each slot has one, as in a down projection

    def __post_init__(self) -> None:
        if self.cols % 32:
            raise CaseError(f'"cols" is {self.cols}, but must be a multiple of 32')
        if self.slots > max(self.experts, 1):
            raise CaseError(f'"slots" is {self.slots}, but "experts" is only {self.experts}')
        if self.own_inputs and not self.experts:
            raise CaseError('"own_inputs" is true, but there are no "experts"')

    @property
    def arithmetic(self) -> str:
        return "int8" if self.activations == "int8" else self.dtype

    @property
    def x_shape(self) -> tuple[int, ...]:
        return (self.tokens, self.slots, self.cols) if self.own_inputs else (self.tokens, self.cols)

    @property
    def out_shape(self) -> tuple[int, ...]:
        return (self.tokens, self.slots, self.rows) if self.experts else (self.tokens, self.rows)

    @functools.cached_property
    def routing(self) -> NDArray[np.int64]:
        """Expert ids `[tokens, slots]`, numbered so that those in use come first."""
        chosen = np.random.default_rng(0).random((self.tokens, self.experts)).argsort()[:, : self.slots]
        return np.unique(chosen, return_inverse=True)[1].reshape(chosen.shape)

    @property
    def matrices_read(self) -> int:
        return int(self.routing.max()) + 1 if self.experts else 1

    def bytes_moved(self) -> int:
        activations = (math.prod(self.x_shape) + math.prod(self.out_shape)) * DTYPES[self.dtype].itemsize
        return self.matrices_read * self.rows * (self.cols // 32 * 34) + activations

    def flops(self) -> int:
        return 2 * math.prod(self.out_shape) * self.cols


@dataclass(frozen=True, kw_only=True)
class DualPathShape(Shape):
    """A causal step from unabsorbed queries: `prefix` positions that the batch shares, then `kv_len` of each request.

    Its bytes are those of the latent form and its arithmetic that of the expanded one, so no division needs less.
    """

    operator = "dual_path_mla"

    heads: int
    batch: int
    kv_len: int
    q_len: int = 1
    prefix: int = 0
    page_size: int = 64
    dtype: str = "bf16"
    latent_dim: int = 512
    rope_dim: int = 64
    dim: int = 128  # of a head's keys, without the rotary values
    dim_v: int = 128

    def __post_init__(self) -> None:
        if self.kv_len < self.q_len:
            raise CaseError(f'"q_len" is {self.q_len}, but "kv_len", which includes the queries, is {self.kv_len}')

    @property
    def context(self) -> int:
        return self.prefix + self.kv_len

    @property
    def width(self) -> int:
        return self.dim + self.rope_dim

    @property
    def value_dim(self) -> int:
        return self.dim_v

    def key_bytes(self) -> int:
        keys = (self.prefix + self.batch * self.kv_len) * (self.latent_dim + self.rope_dim)
        return (keys + self.heads * self.latent_dim * (self.dim + self.dim_v)) * DTYPES[self.dtype].itemsize

    def query_key_pairs(self) -> int:
        return self.batch * sum(range(self.context - self.q_len + 1, self.context + 1))


CaseShape = MlaShape | DualPathShape | SparseShape | AttentionShape | Q8Shape

SHAPE_OF_OP: dict[str, type[CaseShape]] = {
    "mla_decode": MlaShape,
    "mla_decode_fp8": Fp8MlaShape,
    "mla_sparse_decode": SparseDecodeShape,
    "mla_sparse_prefill": SparsePrefillShape,
    "mla_shared_prefix": DualPathShape,
    "mla_dual_path": DualPathShape,
    "attention_prefill": PrefillShape,
    "attention_decode": DecodeShape,
    "attention_mixed": MixedShape,
    "q8_matmul": Q8Shape,
}

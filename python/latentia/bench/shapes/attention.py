"""The shapes of multi-head attention cases."""

from dataclasses import dataclass

from latentia.bench.shapes.base import DTYPES, CaseError
from latentia.bench.shapes.dense import DenseShape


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

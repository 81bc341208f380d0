"""The shapes of sparse MLA cases."""

from abc import abstractmethod
from dataclasses import dataclass

from latentia.bench.shapes.base import TOKEN_BYTES, CaseError, LatentShape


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

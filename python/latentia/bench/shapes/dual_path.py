"""The shape of a dual-path case."""

from dataclasses import dataclass

from latentia.bench.shapes.base import DTYPES, CaseError, Shape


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

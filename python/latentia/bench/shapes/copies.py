"""The cases that only move data: cache writes and reads, and the merge."""

from dataclasses import dataclass

from latentia.bench.shapes.base import DTYPES, OperatorShape, latent_token_bytes


@dataclass(frozen=True, kw_only=True)
class CopyShape(OperatorShape):
    tokens: int
    dtype: str = "bf16"

    def flops(self) -> int:
        return 0


@dataclass(frozen=True, kw_only=True)
class AppendShape(CopyShape):
    operator = "append"

    cache: str = "plain"
    page_size: int = 64
    latent_dim: int = 512
    rope_dim: int = 64

    def bytes_moved(self) -> int:
        width = self.latent_dim + self.rope_dim
        return self.tokens * sum(latent_token_bytes(cache, width, self.dtype) for cache in ("plain", self.cache))


@dataclass(frozen=True, kw_only=True)
class GatherShape(AppendShape):
    operator = "gather"


@dataclass(frozen=True, kw_only=True)
class AppendKvShape(CopyShape):
    operator = "append_kv"

    kv_heads: int
    dim: int
    page_size: int = 16
    kv_dtype: str = "same"

    def bytes_moved(self) -> int:
        given = DTYPES[self.dtype].itemsize
        return 2 * self.tokens * self.kv_heads * self.dim * (given + (1 if self.kv_dtype == "e4m3" else given))


@dataclass(frozen=True, kw_only=True)
class MergeShape(CopyShape):
    operator = "merge"

    heads: int
    dim: int
    parts: int = 2

    def bytes_moved(self) -> int:
        return (self.parts + 1) * self.tokens * self.heads * (self.dim * DTYPES[self.dtype].itemsize + 4)

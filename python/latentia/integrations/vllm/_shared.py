"""What the back ends have in common."""

from typing import Any, TypeAlias

import torch

import latentia as lt

# vLLM passes an absorbed query as its latent and rotary parts, or joined when it has gathered it across ranks.
LatentQuery: TypeAlias = torch.Tensor | tuple[torch.Tensor, torch.Tensor]

PLAIN_FP8 = ("fp8", "fp8_e4m3")  # vLLM's names for e4m3 codes under a scale of the layer's


def has_kernels(capability: Any) -> bool:
    """Whether this build may have kernels for a GPU of vLLM's `DeviceCapability`. It does not touch the GPU."""
    return bool(capability.to_int() >= 75 and "cuda" in lt.backends())


def refuse(backend: str, reason: str = "", **features: object) -> None:
    for name, value in features.items():
        if value is not None:
            raise NotImplementedError(f"{name} is {value!r}, which {backend} does not serve{reason}")


def is_plain_decode(tokens: int, requests: int, max_query_len: int) -> bool:
    """Whether token i is request i's, so that the kernels need not look it up. vLLM pads a batch only at its end."""
    return max_query_len == 1 and tokens == requests


class LatentLayer:
    """The side of an MLA implementation that knows the cache. vLLM's base classes set the widths."""

    kv_lora_rank: int
    qk_rope_head_dim: int
    kv_cache_dtype: str

    def do_kv_cache_update(
        self,
        kv_c_normed: torch.Tensor,
        k_pe: torch.Tensor,
        kv_cache: torch.Tensor,
        slot_mapping: torch.Tensor,
        kv_cache_dtype: str,
        k_scale: torch.Tensor,
        skip_scale: bool = False,
    ) -> None:
        """`skip_scale` only says that `k_scale` is 1."""
        if kv_cache.numel() == 0:  # vLLM profiles memory before there is a cache
            return
        slots = slot_mapping.flatten()
        tokens = len(slots)  # the rows may be padded for a graph
        self._cache(kv_cache, k_scale).append(kv_c_normed[:tokens], k_pe[:tokens].squeeze(1), slots)

    def _cache(self, pages: torch.Tensor, k_scale: torch.Tensor) -> lt.LatentCache:
        if self.kv_cache_dtype in PLAIN_FP8:
            return lt.LatentCache(pages, "fp8", k_scale, rope_dim=self.qk_rope_head_dim)
        format = "fp8_656" if pages.element_size() == 1 else None
        return lt.LatentCache(pages, format, rope_dim=self.qk_rope_head_dim)

    def _latent_and_rotary(self, q: LatentQuery) -> tuple[torch.Tensor, torch.Tensor]:
        return q if isinstance(q, tuple) else (q[..., : self.kv_lora_rank], q[..., self.kv_lora_rank :])

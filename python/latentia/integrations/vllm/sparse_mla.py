"""Sparse MLA for vLLM: `lt.sparse_mla` reads the indexer's choice, with no padding of heads and no expanded cache."""

from typing import Any, ClassVar

import torch
from vllm.model_executor.layers.attention.sparse_mla_attention import (
    SparseMLACommonImpl,
    SparseMLACommonMetadata,
    SparseMLACommonMetadataBuilder,
)
from vllm.v1.attention.backend import AttentionBackend, AttentionCGSupport, MultipleOf
from vllm.v1.attention.backends.mla.sparse_utils import align_blocks_to_rows, flat_kv_row_view

import latentia as lt
from latentia.integrations.vllm._shared import PLAIN_FP8, LatentLayer, LatentQuery, has_kernels, refuse

# Up to this many new tokens, a request stays on its lists, where vLLM might otherwise expand its context to prefill it.
_LONGEST_DECODE = 128


class LatentiaSparseMlaBuilder(SparseMLACommonMetadataBuilder):
    metadata_cls = SparseMLACommonMetadata
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._init_reorder_batch_threshold(_LONGEST_DECODE, supports_spec_as_decode=True, supports_dcp_with_varlen=True)


class LatentiaSparseMlaImpl(LatentLayer, SparseMLACommonImpl):
    can_return_lse_for_decode = True
    supports_dcp = True
    supports_pcp = False
    group_conversion_decode_only = True

    def __init__(self, **layer: Any) -> None:
        unserved = ("alibi_slopes", "sliding_window", "logits_soft_cap")
        refuse("LATENTIA_MLA_SPARSE", **{name: layer[name] for name in unserved})
        super().__init__(**layer)

    def _forward_mqa_kernel(
        self,
        q: LatentQuery,
        kv_cache: torch.Tensor,
        topk_indices: torch.Tensor,
        valid_counts: torch.Tensor,
        *,
        layer: Any,
        block_size: int,
        is_decode: bool,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """vLLM has turned positions into rows of the flat cache, and moved those that this rank holds to the front."""
        rows, _ = flat_kv_row_view(kv_cache, block_size)
        cache = self._cache(rows.unsqueeze(1), layer._k_scale)
        return lt.sparse_mla(*self._latent_and_rotary(q), cache, topk_indices, counts=valid_counts, scale=self.scale)


class LatentiaSparseMlaBackend(AttentionBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = [
        *AttentionBackend.supported_kv_cache_dtypes,
        *PLAIN_FP8,
        "fp8_ds_mla",
    ]
    supports_compute_capability = staticmethod(has_kernels)
    customize_spec = staticmethod(align_blocks_to_rows)

    @staticmethod
    def get_name() -> str:
        return "LATENTIA_MLA_SPARSE"

    @staticmethod
    def get_builder_cls() -> type[LatentiaSparseMlaBuilder]:
        return LatentiaSparseMlaBuilder

    @staticmethod
    def get_impl_cls() -> type[LatentiaSparseMlaImpl]:
        return LatentiaSparseMlaImpl

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(64)]  # the indexer's

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [512, 576]

    @classmethod
    def is_mla(cls) -> bool:
        return True

    @classmethod
    def is_sparse(cls) -> bool:
        return True

    @classmethod
    def supports_combination(
        cls, head_size: int, dtype: torch.dtype, kv_cache_dtype: str | None, *others: Any, **named: Any
    ) -> str | None:
        if kv_cache_dtype == "fp8_ds_mla" and (head_size, dtype) != (576, torch.bfloat16):
            return "fp8_ds_mla needs a bfloat16 model with 512 latent and 64 rotary values"
        return None

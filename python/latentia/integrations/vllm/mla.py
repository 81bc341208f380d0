"""Dense MLA for vLLM: `lt.mla` decodes, and vLLM's own prefill handles longer queries."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from vllm import envs
from vllm.model_executor.layers.attention.mla_attention import (
    MLACommonBackend,
    MLACommonDecodeMetadata,
    MLACommonImpl,
    MLACommonMetadataBuilder,
    QueryLenSupport,
)
from vllm.v1.attention.backend import AttentionCGSupport, MultipleOf

import latentia as lt
from latentia.integrations.vllm._shared import PLAIN_FP8, LatentLayer, LatentQuery, has_kernels, is_plain_decode, refuse


@dataclass
class DecodeMetadata(MLACommonDecodeMetadata):
    query_start_loc: torch.Tensor
    max_query_len: int


class LatentiaMlaBuilder(MLACommonMetadataBuilder):
    """It has no schedule to build or refresh: the kernels read the runner's own tensors on the device."""

    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH
    query_len_support = QueryLenSupport.VARLEN

    def _build_decode(
        self,
        block_table_tensor: torch.Tensor,
        seq_lens_device: torch.Tensor,
        max_seq_len: int,
        query_start_loc_cpu: torch.Tensor,
        query_start_loc_device: torch.Tensor,
        num_decode_tokens: int,
        max_query_len: int,
        dcp_tot_seq_lens_device: torch.Tensor | None,
    ) -> DecodeMetadata:
        return DecodeMetadata(
            block_table_tensor, seq_lens_device, dcp_tot_seq_lens_device, query_start_loc_device, max(max_query_len, 1)
        )


class LatentiaMlaImpl(LatentLayer, MLACommonImpl):
    can_return_lse_for_decode = True
    supports_dcp = True

    def __init__(self, **layer: Any) -> None:
        refuse("LATENTIA_MLA", **{name: layer[name] for name in ("alibi_slopes", "sliding_window", "logits_soft_cap")})
        super().__init__(**layer)
        self.supports_quant_query_input = False  # a 16-bit query is more exact, and saves vLLM a kernel
        self._batch_invariant = envs.VLLM_BATCH_INVARIANT

    def forward_mqa(
        self, q: LatentQuery, kv_c_and_k_pe_cache: torch.Tensor, attn_metadata: Any, layer: Any
    ) -> tuple[torch.Tensor, torch.Tensor]:
        decode: DecodeMetadata = attn_metadata.decode
        q_latent, q_rope = self._latent_and_rotary(q)
        keys = self._cache(kv_c_and_k_pe_cache, layer._k_scale), decode.block_table, decode.seq_lens
        options: dict[str, Any] = {"scale": self.scale, "batch_invariant": self._batch_invariant}
        # With context parallelism the builder sends single tokens only, whose causal mask hides nothing on any rank.
        if is_plain_decode(len(q_latent), len(decode.seq_lens), decode.max_query_len):
            out, lse = lt.mla(q_latent.unsqueeze(1), q_rope.unsqueeze(1), *keys, **options)
            return out.squeeze(1), lse.squeeze(1)
        offsets, longest = decode.query_start_loc, decode.max_query_len
        return lt.mla(q_latent, q_rope, *keys, q_offsets=offsets, max_q_len=longest, **options)


class LatentiaMlaBackend(MLACommonBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = [*MLACommonBackend.supported_kv_cache_dtypes, *PLAIN_FP8]
    supports_compute_capability = staticmethod(has_kernels)

    @staticmethod
    def get_name() -> str:
        return "LATENTIA_MLA"

    @staticmethod
    def get_builder_cls() -> type[LatentiaMlaBuilder]:
        return LatentiaMlaBuilder

    @staticmethod
    def get_impl_cls() -> type[LatentiaMlaImpl]:
        return LatentiaMlaImpl

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(16)]

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

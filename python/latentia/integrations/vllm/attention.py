"""Multi-head attention for vLLM, with sinks and windows: one call of `lt.attention` serves a whole mixed batch."""

from dataclasses import dataclass
from typing import Any, ClassVar

import torch
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.distributed.parallel_state import get_dcp_group, get_dcp_world_size_and_rank
from vllm.v1.attention.backend import (
    AttentionBackend,
    AttentionCGSupport,
    AttentionImpl,
    AttentionMetadataBuilder,
    AttentionType,
    CommonAttentionMetadata,
    MultipleOf,
)
from vllm.v1.attention.backends.utils import get_dcp_local_seq_lens
from vllm.v1.attention.ops.dcp import cp_lse_ag_out_rs, dcp_a2a_lse_reduce

import latentia as lt
from latentia.integrations.vllm._shared import PLAIN_FP8, has_kernels, is_plain_decode, refuse


@dataclass
class LatentiaMetadata:
    """The fields are named as in the metadata of vLLM's own back ends."""

    num_actual_tokens: int
    max_query_len: int
    query_start_loc: torch.Tensor
    max_seq_len: int
    seq_lens: torch.Tensor
    block_table: torch.Tensor
    slot_mapping: torch.Tensor
    local_context_lens: torch.Tensor | None  # with context parallelism: this rank's tokens from before this step


class LatentiaBuilder(AttentionMetadataBuilder):
    """It has no schedule to build or refresh: the kernels read the runner's own tensors on the device."""

    # A graph keeps the longest query of its capture, which only a uniform batch is sure not to exceed.
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: Any, device: torch.device) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        self._ranks, self._rank = get_dcp_world_size_and_rank(kv_cache_spec.dcp_sharded)
        self._interleave = vllm_config.parallel_config.cp_kv_cache_interleave_size
        # A graph needs the lengths at one address. vLLM may pad the requests to as many as it has tokens.
        requests = max(vllm_config.scheduler_config.max_num_seqs, vllm_config.scheduler_config.max_num_batched_tokens)
        self._local_context_lens = torch.zeros(requests, dtype=torch.int32, device=device)

    def build(
        self, common_prefix_len: int, common_attn_metadata: CommonAttentionMetadata, fast_build: bool = False
    ) -> LatentiaMetadata:
        batch = common_attn_metadata
        if batch.causal is not True:
            refuse("LATENTIA", causal=batch.causal)
        local_context_lens = None
        if self._ranks > 1:
            contexts = (batch.seq_lens - batch.query_start_loc.diff()).clamp_(min=0)
            local_context_lens = self._local_context_lens[: len(contexts)]
            local_context_lens.copy_(get_dcp_local_seq_lens(contexts, self._ranks, self._rank, self._interleave))
        return LatentiaMetadata(
            num_actual_tokens=batch.num_actual_tokens,
            max_query_len=max(batch.max_query_len, 1),
            query_start_loc=batch.query_start_loc,
            max_seq_len=batch.max_seq_len,
            seq_lens=batch.seq_lens,
            block_table=batch.block_table_tensor,
            slot_mapping=batch.slot_mapping,
            local_context_lens=local_context_lens,
        )


class LatentiaImpl(AttentionImpl):
    can_return_lse_for_decode = True
    supports_dcp = True

    def __init__(
        self,
        num_heads: int,
        head_size: int,
        scale: float,
        num_kv_heads: int,
        alibi_slopes: list[float] | None,
        sliding_window: int | None,
        kv_cache_dtype: str,
        logits_soft_cap: float | None = None,
        attn_type: str = AttentionType.DECODER,
        kv_sharing_target_layer_name: str | None = None,
        sinks: torch.Tensor | None = None,
    ) -> None:
        if attn_type != AttentionType.DECODER:
            refuse("LATENTIA", attn_type=attn_type)
        if self.dcp_world_size > 1:
            refuse(
                "LATENTIA",
                " with decode context parallelism",
                sliding_window=sliding_window,
                alibi_slopes=alibi_slopes,
                kv_sharing_target_layer_name=kv_sharing_target_layer_name,
            )
            is_all_to_all = get_current_vllm_config().parallel_config.dcp_comm_backend == "a2a"
            self._merge_ranks = dcp_a2a_lse_reduce if is_all_to_all else cp_lse_ag_out_rs
        self.num_heads, self.num_kv_heads, self.head_size = num_heads, num_kv_heads, head_size
        self.scale, self.kv_cache_dtype = float(scale), kv_cache_dtype
        self.kv_sharing_target_layer_name = kv_sharing_target_layer_name
        self.sliding_window = (-1, -1) if sliding_window is None else (sliding_window - 1, 0)
        self.alibi_slopes = None if alibi_slopes is None else torch.tensor(alibi_slopes, dtype=torch.float32)
        self.logits_soft_cap = logits_soft_cap or None
        self.sinks = sinks
        self._batch_invariant = envs.VLLM_BATCH_INVARIANT

    def do_kv_cache_update(
        self, layer: Any, key: torch.Tensor, value: torch.Tensor, kv_cache: torch.Tensor, slot_mapping: torch.Tensor
    ) -> None:
        if kv_cache.numel() == 0:  # vLLM profiles memory before there is a cache
            return
        tokens = len(slot_mapping)  # the rows may be padded for a graph
        pages = self._keys_and_values(kv_cache)
        lt.append_kv(key[:tokens], value[:tokens], *pages, slots=slot_mapping, **_scales(layer, kv_cache))

    def forward(
        self,
        layer: Any,
        query: torch.Tensor,
        key: torch.Tensor,
        value: torch.Tensor,
        kv_cache: torch.Tensor,
        attn_metadata: LatentiaMetadata | None,
        output: torch.Tensor,
        output_scale: torch.Tensor | None = None,
        output_block_scale: torch.Tensor | None = None,
    ) -> torch.Tensor:
        refuse("LATENTIA", output_scale=output_scale, output_block_scale=output_block_scale)
        if attn_metadata is None:  # a profiling run
            return output.zero_()
        batch, tokens = attn_metadata, attn_metadata.num_actual_tokens
        q, out, pages = query[:tokens], output[:tokens], self._keys_and_values(kv_cache)
        common = {"scale": self.scale, "softcap": self.logits_soft_cap, "batch_invariant": self._batch_invariant}
        if batch.local_context_lens is None and is_plain_decode(tokens, len(batch.seq_lens), batch.max_query_len):
            q, out = q.unsqueeze(1), out.unsqueeze(1)
        else:
            common |= {"q_offsets": batch.query_start_loc, "max_q_len": batch.max_query_len}
        paged = common | _scales(layer, kv_cache) | {"page_table": batch.block_table}
        if batch.local_context_lens is None:
            lt.attention(
                q, *pages, kv_lengths=batch.seq_lens, causal=True, window=self.sliding_window,
                alibi_slopes=self.alibi_slopes, sink_logits=self.sinks, out=out, **paged,
            )  # fmt: skip
            return output

        # Every rank attends to its share of the context for the heads of all, and receives the result of its own.
        group = get_dcp_group()
        all_heads = group.all_gather(q.contiguous(), dim=1)
        share = lt.attention(all_heads, *pages, kv_lengths=batch.local_context_lens, **paged)
        context = self._merge_ranks(*share, group, return_lse=True)
        # A head's new tokens are attended on its own rank alone, so that is where its sink counts once.
        new = lt.attention(
            q, key[:tokens], value[:tokens], kv_offsets=batch.query_start_loc, causal=True, sink_logits=self.sinks,
            **common,
        )  # fmt: skip
        lt.merge([context, new], out=out)
        return output

    def _keys_and_values(self, kv_cache: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """vLLM's cache is `[blocks, kv_heads, block_size, key and value]`, with the strides of any of its layouts."""
        pages = kv_cache.transpose(1, 2)
        return pages[..., : self.head_size], pages[..., self.head_size :]


def _scales(layer: Any, kv_cache: torch.Tensor) -> dict[str, Any]:
    return {"k_scale": layer._k_scale, "v_scale": layer._v_scale} if kv_cache.element_size() == 1 else {}


class LatentiaBackend(AttentionBackend):
    supported_kv_cache_dtypes: ClassVar[list[str]] = [*AttentionBackend.supported_kv_cache_dtypes, *PLAIN_FP8]
    forward_includes_kv_cache_update = False
    supports_compute_capability = staticmethod(has_kernels)

    @staticmethod
    def get_name() -> str:
        return "LATENTIA"

    @staticmethod
    def get_builder_cls() -> type[LatentiaBuilder]:
        return LatentiaBuilder

    @staticmethod
    def get_impl_cls() -> type[LatentiaImpl]:
        return LatentiaImpl

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[MultipleOf]:
        return [MultipleOf(16)]

    @classmethod
    def get_supported_head_sizes(cls) -> list[int]:
        return [*range(8, 257, 8)]

    @classmethod
    def supports_sink(cls) -> bool:
        return True

    @classmethod
    def supports_sliding_window(cls) -> bool:
        return True

    @classmethod
    def supports_per_head_quant_scales(cls) -> bool:
        return True

    @classmethod
    def supports_batch_invariance(cls) -> bool:
        return True

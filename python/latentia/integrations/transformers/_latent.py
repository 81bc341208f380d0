"""DeepSeek-V3-style attention straight from the cached latents, with `kv_b_proj` absorbed into queries and outputs."""

import functools
from typing import Any

import torch

import latentia as lt
from latentia.integrations.transformers._masks import NAME, KeyRanges, Mask


def keep_latents(module: Any) -> None:
    """Makes a layer hand its latents to the attention function, for as long as that is Latentia's."""
    module.expand_kv = functools.partial(_expand_for_others, module)


def _expand_for_others(module: Any, latent: torch.Tensor, rope: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    return (latent, rope) if module.config._attn_implementation == NAME else expand(module, latent, rope)


def holds_latents(module: Any) -> bool:
    return isinstance(getattr(module, "expand_kv", None), functools.partial)


def expand(module: Any, latent: torch.Tensor, rope: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    keys, values = type(module).expand_kv(module, latent, rope)
    return keys, values


def should_absorb(module: Any, queries: int, keys: int, mask: Mask) -> bool:
    """Compares a head's multiply-adds. At DeepSeek-V3's widths, expanding wins from about 170 query tokens."""
    is_list = isinstance(mask, torch.Tensor) and mask.dtype == torch.bool and mask.shape[1] == 1
    if not (isinstance(mask, KeyRanges) or is_list):
        return False
    latent, expanded = module.kv_lora_rank, module.qk_nope_head_dim + module.v_head_dim
    return bool(queries * (keys * 2 * latent + latent * expanded) < keys * (queries * expanded + latent * expanded))


def attend_absorbed(
    module: Any, q_nope: torch.Tensor, q_rope: torch.Tensor, latent: torch.Tensor, rope: torch.Tensor, mask: Any,
    **options: Any,
) -> torch.Tensor:  # fmt: skip
    """The queries and the result are [B, S, H, width], and the cached tensors [B, 1, N, width]."""
    batch, tokens, heads, key_dim = q_nope.shape
    widths = key_dim, module.v_head_dim
    weight = _weight_of(module._modules["kv_b_proj"], latent).view(heads, key_dim + widths[1], -1)
    cache = lt.LatentCache(latent.squeeze(1), rope=rope.squeeze(1))
    if isinstance(mask, KeyRanges) and mask.starts is None and mask.window is None:
        w_k, w_v = weight.mT.split_with_sizes(widths, -1)
        out, _ = lt.dual_path_mla(q_nope, q_rope, w_k, w_v, cache, mask.page_table, mask.lengths, **options)
        return out

    # dual_path_mla takes no other mask, so PyTorch does the projections.
    if q_nope.is_cpu and q_nope.dtype != torch.float32:
        # oneDNN would copy each half of the weight, which takes longer than multiplying by all of it.
        q_nope, w_k, w_v = torch.nn.functional.pad(q_nope, (0, widths[1])), weight, weight
    else:
        w_k, w_v = weight.split_with_sizes(widths, 1)
    q_latent = _multiply_by_head(q_nope, w_k)
    if isinstance(mask, KeyRanges):
        options |= {"kv_starts": mask.starts, "window": mask.window}
        out, _ = lt.mla(q_latent, q_rope, cache, mask.page_table, mask.lengths, **options)
    else:
        slots = torch.arange(batch * cache.page_size, dtype=torch.int32, device=q_nope.device).view(batch, 1, -1)
        indices = torch.where(mask[:, 0], slots, -1).expand(-1, tokens, -1)
        out, _ = lt.sparse_mla(q_latent, q_rope, cache, indices, **options)
    return _multiply_by_head(out, w_v.mT)[..., -widths[1] :]


def _multiply_by_head(rows: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """[B, S, H, m] times [H, m, n]."""
    return torch.bmm(rows.flatten(0, 1).transpose(0, 1), weights).transpose(0, 1).unflatten(0, rows.shape[:2])


def _weight_of(projection: Any, latent: torch.Tensor) -> torch.Tensor:
    if type(projection) is torch.nn.Linear:
        weight = projection._parameters.get("weight")
        if type(weight) is torch.nn.Parameter and weight.dtype == latent.dtype and weight.device == latent.device:
            return weight.detach()
    # A quantised, adapted or offloaded layer shows the matrix that it applies when it is given the identity.
    return projection(torch.eye(latent.shape[-1], dtype=latent.dtype, device=latent.device)).mT

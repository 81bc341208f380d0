"""A DeepSeek-V3-style layer's decode step in a third of the launches, as from Python the host is its limit.

It calls the layer's own projections and stores what transformers' forward would, so either may continue the other's
cache. Any step that it does not know goes to that forward.
"""

import functools
from typing import Any

import torch
from transformers import DynamicCache, StaticCache

from latentia.integrations.transformers._latent import attend_absorbed
from latentia.integrations.transformers._masks import KeyRanges, Mask
from latentia.integrations.transformers._refusals import refuse_what_is_not_served

# The layers whose forward `_decode` repeats, and the class of their norms.
_NORM_OF_LAYER = {
    "DeepseekV3Attention": "DeepseekV3RMSNorm",
    "Glm4MoeLiteAttention": "Glm4MoeLiteRMSNorm",
    "MiniCPM3Attention": "MiniCPM3RMSNorm",
}


def shorten_decode(module: Any) -> None:
    """A layer whose forward is already replaced, as accelerate's are, keeps it."""
    kind = type(module)
    if (
        kind.__name__ in _NORM_OF_LAYER
        and kind.__module__.startswith("transformers.")
        and "forward" not in vars(module)
    ):
        module.forward = functools.partial(_forward, module)


def _forward(
    module: Any, hidden_states: torch.Tensor, position_embeddings: Any, attention_mask: Mask = None, *rest: Any,
    **given: Any
) -> Any:  # fmt: skip
    if (
        not torch.compiler.is_compiling()  # a compiler does better with transformers' own operations
        and type(attention_mask) is KeyRanges  # which only Latentia's implementation gets
        and hidden_states.shape[1] == 1
        and not (module.training or torch.is_grad_enabled() or torch.is_autocast_enabled(hidden_states.device.type))
    ):
        cache = rest[0] if rest else given.get("cache", given.get("past_key_values"))
        if type(cache) in (DynamicCache, StaticCache) and position_embeddings[0].dtype == hidden_states.dtype:
            refuse_what_is_not_served(hidden_states, given | {"cache": None})
            return _decode(module, hidden_states, position_embeddings, attention_mask, cache), None
    return type(module).forward(module, hidden_states, position_embeddings, attention_mask, *rest, **given)


def _decode(
    module: Any, hidden: torch.Tensor, tables: tuple[torch.Tensor, torch.Tensor], mask: KeyRanges, cache: Any
) -> torch.Tensor:
    parts, norm_class = module._modules, _NORM_OF_LAYER[type(module).__name__]  # an attribute is far slower to find
    batch, rope_dim = hidden.shape[0], module.qk_rope_head_dim
    if module.q_lora_rank is None:
        q = parts["q_proj"](hidden)
    else:
        q = parts["q_b_proj"](_normalised(parts["q_a_layernorm"], norm_class, parts["q_a_proj"](hidden)))
    latent, rope = parts["kv_a_proj_with_mqa"](hidden).split_with_sizes((module.kv_lora_rank, rope_dim), -1)
    latent = _normalised(parts["kv_a_layernorm"], norm_class, latent)
    rotation = _rotation(module, *tables, mask, batch)
    latents, ropes = cache.update(latent.unsqueeze(1), torch.bmm(rope, rotation).unsqueeze(1), module.layer_idx)
    q_nope, q_rope = q.view(batch, 1, -1, module.qk_head_dim).split_with_sizes((module.qk_nope_head_dim, rope_dim), -1)
    q_rope = torch.bmm(q_rope.squeeze(1), rotation).unsqueeze(1)
    out = attend_absorbed(module, q_nope, q_rope, latents, ropes, mask, scale=module.scaling)
    result: torch.Tensor = parts["o_proj"](out.flatten(2))
    return result


def _normalised(norm: Any, plain_class: str, rows: torch.Tensor) -> torch.Tensor:
    """One launch in place of eight, unless the norm has been changed or is watched."""
    weight = norm._parameters.get("weight")
    is_watched = norm._forward_hooks or norm._forward_pre_hooks or "forward" in vars(norm)
    if type(norm).__name__ != plain_class or is_watched or weight is None or weight.dtype != rows.dtype:
        result: torch.Tensor = norm(rows)
        return result
    return torch.rms_norm(rows, weight.shape, weight, norm.variance_epsilon)


def _rotation(module: Any, cos: torch.Tensor, sin: torch.Tensor, mask: KeyRanges, batch: int) -> torch.Tensor:
    """RoPE as a matrix for each request. A step's first layer makes it, and leaves it with the mask for later ones."""
    layer, its_cos, matrix = mask.memo.get("rotation", (0, None, None))
    if its_cos is not cos or module.layer_idx <= layer:  # a caller may have written the next step's angles in place
        matrix = _rotation_matrix(cos, sin, batch, getattr(module.config, "rope_interleave", False))
    mask.memo["rotation"] = module.layer_idx, cos, matrix
    result: torch.Tensor = matrix
    return result


def _rotation_matrix(cos: torch.Tensor, sin: torch.Tensor, batch: int, is_interleaved: bool) -> torch.Tensor:
    """`cos` and `sin` are [B or 1, 1, width]. However pairs arrive, transformers puts their members in two halves."""
    width = cos.shape[-1]
    pairs = width // 2
    cos, sin = cos[..., :pairs], sin[..., :pairs]
    matrix = cos.new_zeros(batch, width, width)
    member_step, pair_step = (width, 2 * width) if is_interleaved else (pairs * width, width)
    entries = matrix.as_strided((batch, 2, 2, pairs), (width * width, member_step, pairs, pair_step + 1))
    entries.copy_(torch.cat([cos, sin, -sin, cos], 1).view(-1, 2, 2, pairs))
    return matrix

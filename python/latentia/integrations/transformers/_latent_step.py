"""A DeepSeek-V3-style layer's decode step in a third of the launches, as from Python the host is its limit.

It calls the layer's own projections and stores what transformers' forward would, so either may continue the other's
cache. Any step that it does not know goes to that forward.
"""

import functools
from typing import Any, TypeAlias

import torch
from torch.nn import Linear
from torch.nn.functional import linear
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
from transformers import DynamicCache, StaticCache

from latentia.integrations.transformers._latent import attend_absorbed
from latentia.integrations.transformers._masks import KeyRanges, Mask
from latentia.integrations.transformers._refusals import refuse_what_is_not_served

Tables: TypeAlias = tuple[torch.Tensor, torch.Tensor]  # RoPE's cosines and sines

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
            given.pop("cache", None)
            refuse_what_is_not_served(hidden_states, given)
            return _decode(module, hidden_states, position_embeddings, attention_mask, cache), None
    return type(module).forward(module, hidden_states, position_embeddings, attention_mask, *rest, **given)


def _decode(module: Any, hidden: torch.Tensor, tables: Tables, mask: KeyRanges, cache: Any) -> torch.Tensor:
    parts, norm_class = module._modules, _NORM_OF_LAYER[type(module).__name__]  # an attribute is far slower to find
    if module.q_lora_rank is None:
        q = _projected(parts["q_proj"], hidden)
    else:
        q = _normalised(parts["q_a_layernorm"], norm_class, _projected(parts["q_a_proj"], hidden))
        q = _projected(parts["q_b_proj"], q)
    kv = _projected(parts["kv_a_proj_with_mqa"], hidden)

    step: _Step | None = mask.memo.get("step")
    if step is None or not step.goes_on_to(module, q, kv, tables):
        step = mask.memo["step"] = _Step(module, q, kv, tables)
    step.layer = module.layer_idx
    torch.cat((kv, q), -1, out=step.joined)
    torch.bmm(step.unrotated, step.rotation, out=step.rotated)

    latent = _normalised(parts["kv_a_layernorm"], norm_class, step.latent)
    k_rope = step.k_rope.contiguous()  # or a DynamicCache would copy its whole history by a slower kernel
    latents, ropes = cache.update(latent.unsqueeze(1), k_rope, step.layer)
    out = attend_absorbed(module, step.q_nope, step.q_rope, latents, ropes, mask, scale=module.scaling, lse=step.lse)
    return _projected(parts["o_proj"], out.flatten(2))


def _is_watched(part: Any) -> bool:
    """Whether calling it may do more than its class's forward."""
    hooks = part._forward_hooks or part._forward_pre_hooks or _global_forward_hooks or _global_forward_pre_hooks
    return bool(hooks) or "forward" in part.__dict__


def _projected(projection: Any, rows: torch.Tensor) -> torch.Tensor:
    """Spares a plain `Linear` its call as a module."""
    own = projection._parameters
    if type(projection) is not Linear or _is_watched(projection) or "weight" not in own or "bias" not in own:
        result: torch.Tensor = projection(rows)
        return result
    return linear(rows, own["weight"], own["bias"])


def _normalised(norm: Any, plain_class: str, rows: torch.Tensor) -> torch.Tensor:
    """One launch in place of eight, unless the norm has been changed or is watched."""
    weight = norm._parameters.get("weight")
    if type(norm).__name__ != plain_class or _is_watched(norm) or weight is None or weight.dtype != rows.dtype:
        result: torch.Tensor = norm(rows.clone())  # a hook may keep its input, which the next layer would overwrite
        return result
    return torch.rms_norm(rows, weight.shape, weight, norm.variance_epsilon)


class _Step:
    """The buffers, views and RoPE matrices that a step's first layer makes, and leaves with the mask for later ones.

    A request's new key and its queries are joined, in rows of a head's width. The key and each head then end a row
    with their rotary values, so one product turns them all.
    """

    def __init__(self, module: Any, q: torch.Tensor, kv: torch.Tensor, tables: Tables) -> None:
        self.layer: int = module.layer_idx
        self._cos, self._shapes = tables[0], (q.shape, kv.shape)
        batch, width, rope_dim = q.shape[0], module.qk_head_dim, module.qk_rope_head_dim
        key_rows, heads = -(-kv.shape[2] // width), q.shape[2] // width
        rows = q.new_empty(batch, key_rows + heads, width)
        strides, start = (rows.stride(0), rows.stride(0), width, 1), key_rows * width - kv.shape[2]
        self.joined = rows.as_strided((batch, 1, kv.shape[2] + q.shape[2]), (*strides[:2], 1), start)
        self.latent = self.joined.narrow(2, 0, module.kv_lora_rank)
        self.q_nope = rows.as_strided((batch, 1, heads, width - rope_dim), strides, key_rows * width)
        self.unrotated = rows.as_strided((batch, 1 + heads, rope_dim), strides[1:], key_rows * width - rope_dim)
        self.rotation = _rotation_matrix(*tables, batch, getattr(module.config, "rope_interleave", False))
        self.rotated = q.new_empty(batch, 1 + heads, rope_dim)
        self.k_rope, self.q_rope = self.rotated.unsqueeze(1).split_with_sizes((1, heads), 2)
        self.lse = q.new_empty(batch, 1, heads, dtype=torch.float32)

    def goes_on_to(self, module: Any, q: torch.Tensor, kv: torch.Tensor, tables: Tables) -> bool:
        """An earlier layer starts another step, for which a caller may have written new angles in place."""
        return bool(module.layer_idx > self.layer and tables[0] is self._cos and (q.shape, kv.shape) == self._shapes)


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

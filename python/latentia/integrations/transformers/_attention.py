"""The attention function that transformers calls, and the switch that makes a model use it."""

from typing import Any, TypeVar

import torch
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

import latentia as lt
from latentia.integrations.transformers import _latent
from latentia.integrations.transformers._latent_step import shorten_decode
from latentia.integrations.transformers._masks import NAME, KeyRanges, Mask, bias_of, key_ranges, make_mask
from latentia.integrations.transformers._refusals import refuse_what_is_not_served
from latentia.integrations.transformers._sink_cache import NewTokens

Model = TypeVar("Model", bound=PreTrainedModel)


def enable(model: Model) -> Model:
    """Makes the model's attention Latentia's, and returns it. `model.set_attn_implementation` switches back."""
    kind = type(model).__name__
    if not isinstance(model, PreTrainedModel):
        raise TypeError(f"model is of type {kind}; it must be a transformers PreTrainedModel")
    if not model.is_backend_compatible():
        raise NotImplementedError(f"model is a {kind}, which does not let its attention function be replaced")
    if any(getattr(module, "indexer", None) is not None for module in model.modules()):
        raise NotImplementedError(f"model is a {kind}, whose indexer selects keys; only dense attention is served")
    model.set_attn_implementation(NAME)
    for module in model.modules():
        if hasattr(module, "expand_kv"):
            _latent.keep_latents(module)
            shorten_decode(module)
    return model


def attend(
    module: Any,
    query: torch.Tensor,
    key: torch.Tensor | NewTokens,
    value: torch.Tensor,
    attention_mask: Mask,
    scaling: float | None = None,
    **given: Any,
) -> tuple[torch.Tensor, None]:
    """Takes [B, H, S, width] tensors, and returns [B, S, H, width] and no weights."""
    refuse_what_is_not_served(query, given)
    if isinstance(key, NewTokens):
        return key.attend(query, attention_mask, scaling), None
    if torch.is_autocast_enabled(query.device.type):
        query, key, value = (tensor.to(torch.get_autocast_dtype(query.device.type)) for tensor in (query, key, value))

    mask, is_causal = attention_mask, given.get("is_causal")
    if mask is None and (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        mask = key_ranges(query.shape[0], key.shape[2], given.get("sliding_window"), query.device)
    options: dict[str, Any] = {"scale": scaling, "sink_logits": given.get("s_aux")}
    if _latent.holds_latents(module):
        if _latent.should_absorb(module, query.shape[2], key.shape[2], mask):
            q_nope, q_rope = query.transpose(1, 2).split_with_sizes((module.qk_nope_head_dim, value.shape[-1]), -1)
            return _latent.attend_absorbed(module, q_nope, q_rope, key, value, mask, **options), None
        key, value = _latent.expand(module, key, value)

    if isinstance(mask, KeyRanges):
        options |= {"causal": True, "window": mask.window, "kv_lengths": mask.lengths, "kv_starts": mask.starts}
    elif mask is not None:
        options["bias"] = bias_of(mask, query.dtype)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    return lt.attention(q, k, v, softcap=given.get("softcap"), **options)[0], None


AttentionInterface.register(NAME, attend)
AttentionMaskInterface.register(NAME, make_mask)  # without one, transformers would drop the padding mask

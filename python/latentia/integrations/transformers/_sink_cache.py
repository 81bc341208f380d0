"""StreamingLLM's cache: each request's first few tokens and its latest ones, in memory of a fixed size.

Keys are stored as the model rotated them, so a query is at its true distance from those of its window. The sinks must
seem to lie just before the window, and so to move on by one position for each token that has been dropped.
A layer's rows are the sinks as they seem to the last decoded token, the window as a ring, and the sinks as they came.
"""

import functools
import math
from typing import Any, NamedTuple

import torch
from transformers.cache_utils import Cache, CacheLayerMixin

import latentia as lt
from latentia.integrations.transformers._masks import NAME, KeyRanges, Mask, bias_of

# Every layer of these rotates channel i with channel i + pairs, which no configuration says.
MODEL_TYPES = ("gemma", "granite", "llama", "mistral", "mixtral", "olmo2", "phi3", "qwen2", "qwen3", "qwen3_moe")


class SinkCache(Cache):
    """Each token sees its request's first `sink_tokens` tokens and the `window` that end with its own."""

    def __init__(self, model: Any, window: int, sink_tokens: int = 4) -> None:
        for name, size, least in (("window", window, 1), ("sink_tokens", sink_tokens, 0)):
            if type(size) is not int or size < least:
                raise ValueError(f"{name} is {size!r}; it must be an integer of at least {least}")
        _check_model(model.config, window + sink_tokens)
        frequencies = model.base_model.rotary_emb.inv_freq.double()
        devices = [next(layer.parameters()).device for layer in model.base_model.layers]
        rings = {device: _Rings(window, sink_tokens, frequencies, devices.count(device)) for device in set(devices)}
        layers = [_SinkLayer(rings[device], devices[:index].count(device)) for index, device in enumerate(devices)]
        super().__init__(layers=layers)


def _check_model(config: Any, span: int) -> None:
    if config._attn_implementation != NAME:
        raise ValueError(f"model uses {config._attn_implementation} attention; call enable(model) first")
    if config.model_type not in MODEL_TYPES:
        raise NotImplementedError(f"model is of type {config.model_type}; SinkCache serves {', '.join(MODEL_TYPES)}")
    rope_type = config.rope_parameters["rope_type"]
    if "dynamic" in rope_type or rope_type == "longrope":
        raise NotImplementedError(
            f"model has {rope_type} RoPE, which changes with the length; SinkCache needs a fixed one"
        )
    own_window = getattr(config, "sliding_window", None)
    if own_window is not None and own_window < span:
        raise ValueError(f"window and sink_tokens add up to {span}; the model's sliding window allows {own_window}")


class _Rings:
    """The memory of the layers on one device. It is one allocation, so that one launch moves all their sinks."""

    def __init__(self, window: int, sinks: int, frequencies: torch.Tensor, layers: int) -> None:
        self.window, self.sinks, self.frequencies, self.layers = window, sinks, frequencies, layers
        self.span = sinks + window
        self.reset()

    def reset(self) -> None:
        self.memory: Any = None  # [2, layers, B, H_kv, span + sinks, width]: keys, then values
        self.seen: Any = None  # tokens, padding included. On the device, so that replaying a CUDA graph counts too
        self.step: Any = None

    def allocate(self, keys: torch.Tensor) -> None:
        batch, heads, _, width = keys.shape
        self.memory = keys.new_zeros(2, self.layers, batch, heads, self.span + self.sinks, width)
        self.seen = keys.new_zeros((), dtype=torch.int64)
        self.frequencies = self.frequencies.to(keys.device)
        pages = torch.arange(self.layers * batch, device=keys.device)[:, None]
        self._sink_slots = pages * self.span + torch.arange(self.sinks, device=keys.device)
        self._sink_requests = (pages % batch).repeat(1, self.sinks)

        # Once it is full, a request's ring repeats itself after `window` tokens. So a table holds each token's slots.
        requests, ends = pages[:batch], torch.arange(self.span + self.window, device=keys.device)
        positions = (ends - 1).expand(batch, -1)
        # The sinks are moved before any layer has a token, so a new sink is stored in both its rows.
        as_it_seems = self.slots(requests, positions, positions < self.sinks, positions)
        self._token_slots = torch.stack([self.slots_of(requests, positions, is_recent=True), as_it_seems], -1)
        self._quarter_turns = math.pi / 2 * torch.arange(1, -1, -1, device=keys.device).double().view(2, 1, 1)

    def ring_rows(self, positions: torch.Tensor) -> torch.Tensor:
        """Positions count from a request's first real token."""
        return self.sinks + (positions - self.sinks) % self.window

    def slots(
        self, requests: torch.Tensor, positions: torch.Tensor, is_kept: torch.Tensor, rows: torch.Tensor
    ) -> torch.Tensor:
        return torch.where(is_kept & (positions >= 0), requests * (self.span + self.sinks) + rows, -1)

    def slots_of(self, requests: torch.Tensor, positions: torch.Tensor, is_recent: torch.Tensor | bool) -> torch.Tensor:
        is_sink = positions < self.sinks
        rows = torch.where(is_sink, self.span + positions, self.ring_rows(positions))
        return self.slots(requests, positions, is_sink | is_recent, rows)

    def turns(self, dropped: torch.Tensor) -> torch.Tensor:
        """The cosines and sines, [2, n, pairs], that move the sinks on by `dropped[n]` positions."""
        angles = torch.addcmul(self._quarter_turns, dropped[:, None], self.frequencies)
        return torch.sin(angles, out=torch.empty_like(angles, dtype=torch.float32))

    def begin_step(self, mask: KeyRanges, tokens: int) -> None:
        ends = mask.lengths if mask.starts is None else mask.lengths - mask.starts
        self.step = self._begin_decode(ends) if tokens == 1 else _Prefill(self, mask.page_table, ends, tokens)
        self.seen.copy_(mask.lengths[0])

    def _begin_decode(self, ends: torch.Tensor) -> "_Decode":
        """Each launch here adds to the time of every step."""
        held = ends.clamp(max=self.span)
        dropped = ends - held
        if self.sinks > 0:
            rows = self.memory.flatten(1, 2).transpose(2, 3)
            cos, sin = self.turns(dropped)
            turn = {"positions": self._sink_requests, "cos": cos, "sin": sin}
            lt.append_kv(*rows[:, :, self.span :], *rows[:, :, : self.span], slots=self._sink_slots, **turn)
        phases = (held + dropped % self.window).view(-1, 1, 1).expand(-1, 1, 2)
        return _Decode(self._token_slots.gather(1, phases)[:, 0], held)


class _Decode(NamedTuple):
    """The index tensors of a step of one token."""

    slots: torch.Tensor  # [B, 2]
    held: torch.Tensor  # [B]


class _Prefill:
    """Those of a step of several."""

    def __init__(self, rings: _Rings, requests: torch.Tensor, ends: torch.Tensor, tokens: int) -> None:
        count = functools.partial(torch.arange, device=ends.device)
        positions = ends[:, None] + count(-tokens, 0)
        earlier = positions[:, :1] + count(1 - rings.window, 0)
        self.requests = requests
        self.slots = rings.slots_of(requests, positions, positions >= ends[:, None] - rings.window)
        dropped = (positions + 1 - rings.span).clamp(min=0)
        self.cos, self.sin = rings.turns(dropped.flatten()).unflatten(1, dropped.shape)
        self.earlier_rows = rings.ring_rows(earlier)
        self.window_starts = (torch.cat([earlier, positions], 1) < rings.sinks).sum(1)
        self.sink_bias = bias_of(count(rings.sinks) <= positions[:, None, :, None], torch.float32)


class _SinkLayer(CacheLayerMixin):
    is_sliding = False
    supports_early_init = False

    def __init__(self, rings: _Rings, index: int) -> None:
        super().__init__()
        self.rings, self.index = rings, index
        self.reset()

    def reset(self) -> None:
        self.rings.reset()
        self.keys: Any = None
        self.values: Any = None
        self.is_initialized, self.mask_width = False, 0

    def lazy_initialization(self, key_states: torch.Tensor, value_states: torch.Tensor) -> None:
        if self.index == 0:
            self.rings.allocate(key_states)
        self.keys, self.values = self.rings.memory[:, self.index]
        self.device, self.is_initialized = key_states.device, True

    def update(self, key_states: torch.Tensor, value_states: torch.Tensor, *_: Any, **__: Any) -> tuple[Any, None]:
        """Only the attention function learns the padding, which decides where the tokens go. So it stores them."""
        if not self.is_initialized:
            self.lazy_initialization(key_states, value_states)
        if len(key_states) != len(self.keys):
            raise ValueError(f"the batch has {len(key_states)} requests and the SinkCache {len(self.keys)}; reset it")
        return NewTokens(self, key_states.transpose(1, 2), value_states.transpose(1, 2)), None

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.mask_width + query_length, 0

    def get_seq_length(self) -> int | torch.Tensor:
        return self.rings.seen.clone() if self.is_initialized else 0

    def get_max_length(self) -> int:
        return -1  # any number of tokens may pass through

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        if self.is_initialized and self.index == 0:
            self.rings.memory.copy_(self.rings.memory[:, :, beam_idx.to(self.device)])

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove != 0:
            raise NotImplementedError("a SinkCache cannot take tokens back, as it has dropped those that they replaced")


class NewTokens(NamedTuple):
    """What a SinkCache hands to the attention function in place of keys. Its tensors are [B, S, H_kv, width]."""

    layer: _SinkLayer
    k: torch.Tensor
    v: torch.Tensor

    def attend(self, query: torch.Tensor, mask: Mask, scale: float | None) -> torch.Tensor:
        if not isinstance(mask, KeyRanges):
            raise NotImplementedError(
                "attention_mask has gaps, is not 2-D, or cannot be read while compiling or capturing; "
                "a SinkCache needs no mask, or one of left padding"
            )
        layer, tokens = self.layer, query.shape[2]
        if layer.index == 0:
            layer.rings.begin_step(mask, tokens)
        layer.mask_width += tokens
        attend = self._decode if tokens == 1 else self._prefill
        return attend(query.transpose(1, 2), layer.keys.transpose(1, 2), layer.values.transpose(1, 2), scale)

    def _decode(self, q: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float | None) -> torch.Tensor:
        step = self.layer.rings.step
        lt.append_kv(self.k.expand(-1, 2, -1, -1), self.v.expand(-1, 2, -1, -1), keys, values, slots=step.slots)
        return lt.attention(q, keys, values, kv_lengths=step.held, scale=scale)[0]

    def _prefill(self, q: torch.Tensor, keys: torch.Tensor, values: torch.Tensor, scale: float | None) -> torch.Tensor:
        """Each token sees the sinks somewhere else, so its query is turned back in place of their keys."""
        rings, step = self.layer.rings, self.layer.rings.step
        k = torch.cat([keys[step.requests, step.earlier_rows], self.k], 1)
        v = torch.cat([values[step.requests, step.earlier_rows], self.v], 1)
        lt.append_kv(self.k, self.v, keys, values, slots=step.slots)
        recent = lt.attention(q, k, v, causal=True, window=rings.window, kv_starts=step.window_starts, scale=scale)
        if rings.sinks == 0:
            return recent[0]
        turned_back = _rotated(q, step.cos[:, :, None], -step.sin[:, :, None])
        sinks = keys[:, rings.span :], values[:, rings.span :]
        return lt.merge([recent, lt.attention(turned_back, *sinks, bias=step.sink_bias, scale=scale)])[0]


def _rotated(rows: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor) -> torch.Tensor:
    pairs = cos.shape[-1]
    x, y, rest = rows[..., :pairs], rows[..., pairs : 2 * pairs], rows[..., 2 * pairs :]
    return torch.cat([x * cos - y * sin, y * cos + x * sin, rest], -1).to(rows.dtype)

"""Requests that pass through vLLM's attention layers step by step, against the reference on whole sequences."""

from vllm_worker import DEVICE, MAX_LENGTH, REQUESTS, Runner, configured  # isort: skip (it must come before vLLM)

import functools

import numpy as np
import pytest
from gpu import capture
from layers import host, normal, torch
from memory import TorchMemory
from vllm.model_executor.layers.attention.attention import Attention
from vllm.model_executor.layers.attention.mla_attention import MLAAttention
from vllm.model_executor.layers.linear import ColumnParallelLinear
from vllm.v1.attention.backends.registry import AttentionBackendEnum

from latentia import reference
from latentia.integrations import vllm as plugin

HEADS, LENGTH = 4, 160
GPT_OSS = {"model_type": "gpt_oss", "num_attention_heads": HEADS, "num_key_value_heads": 1, "head_dim": 64}
DEEPSEEK = {"model_type": "deepseek_v3", "num_attention_heads": HEADS, "num_key_value_heads": HEADS}


def own_heads():
    rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
    return slice(HEADS * rank // ranks, HEADS * (rank + 1) // ranks)


def recorded(work):
    """A function that does `work` again, with the host's choices of now: by a CUDA graph where there is a GPU."""
    if DEVICE == "cpu":
        return work
    graph, out = capture(TorchMemory(torch, DEVICE), work)
    return lambda: graph.replay() or out


def check_steps(runner, steps, forward, inputs, exact, tolerance=2**-6):
    """`inputs` and `exact` are indexed by request and position. The last step is padded, and then replayed twice."""

    def run(context, rows):
        with context():
            return forward(*rows)

    for index, new_tokens in enumerate([*steps, steps[-1], steps[-1]]):
        padding = int(index >= len(steps) - 1)
        tokens, context = runner.step(new_tokens, padding)
        padded = [torch.cat([each[tokens], torch.full_like(each[0, :padding], np.nan)]) for each in inputs]
        rows = [runner.persistent(*each) for each in enumerate(padded)]
        if index < len(steps):
            work = functools.partial(run, context, rows)
            work = recorded(work) if padding else work
        wanted = exact[tuple(map(host, tokens))][..., own_heads(), :].reshape(len(tokens[0]), -1)
        error = np.abs(host(work()[: len(wanted)].double()) - wanted).max(axis=-1) / np.abs(wanted).max(axis=-1)
        assert error.max() < tolerance, f"step {index}: {error}"


def attention_with_sinks(arguments, options, layout=None):
    """Two layers, as in gpt-oss: one with `options` and one of full attention."""
    # Context parallelism needs ranks that share a KV head. Otherwise each rank has two.
    kv_heads = 1 if "decode_context_parallel_size" in arguments else HEADS
    q, (k, v) = normal(REQUESTS, LENGTH, HEADS, 64), normal(2, REQUESTS, LENGTH, kv_heads, 64)
    if "kv_cache_dtype" in arguments:  # values that the cache holds exactly
        k, v = ((rows / scale).to(torch.float8_e4m3fn).to(q.dtype) * scale for rows, scale in ((k, 0.5), (v, 0.25)))
    sinks, own = normal(HEADS) + 3, own_heads()
    theirs = {"per_layer_sliding_window": options.get("window"), "logits_soft_cap": options.get("softcap")}
    if "alibi_slopes" in options:
        theirs["alibi_slopes"] = options["alibi_slopes"][own].tolist()
    inputs = [rows[:, :, own] if rows.shape[2] == HEADS else rows for rows in (q, k, v)]
    with configured(GPT_OSS | {"num_key_value_heads": kv_heads}, attention_backend="LATENTIA", **arguments) as config:
        config.cache_config.kv_cache_layout = layout
        with torch.device(DEVICE):
            layers = [
                Attention(
                    len(sinks[own]), 64, 0.125, inputs[1].shape[2], cache_config=config.cache_config,
                    prefix=f"layers.{index}.attn", sinks=torch.nn.Parameter(sinks[own].to(DEVICE), False), **extra,
                )
                for index, extra in enumerate([theirs, {}])
            ]  # fmt: skip
        for layer in layers:
            layer._k_scale.fill_(0.5)
            layer._v_scale.fill_(0.25)
        whole = [host(q), host(k), host(v)]
        exact = [reference.attention(*whole, causal=True, sink_logits=host(sinks), **each)[0] for each in (options, {})]

        def forward(*rows):
            return torch.cat([layer(*rows) for layer in layers], dim=1)

        steps = [[19, 1], [1, 3, 2], [1, 1, 1]]
        check_steps(Runner(config), steps, forward, inputs, np.stack(exact, axis=2))


def latent_attention(arguments, steps, top_k=0):
    own, is_sparse = own_heads(), top_k > 0
    q, latent, rope = (
        normal(REQUESTS, LENGTH, HEADS, 192),
        normal(REQUESTS, LENGTH, 512),
        normal(REQUESTS, LENGTH, 1, 64),
    )
    if "kv_cache_dtype" in arguments:  # values that the cache holds exactly
        latent, rope = ((2 * rows).to(torch.float8_e4m3fn).to(q.dtype) / 2 for rows in (latent, rope))
    weight = normal(HEADS, 256, 512) / 16
    k, v = torch.einsum("bnl,hdl->bnhd", latent.double(), weight.double()).split(128, dim=-1)
    k = torch.cat([k, rope.double().expand(-1, -1, HEADS, -1)], dim=-1)
    # Random scores stand in for the indexer's. A token with too few keys before it pads its list with -1.
    scores, chosen = torch.rand(REQUESTS, LENGTH, MAX_LENGTH).add(1).tril().topk(top_k)
    bias = torch.full((REQUESTS, LENGTH, MAX_LENGTH), -np.inf).scatter(2, chosen, 0)[:, None, :, :LENGTH]
    exact, _ = reference.attention(
        host(q), host(k), host(v), scale=0.1, causal=True, bias=host(bias) if is_sparse else None
    )

    model = DEEPSEEK | {"index_topk": top_k} if is_sparse else DEEPSEEK
    backend = "LATENTIA_MLA_SPARSE" if is_sparse else "LATENTIA_MLA"
    with configured(model, attention_backend=backend, block_size=64, **arguments) as config:
        with torch.device(DEVICE):
            up = ColumnParallelLinear(512, HEADS * 256, bias=False, prefix="layers.0.kv_b_proj")
            up.weight.copy_(weight[own].flatten(0, 1))
            lists = torch.empty(MAX_LENGTH, top_k, dtype=torch.int32) if is_sparse else None
            layer = MLAAttention(
                len(weight[own]), 0.1, 128, 64, 128, None, 512, up, cache_config=config.cache_config,
                prefix="layers.0.attn", use_sparse=is_sparse, topk_indices_buffer=lists,
            )  # fmt: skip
            layer.process_weights_after_loading()
            layer._k_scale.fill_(0.5)

        def forward(q, latent, rope, indices):
            if is_sparse:
                lists[: len(q)] = indices.nan_to_num(-1)
            return layer(q, latent, rope, output_shape=(len(q), layer.num_heads * 128))

        inputs = q[:, :, own], latent, rope, chosen.where(scores > 0, -1).float()
        check_steps(Runner(config), steps, forward, inputs, exact, tolerance=2**-5)


def refused(arguments, backend, options, message):
    refusal = pytest.raises((ValueError, NotImplementedError), match=message)
    with configured(GPT_OSS, attention_backend=backend, **arguments) as config, refusal:
        Attention(**{"num_heads": 2, "head_size": 64, "scale": 1.0} | options, cache_config=config.cache_config)


def registered_again(arguments):
    with configured(GPT_OSS, **arguments):  # vLLM has then found the entry point
        classes = [AttentionBackendEnum[name].get_class() for name in plugin.BACKENDS]
    plugin.register()
    assert [AttentionBackendEnum[each.get_name()].get_class() for each in classes] == classes

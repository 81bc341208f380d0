"""Times each integration against the direct calls that do its work, under CUDA graph replay. It needs a GPU.

usage: python -m benchmarks.layers LAYER [LAYER ...]
"""

import argparse
import functools
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any, TypeAlias

import torch

import latentia as lt
from latentia.bench.machines import Call, Gpu

Pair: TypeAlias = tuple[Call, Call]  # the direct calls and the layer, on one set of buffers
Cases: TypeAlias = Iterator[tuple[str, Callable[[], Pair]]]

PAGE, TOP_K, SCALE, TURNS = 64, 2048, 0.07, 5
COLD_BYTES, MOST_SETS = 256 << 20, 32

# Untyped, as mypy cannot count the tensors that a starred tensor stands for.
partial: Any = functools.partial


def normal(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16)


def filled(batch: int, value: int) -> torch.Tensor:
    return torch.full((batch,), value, dtype=torch.int32)


def shuffled_table(batch: int, keys: int) -> torch.Tensor:
    return torch.randperm(batch * keys // PAGE, dtype=torch.int32).view(batch, -1)


def dense_mla(batch: int, keys: int, heads: int) -> tuple[torch.Tensor, torch.Tensor, Any]:
    """The joined query, the pages, and `lt.mla` with all its arguments."""
    q, pages = normal(batch, 1, heads, 576), normal(batch * keys // PAGE, PAGE, 576)
    keys_of_requests = lt.LatentCache(pages), shuffled_table(batch, keys), filled(batch, keys)
    return q, pages, partial(lt.mla, *q.split([512, 64], -1), *keys_of_requests, scale=SCALE)


def packed_fp8_cache(slots: int) -> lt.LatentCache:
    cache = lt.LatentCache.empty(slots // PAGE, PAGE, "fp8_656", like=torch.empty(0))
    cache.append(normal(slots, 512), normal(slots, 64), torch.arange(slots))
    return cache


def flash_mla_cases() -> Cases:
    from latentia.compat import flash_mla

    decode = partial(flash_mla.flash_mla_with_kvcache, head_dim_v=512, softmax_scale=SCALE)
    decode = partial(decode, tile_scheduler_metadata=flash_mla.get_mla_metadata()[0])

    def dense(batch: int, heads: int) -> Pair:
        q, pages, direct = dense_mla(batch, 4096, heads)
        return direct, partial(decode, q, pages.unsqueeze(2), *direct.args[3:], causal=True)

    def dense_fp8(batch: int, heads: int) -> Pair:
        q, pages, plain = dense_mla(batch, 4096, heads)
        q, pages, one = q.to(torch.float8_e4m3fn), pages.to(torch.float8_e4m3fn), torch.ones(1)
        keys = lt.LatentCache(pages, scale=one), *plain.args[3:]
        direct = partial(lt.mla, *q.split([512, 64], -1), *keys, scale=SCALE, q_scale=one)
        return direct, partial(decode, q, pages.unsqueeze(2), *keys[1:], causal=True, descale_q=one, descale_k=one)

    def sparse(batch: int, heads: int) -> Pair:
        q, cache = normal(batch, 1, heads, 576), packed_fp8_cache(batch * TOP_K)
        indices = torch.randperm(batch * TOP_K, dtype=torch.int32).view(batch, 1, TOP_K)
        layer = partial(decode, q, cache.data.unsqueeze(2), None, None, is_fp8_kvcache=True, indices=indices)
        return partial(lt.sparse_mla, *q.split([512, 64], -1), cache, indices, scale=SCALE), layer

    def prefill() -> Pair:
        q, kv = normal(1024, 128, 576), normal(8192, 1, 576)
        indices = torch.randint(len(kv), (1024, 1, TOP_K), dtype=torch.int32)
        inputs = *q.split([512, 64], -1), lt.LatentCache(kv), indices[:, 0]
        direct = partial(lt.sparse_mla, *inputs, scale=SCALE, max_logits=torch.empty(1024, 128))
        return direct, partial(flash_mla.flash_mla_sparse_fwd, q, kv, indices, SCALE)

    for batch, heads in (1, 16), (64, 128):
        yield f"Dense decode, {batch} x 4096 keys, {heads} heads", partial(dense, batch, heads)
        yield f"Dense decode in e4m3, {batch} x 4096 keys, {heads} heads", partial(dense_fp8, batch, heads)
        yield f"Sparse decode on fp8_656, {batch} x top {TOP_K}, {heads} heads", partial(sparse, batch, heads)
    yield f"Sparse prefill, 1024 x top {TOP_K}, 128 heads", prefill


def flash_attn_cases() -> Cases:
    from latentia.compat import flash_attn

    def batched() -> Pair:
        inputs = normal(2, 2048, 32, 128), *normal(2, 2, 2048, 8, 128)
        return partial(lt.attention, *inputs, causal=True), partial(flash_attn.flash_attn_func, *inputs, causal=True)

    def packed() -> Pair:
        inputs = normal(4096, 32, 128), *normal(2, 4096, 8, 128)
        offsets = torch.tensor([0, 1024, 4096], dtype=torch.int32)
        direct = partial(lt.attention, *inputs, causal=True, q_offsets=offsets, kv_offsets=offsets, max_q_len=3072)
        return direct, partial(flash_attn.flash_attn_varlen_func, *inputs, offsets, offsets, 3072, 3072, causal=True)

    def decode(batch: int, appends: bool) -> Pair:
        q, (keys, values) = normal(batch, 1, 32, 128), normal(2, batch, 4096, 8, 128)
        k, v = normal(2, batch, 1, 8, 128) if appends else (None, None)
        lengths, cached = filled(batch, 4096), filled(batch, 4096 - appends)

        def direct() -> None:
            if appends:
                lt.append_kv(k, v, keys, values, kv_lengths=lengths)
            lt.attention(q, keys, values, kv_lengths=lengths)

        return direct, partial(flash_attn.flash_attn_with_kvcache, q, keys, values, k, v, cache_seqlens=cached)

    yield "flash_attn_func, 2 x 2048, causal", batched
    yield "flash_attn_varlen_func, 1024 and 3072, causal", packed
    yield "flash_attn_with_kvcache, 1 x 4096", partial(decode, 1, False)
    for batch in 1, 32:
        yield f"flash_attn_with_kvcache with k and v, {batch} x 4096", partial(decode, batch, True)


def transformers_cases() -> Cases:
    from transformers import AttentionInterface, AutoConfig, AutoModel
    from transformers.masking_utils import AttentionMaskInterface

    from latentia.integrations.transformers import SinkCache, enable

    attend, make_mask = AttentionInterface()["latentia"], AttentionMaskInterface()["latentia"]

    def narrow_model(model_type: str, layers: int, **sizes: int) -> Any:
        """Only its attention has full width."""
        sizes |= {"hidden_size": 128, "intermediate_size": 8, "vocab_size": 8, "num_hidden_layers": layers}
        config = AutoConfig.for_model(model_type, bos_token_id=None, eos_token_id=None, **sizes)
        return enable(AutoModel.from_config(config, dtype=torch.bfloat16).eval())

    def mask_of(batch: int, keys: int) -> Any:
        return make_mask(batch, 1, keys, keys - 1, config=None, device=torch.get_default_device())

    deepseek = narrow_model("deepseek_v3", 1, q_lora_rank=8).layers[0].self_attn
    llama = narrow_model("llama", 32, num_attention_heads=32, num_key_value_heads=8, head_dim=128)

    def latent(batch: int) -> Pair:
        q, mask = normal(batch, 1, 128, 192), mask_of(batch, 8192)
        latents, ropes = normal(batch, 1, 8192, 512), normal(batch, 1, 8192, 64)
        weights = deepseek.kv_b_proj.weight.detach().view(128, 256, 512).mT.split(128, -1)
        keys = lt.LatentCache(latents[:, 0], rope=ropes[:, 0]), mask.page_table, mask.lengths
        direct = partial(lt.dual_path_mla, *q.split([128, 64], -1), *weights, *keys, scale=SCALE)
        return direct, partial(attend, deepseek, q.transpose(1, 2), latents, ropes, mask, SCALE)

    def with_sinks(batch: int) -> Pair:
        inputs = normal(batch, 64, 1, 64), *normal(2, batch, 8, 8192, 64)
        sinks, mask = normal(64), mask_of(batch, 8192)
        by_token = [tensor.transpose(1, 2) for tensor in inputs]
        direct = partial(lt.attention, *by_token, kv_lengths=mask.lengths, sink_logits=sinks)
        return direct, partial(attend, None, *inputs, mask, s_aux=sinks)

    def streaming(batch: int) -> Pair:
        cache, mask, held = SinkCache(llama, window=4092), mask_of(batch, 10_000), filled(batch, 4096)
        q, new = normal(batch, 32, 1, 128), normal(2, batch, 8, 1, 128)
        for layer in cache.layers:
            layer.lazy_initialization(*new)
            layer.keys.normal_()
            layer.values.normal_()
        k, v = new.transpose(2, 3)

        def direct() -> None:
            for layer in cache.layers:
                rows = layer.keys.transpose(1, 2), layer.values.transpose(1, 2)
                lt.append_kv(k, v, *rows, kv_lengths=held)
                lt.attention(q.transpose(1, 2), *rows, kv_lengths=held)

        return direct, lambda: [attend(None, q, *layer.update(*new), mask) for layer in cache.layers]

    for batch in 1, 8:
        yield f"DeepSeek-V3, {batch} x 8192", partial(latent, batch)
        yield f"gpt-oss, {batch} x 8192", partial(with_sinks, batch)
        yield f"SinkCache, a step of 32 layers, {batch} x 4096", partial(streaming, batch)


def vllm_cases() -> Cases:
    from latentia.integrations.vllm import attention, mla, sparse_mla

    layer = SimpleNamespace(_k_scale=None)

    def implementation(kind: type, **fields: Any) -> Any:
        """Its constructor would need an engine's configuration."""
        made: Any = object.__new__(kind)
        vars(made).update(scale=SCALE, kv_lora_rank=512, qk_rope_head_dim=64, _batch_invariant=False, **fields)
        return made

    def with_sinks(batch: int, heads: int) -> Pair:
        q, sinks, pages = normal(batch, heads, 64), normal(heads), normal(batch * 4096 // PAGE, heads // 8, PAGE, 128)
        table, lengths, offsets = shuffled_table(batch, 4096), filled(batch, 4096), torch.arange(batch + 1).int()
        options = {"page_table": table, "kv_lengths": lengths, "sink_logits": sinks, "scale": SCALE}
        direct = partial(lt.attention, q.unsqueeze(1), *pages.transpose(1, 2).split(64, -1), **options)
        logits = {"sinks": sinks, "sliding_window": (-1, -1), "logits_soft_cap": None, "alibi_slopes": None}
        forward = implementation(attention.LatentiaImpl, head_size=64, **logits).forward
        metadata = attention.LatentiaMetadata(batch, 1, offsets, 4096, lengths, table, None, None)
        return direct, partial(forward, layer, q, None, None, pages, metadata, torch.empty_like(q))

    def dense(batch: int, heads: int) -> Pair:
        q, pages, direct = dense_mla(batch, 4096, heads)
        decode = mla.DecodeMetadata(*direct.args[3:], None, torch.arange(batch + 1).int(), 1)
        forward = implementation(mla.LatentiaMlaImpl, kv_cache_dtype="auto").forward_mqa
        return direct, partial(forward, q[:, 0], pages, SimpleNamespace(decode=decode), layer)

    def sparse(batch: int, heads: int) -> Pair:
        q, cache, counts = normal(batch, heads, 576), packed_fp8_cache(batch * TOP_K), filled(batch, TOP_K)
        indices = torch.randperm(batch * TOP_K, dtype=torch.int32).view(batch, TOP_K)
        direct = partial(lt.sparse_mla, *q.split([512, 64], -1), cache, indices, counts=counts, scale=SCALE)
        forward = implementation(sparse_mla.LatentiaSparseMlaImpl, kv_cache_dtype="fp8_ds_mla")._forward_mqa_kernel
        return direct, partial(forward, q, cache.data, indices, counts, layer=layer, block_size=PAGE, is_decode=True)

    for name, make, most_heads in ("", with_sinks, 64), ("_MLA", dense, 128), ("_MLA_SPARSE", sparse, 128):
        for batch, heads in (4, most_heads // 8), (64, most_heads):
            yield f"LATENTIA{name}, {batch} requests, {heads} heads", partial(make, batch, heads)


def distributed_cases() -> Cases:
    from latentia import distributed

    def sharded(batch: int, keys: int, heads: int) -> Pair:
        direct = dense_mla(batch, keys, heads)[2]
        return direct, partial(distributed.mla, *direct.args, scale=SCALE)

    with tempfile.TemporaryDirectory() as folder:
        torch.distributed.init_process_group("nccl", (Path(folder) / "store").as_uri(), world_size=1, rank=0)
        for batch, keys, heads in (1, 32768, 16), (1, 131072, 128), (8, 65536, 128):
            yield f"distributed.mla, {batch} x {keys} keys, {heads} heads", partial(sharded, batch, keys, heads)
        torch.distributed.destroy_process_group()


LAYERS = {
    "flash_mla": flash_mla_cases,
    "flash_attn": flash_attn_cases,
    "transformers": transformers_cases,
    "vllm": vllm_cases,
    "distributed": distributed_cases,
}


def microseconds(gpu: Gpu, make_pair: Callable[[], Pair]) -> list[float]:
    """The two take turns, on enough buffer sets that L2 is cold."""
    start = torch.cuda.memory_allocated()
    pairs = [make_pair()]
    while torch.cuda.memory_allocated() - start < COLD_BYTES and len(pairs) < MOST_SETS:
        pairs.append(make_pair())
    for call in pairs[0]:
        call()  # loads its kernels before the capture
    repeats = max(1, 4 // len(pairs))
    graphs = [gpu.prepare(calls * repeats) for calls in zip(*pairs, strict=True)]
    # Each goes first once, and the least counts, as throttling or another process may always hit the later one.
    samples = gpu.time_round(graphs * TURNS) + gpu.time_round(graphs[::-1] * TURNS)[::-1]
    return [min(samples[0::2]), min(samples[1::2])]


def report(gpu: Gpu, cases: Cases) -> None:
    with torch.no_grad(), torch.device("cuda"):
        for name, make_pair in cases:
            direct, layer = microseconds(gpu, make_pair)
            print(f"| {name} | {direct:.1f} | {layer:.1f} | {layer / direct - 1:.1%} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("layers", nargs="+", choices=LAYERS)
    layers = parser.parse_args().layers
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    gpu = Gpu(torch.cuda.get_device_name(), 0)
    print(f"{gpu.name}\n| Call | Direct, us | Layer, us | Added |\n|---|---|---|---|")
    for layer in layers:
        report(gpu, LAYERS[layer]())


if __name__ == "__main__":
    main()

"""Times a decode step of full-width attention layers in transformers, before and after `enable`. It needs a GPU.

The weights and the cached history are random. The step's mask and rotary tables are made once, outside the timing.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from transformers import AutoConfig, AutoModel, DynamicCache
from transformers.masking_utils import create_masks_for_generate

from latentia.integrations.transformers import enable

LAYERS = 4
# Each configuration's default attention is its largest model's. The rest is shrunk, and is not run.
SHRUNK = {
    "num_hidden_layers": LAYERS,
    "vocab_size": 8,
    "intermediate_size": 8,
    "bos_token_id": None,
    "eos_token_id": None,
}
MODELS = {"deepseek_v3": {"first_k_dense_replace": LAYERS}, "gpt_oss": {"num_local_experts": 4}}


def random_history(config: Any, batch: int, context: int) -> DynamicCache:
    if hasattr(config, "kv_lora_rank"):
        heads, widths = 1, (config.kv_lora_rank, config.qk_rope_head_dim)
    else:
        heads, widths = config.num_key_value_heads, (config.head_dim, config.head_dim)
    cache = DynamicCache(config=config)
    for layer in cache.layers:
        layer.update(*(torch.randn(batch, heads, context - 1, width, dtype=torch.bfloat16) for width in widths))
    return cache


def decode_step(model: Any, history: DynamicCache, hidden: torch.Tensor) -> Callable[[], torch.Tensor]:
    rotary = model.rotary_emb(hidden, torch.full((len(hidden), 1), history.get_seq_length()))
    masks = create_masks_for_generate(model.config, hidden, None, history)
    layer_masks = [masks[kind] for kind in model.config.layer_types] if isinstance(masks, dict) else [masks] * LAYERS
    cache = copy.copy(history)
    cache.layers = [copy.copy(layer) for layer in history.layers]
    layers = [(layer.self_attn, mask) for layer, mask in zip(model.layers, layer_masks, strict=True)]

    def step() -> torch.Tensor:
        for (attention, mask), used, first in zip(layers, cache.layers, history.layers, strict=True):
            vars(used).update(vars(first))  # so that every step has the same context
            out, _ = attention(hidden, rotary, mask, cache)
        return out

    return step


def microseconds_a_layer(step: Callable[[], Any]) -> float:
    """All the timing is here. The first quarter of the steps warms up."""
    samples: list[float] = []
    while len(samples) < 12 or sum(samples) < 0.1:
        torch.cuda.synchronize()
        start = time.perf_counter()
        step()
        torch.cuda.synchronize()
        samples.append(time.perf_counter() - start)
    return 1e6 * statistics.median(samples[len(samples) // 4 :]) / LAYERS


def measure(step: Callable[[], torch.Tensor]) -> tuple[float, float]:
    """From Python, and replayed as a CUDA graph."""
    eager = microseconds_a_layer(step)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        step()
    return eager, microseconds_a_layer(graph.replay)


@torch.no_grad()
def compare(model_type: str, batches: list[int], context: int) -> None:
    config = AutoConfig.for_model(model_type, **SHRUNK, **MODELS[model_type])
    with torch.device("cuda"):
        model = AutoModel.from_config(config, dtype=torch.bfloat16).eval()
    stock = model.config._attn_implementation
    for batch in batches:
        with torch.device("cuda"):
            inputs = random_history(config, batch, context), torch.randn(batch, 1, config.hidden_size).bfloat16()
        results, times = [], []
        for switch in (lambda: model.set_attn_implementation(stock), lambda: enable(model)):
            switch()
            with torch.device("cuda"):
                step = decode_step(model, *inputs)
            results.append(step().float())
            times.append(measure(step))
        cells = [f"{before:7.0f} {after:6.0f} {before / after:5.1f}x" for before, after in zip(*times, strict=True)]
        difference = (results[1] - results[0]).norm() / results[0].norm()
        print(f"{model_type:12} {stock:6} {batch:5} | {' | '.join(cells)} | {difference:.1%}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--context", type=int, default=8192)
    parser.add_argument("--batches", type=int, nargs="+", default=[1, 8])
    options = parser.parse_args()
    if not torch.cuda.is_available():
        parser.error("PyTorch finds no GPU")
    print(f"{torch.cuda.get_device_name()}, bf16, context {options.context}; us a layer, stock and then Latentia")
    print(f"{'model':12} {'stock':6} {'batch':5} | {'from Python':21} | {'in a CUDA graph':21} | outputs differ by")
    for model_type in MODELS:
        compare(model_type, options.batches, options.context)


if __name__ == "__main__":
    main()

"""One gpt-oss-shaped attention layer with a sliding window and sink logits: prefill, then decode over a paged cache."""

from typing import Any

import numpy as np
from arrays import bf16, device, normal, rng, to_device, to_host

import latentia as lt
from latentia import reference

HEADS, KV_HEADS, HEAD_DIM, WINDOW = 64, 8, 64, 128
PROMPT_LENGTHS = [300, 17, 130]
PAGE_SIZE, PAGES_PER_REQUEST = 16, 20
STEPS = 3


def main() -> None:
    batch, pages = len(PROMPT_LENGTHS), len(PROMPT_LENGTHS) * PAGES_PER_REQUEST
    sink_logits = bf16(normal(HEADS))
    page_table = to_device(rng.permutation(pages).astype(np.int32).reshape(batch, PAGES_PER_REQUEST))
    # Rows that have not been appended may hold anything.
    k_cache, v_cache = (bf16(normal(pages, PAGE_SIZE, KV_HEADS, HEAD_DIM) * np.nan) for _ in range(2))
    # A model's own scaling of RoPE, such as YaRN, goes into these tables.
    angles = np.arange(PAGE_SIZE * PAGES_PER_REQUEST)[:, None] * 150_000 ** -np.linspace(0, 1, HEAD_DIM // 2, False)
    cos, sin = np.cos(angles, dtype=np.float32), np.sin(angles, dtype=np.float32)
    tables = {"cos": to_device(cos), "sin": to_device(sin)}

    def layer(label: str, positions: Any, lengths: Any, max_q_len: int | None = None, **packing: Any) -> None:
        """`positions` has an entry for each new token, and `lengths` count those tokens too."""
        qkv = bf16(normal(*positions.shape, HEADS + 2 * KV_HEADS, HEAD_DIM))  # the output of one fused projection
        q, k, v = qkv[..., :HEADS, :], qkv[..., HEADS:-KV_HEADS, :], qkv[..., -KV_HEADS:, :]
        requests = {"page_table": page_table, "kv_lengths": to_device(lengths)} | packing

        # append_kv rotates the keys as it stores them. The queries are the model's to rotate.
        lt.append_kv(k, v, k_cache, v_cache, **requests, **tables)
        q = bf16(to_device(reference.rotate(to_host(q), cos[positions][..., None, :], sin[positions][..., None, :])))
        tensors = {"q": q, "k": k_cache, "v": v_cache, "sink_logits": sink_logits} | requests
        mask = {"causal": True, "window": WINDOW}
        out, lse = lt.attention(**tensors, **mask, max_q_len=max_q_len)

        expected = reference.expect_attention(**{name: to_host(tensor) for name, tensor in tensors.items()}, **mask)
        kernel = lt.plan_attention(**tensors, **mask, max_q_len=max_q_len).kernel
        print(f"{label}, kernel {kernel}: against float64, {expected.check(to_host(out), to_host(lse))}")

    print(f"{HEADS} heads on {KV_HEADS}, prompts of {PROMPT_LENGTHS} tokens, on {device.name}")
    lengths = np.array(PROMPT_LENGTHS, np.int32)
    prompt_positions = np.concatenate([np.arange(length) for length in lengths])
    layer("prefill", prompt_positions, lengths, max(PROMPT_LENGTHS), q_offsets=to_device(np.cumsum([0, *lengths])))
    for step in range(1, STEPS + 1):
        layer(f"step {step}", lengths[:, None] + step - 1, lengths + step)


if __name__ == "__main__":
    main()

"""Decodes a few tokens of one DeepSeek-V3-shaped attention layer over a paged cache, with random weights and inputs."""

import time
from typing import Any

import numpy as np
from arrays import bf16, device, normal, rng, synchronize, to_device, to_host

import latentia as lt
from latentia import reference

HEADS, HEAD_DIM, LATENT_DIM, ROPE_DIM = 128, 128, 512, 64
SCALE = 0.135234  # the model's: 192 ** -0.5 for its unabsorbed heads, times its YaRN factor
PROMPT_LENGTHS = [4000, 1500, 700, 64]
PAGE_SIZE, PAGES_PER_REQUEST = 64, 64
STEPS, TIMED_CALLS = 4, 20


def main() -> None:
    batch = len(PROMPT_LENGTHS)
    w_key = normal(HEADS, HEAD_DIM, LATENT_DIM) * LATENT_DIM**-0.5
    w_value = normal(HEADS, LATENT_DIM, HEAD_DIM) * LATENT_DIM**-0.5

    # The cache holds one 512 + 64 row per token, which all heads share. A request's pages can be anywhere in it.
    cache = lt.LatentCache.empty(batch * PAGES_PER_REQUEST, PAGE_SIZE, like=bf16(normal(1)))
    page_table = rng.permutation(cache.pages).astype(np.int32).reshape(batch, PAGES_PER_REQUEST)

    def append(requests: Any, positions: Any) -> None:
        slots = page_table[requests, positions // PAGE_SIZE] * PAGE_SIZE + positions % PAGE_SIZE
        cache.append(bf16(normal(len(slots), LATENT_DIM)), bf16(normal(len(slots), ROPE_DIM)), to_device(slots))

    for request, length in enumerate(PROMPT_LENGTHS):
        append(request, np.arange(length))
    lengths = np.array(PROMPT_LENGTHS, np.int32)

    print(f"{HEADS} heads, prompts of {PROMPT_LENGTHS} tokens, on {device.name}")
    for step in range(1, STEPS + 1):
        append(np.arange(batch), lengths)
        lengths = lengths + 1  # a length counts the query's own token

        # Absorbing the key projection into the query lets every head attend to the cache as it is stored.
        q_latent = bf16(normal(HEADS, batch, HEAD_DIM) @ w_key).swapaxes(0, 1)[:, None]  # [batch, 1, heads, 512]
        q_rope = bf16(normal(batch, 1, HEADS, ROPE_DIM))
        arguments = q_latent, q_rope, cache, to_device(page_table), to_device(lengths)
        out, lse = lt.mla(*arguments, scale=SCALE)
        values = out[:, 0].swapaxes(0, 1) @ bf16(w_value)  # [heads, batch, 128], for the layer's output projection

        rows = cache.data[..., :LATENT_DIM], cache.data[..., LATENT_DIM:]
        *inputs, result = map(to_host, (q_latent, q_rope, *rows, out))
        comparison = reference.expect_mla(*inputs, page_table, lengths, scale=SCALE).check(result, to_host(lse))
        print(f"step {step}: values {tuple(values.shape)}; against float64, {comparison}")

    start = time.perf_counter()
    for _ in range(TIMED_CALLS):
        lt.mla(*arguments, scale=SCALE, out=out, lse=lse)
    synchronize()
    seconds = (time.perf_counter() - start) / TIMED_CALLS
    flops = 2 * HEADS * int(lengths.sum()) * (2 * LATENT_DIM + ROPE_DIM)
    kernel = lt.plan_mla(*arguments, scale=SCALE).kernel
    print(f"kernel {kernel}: {seconds * 1e6:.0f} us per eager call, {flops / seconds / 1e9:.0f} GFLOPS")


if __name__ == "__main__":
    main()

"""Attends to top-k lists over an FP8 cache, as one of DeepSeek-V3.2's 8 tensor-parallel ranks, with random inputs."""

import numpy as np
from arrays import bf16, device, normal, rng, to_device, to_host

import latentia as lt
from latentia import reference

HEADS, LATENT_DIM, ROPE_DIM = 16, 512, 64
SCALE = 0.135234  # the model's
LENGTHS = [6000, 2500, 300]
TOP_K, PAGES, PAGE_SIZE = 2048, 256, 64


def main() -> None:
    batch, tokens = len(LENGTHS), sum(LENGTHS)
    q_latent, q_rope = bf16(normal(batch, 1, HEADS, LATENT_DIM)), bf16(normal(batch, 1, HEADS, ROPE_DIM))

    # `append` quantises each token to 656 bytes: e4m3 latent values, their four scales, and bf16 rotary values.
    cache = lt.LatentCache.empty(PAGES, PAGE_SIZE, "fp8_656", like=q_latent)
    slots = rng.permutation(PAGES * PAGE_SIZE)[:tokens]
    cache.append(bf16(normal(tokens, LATENT_DIM)), bf16(normal(tokens, ROPE_DIM)), to_device(slots))

    # Random scores stand in for the model's indexer. A request with fewer tokens than TOP_K pads its list with -1.
    indices = np.full((batch, 1, TOP_K), -1, np.int32)
    for request, own_slots in enumerate(np.split(slots, np.cumsum(LENGTHS)[:-1])):
        best = np.argsort(rng.random(len(own_slots)))[-TOP_K:]
        indices[request, 0, : len(best)] = own_slots[best]

    arguments = q_latent, q_rope, cache, to_device(indices)
    out, lse = lt.sparse_mla(*arguments, scale=SCALE)
    print(f"{HEADS} heads, the top {TOP_K} of {LENGTHS} tokens in {cache.format}, on {device.name}")
    print(f"kernel {lt.plan_sparse_mla(*arguments, scale=SCALE).kernel}: out {tuple(out.shape)}")

    stored = reference.Cache(to_host(cache.data), cache.format)
    expected = reference.expect_sparse_mla(to_host(q_latent), to_host(q_rope), stored, indices, scale=SCALE)
    print(f"against float64, {expected.check(to_host(out), to_host(lse))}")


if __name__ == "__main__":
    main()

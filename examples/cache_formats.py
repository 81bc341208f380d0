"""Compares the cache formats: their size, the error that they add to attention, and on a GPU the speed of copies."""

import functools
import itertools

import numpy as np
from arrays import bf16, device, normal, on_gpu, to_device, to_host

import latentia as lt
from latentia.bench.machines import Gpu

FORMATS = ["bf16", "fp8_656", "fp8_640", "fp8_584", "int8", "fp8", "int4"]
HEADS, KEYS, PAGE_SIZE, ROPE_DIM = 16, 4096, 64, 64
COPIED_TOKENS = 1 << 19


def new_cache(format: str, latent, rope) -> lt.LatentCache:
    """One scale for a whole cache is set as an engine calibrates it: to the largest value that it must hold."""
    scaled = {"fp8": (latent, rope), "fp8_640": (latent,)}.get(format)
    scale = scaled and max(float(abs(part).max()) for part in scaled) / 448
    return lt.LatentCache.empty(
        len(latent) // PAGE_SIZE, PAGE_SIZE, format, like=latent, latent_dim=latent.shape[1], scale=scale
    )


def attention_error(format: str, latent_dim: int, rope_size: float) -> float:
    """The norm of the change to the latent output, over that of the output. Logits have a deviation of 1."""
    latent, rope = bf16(normal(KEYS, latent_dim)), bf16(rope_size * normal(KEYS, ROPE_DIM))
    q_latent, q_rope = bf16(normal(1, 1, HEADS, latent_dim)), bf16(normal(1, 1, HEADS, ROPE_DIM) / rope_size)
    scale = (latent_dim + ROPE_DIM) ** -0.5
    cache = new_cache(format, latent, rope)
    cache.append(latent, rope, to_device(np.arange(KEYS)))
    table, lengths = to_device(np.arange(cache.pages)[None]), to_device(np.array([KEYS]))
    out, _ = lt.mla(q_latent, q_rope, cache, table, lengths, scale=scale, out_dtype="fp32")

    exact_latent, exact_rope, q_latent, q_rope = (
        to_host(each).astype(np.float64) for each in (latent, rope, q_latent, q_rope)
    )
    weights = np.exp(scale * (q_latent @ exact_latent.T + q_rope @ exact_rope.T))
    exact = weights @ exact_latent / weights.sum(axis=-1, keepdims=True)
    return float(np.linalg.norm(to_host(out)[..., :latent_dim] - exact) / np.linalg.norm(exact))


def shuffled_table(tokens: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(tokens // PAGE_SIZE).reshape(-1, KEYS // PAGE_SIZE)


def slots_of(table: np.ndarray):
    return to_device((table.reshape(-1, 1) * PAGE_SIZE + np.arange(PAGE_SIZE)).ravel())


def speeds(gpu: Gpu, calls: list, moved_bytes: int) -> list[float]:
    for call in calls:
        call()  # loads its kernel
    return [moved_bytes / timing.us / 1e6 for timing in gpu.time([[call] for call in calls])]


def cells(values: list[float]) -> str:
    return "".join(f"{value:8.2f}" for value in values)


def copy_speeds(gpu: Gpu, format: str, latent_dim: int) -> list[float]:
    """In TB/s, read and written: of append, append with RoPE, gather of slots and gather of requests."""
    rows = gpu.normal((COPIED_TOKENS, latent_dim + ROPE_DIM), "bf16")
    parts = rows[:, :latent_dim], rows[:, latent_dim:]
    cache = new_cache(format, *parts)
    table = shuffled_table(COPIED_TOKENS)
    slots = slots_of(table)
    requests = {"page_table": to_device(table), "kv_offsets": to_device(np.arange(len(table) + 1) * KEYS)}
    cos, sin = gpu.normal((2, KEYS, ROPE_DIM // 2), "fp32")
    rotation = {"cos": cos, "sin": sin, "positions": to_device(np.arange(COPIED_TOKENS) % KEYS)}
    calls = [
        lambda: cache.append(*parts, slots),
        lambda: cache.append(*parts, slots, **rotation),
        lambda: cache.gather(slots, out=parts),
        lambda: cache.gather(**requests, out=parts),
    ]
    return speeds(gpu, calls, rows.nbytes + cache.data.nbytes)


def append_kv_speeds(gpu: Gpu, format: str, heads: int, width: int) -> list[float]:
    """The same for attention's cache, without RoPE and with it."""
    tokens = COPIED_TOKENS * 256 // (heads * width)
    rows = gpu.normal((2, tokens, heads, width), "bf16")
    caches = (gpu.e4m3_codes(rows) if format == "e4m3" else gpu.copy(rows)).view(2, -1, PAGE_SIZE, heads, width)
    cos, sin = gpu.normal((2, KEYS, width // 2), "fp32")
    rotation = {"cos": cos, "sin": sin, "positions": to_device(np.arange(tokens) % KEYS)}
    append = functools.partial(lt.append_kv, *rows, *caches, slots=slots_of(shuffled_table(tokens)))
    return speeds(gpu, [append, functools.partial(append, **rotation)], rows.nbytes + caches.nbytes)


def main() -> None:
    gpu = Gpu(device.name, device.index) if on_gpu else None
    print(f"{HEADS} heads over {KEYS} unit normal tokens, on {device.name}")
    print("format   bytes  error  with rotary x10" + "  TB/s: append  +RoPE  gather  requests" * on_gpu)
    for format in FORMATS:
        latent_dim = 448 if format == "fp8_584" else 512
        token_bytes = lt.LatentCache.empty(1, 1, format, like=bf16(normal(1))).data.nbytes
        try:
            errors = [f"{attention_error(format, latent_dim, rope_size):.2%}" for rope_size in (1, 10)]
        except NotImplementedError:  # no kernel reads this format on this GPU
            errors = ["-", "-"]
        copies = "      " + cells(copy_speeds(gpu, format, latent_dim)) if gpu else ""
        print(f"{format:8} {token_bytes:5} {errors[0]:>6} {errors[1]:>16}{copies}")
    if gpu:
        print("\nappend_kv, TB/s      plain   +RoPE")
        for format, (heads, width) in itertools.product(["bf16", "e4m3"], [(8, 128), (8, 64), (2, 128)]):
            print(f"{format}, {heads} x {width:3}     {cells(append_kv_speeds(gpu, format, heads, width))}")


if __name__ == "__main__":
    main()

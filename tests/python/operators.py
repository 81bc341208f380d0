"""One small call of each operator, as a function of PyTorch tensors whose names say how they are drawn."""

import inspect

import pytest

import latentia as lt

torch = pytest.importorskip("torch")


def mla(q_latent, q_rope, data, page_table, kv_lengths, sink_logits):
    return lt.mla(q_latent, q_rope, lt.LatentCache(data), page_table, kv_lengths, scale=0.05, sink_logits=sink_logits)


def sparse_mla(q_latent, q_rope, data, indices, sink_logits):
    return lt.sparse_mla(q_latent, q_rope, lt.LatentCache(data), indices, scale=0.05, sink_logits=sink_logits)


def dual_path_mla(q, q_rope, w_k, data, page_table, kv_lengths):
    cache = lt.LatentCache(data)
    expanded = lt.ExpandedCache.of_newest(cache, page_table, kv_lengths, 100, w_k, w_k)
    return lt.dual_path_mla(q, q_rope, w_k, w_k, cache, page_table, kv_lengths, expanded, scale=0.01)


def attention(q, k, v, kv_lengths, sink_logits, bias):
    return lt.attention(q, k, v, kv_lengths=kv_lengths, sink_logits=sink_logits, bias=bias)


def merge(q, k_lse, sink_logits):
    return lt.merge([(q, k_lse), (q, k_lse)], sink_logits=sink_logits)


def gather(data, slots):
    return lt.LatentCache(data).gather(slots)


def append(data, latent, rope, slots):
    lt.LatentCache(data).append(latent, rope, slots)
    return (data,)


def append_kv(new_k, k, v, kv_lengths, cos, sin):
    lt.append_kv(new_k, new_k, k, v, kv_lengths=kv_lengths, cos=cos, sin=sin)
    return k, v


def q8_matmul(latent, repacked, row_bias):
    return (lt.q8_matmul(latent, lt.Q8Matrix(repacked, 48, 1.0), row_bias),)


READERS = [mla, sparse_mla, dual_path_mla, attention, merge, gather, q8_matmul]
OPERATORS = pytest.mark.parametrize("operator", [*READERS, append, append_kv])
SHAPES = {
    "q_latent": (2, 1, 16, 512), "q_rope": (2, 1, 16, 64), "data": (10, 64, 576), "latent": (3, 512), "rope": (3, 64),
    "q": (2, 1, 16, 64), "k": (2, 320, 2, 64), "v": (2, 320, 2, 64), "new_k": (2, 1, 2, 64), "bias": (2, 1, 1, 320),
    "k_lse": (2, 1, 16), "sink_logits": (16,), "cos": (320, 32), "sin": (320, 32), "row_bias": (48,),
    "w_k": (16, 512, 64),
}  # fmt: skip


def inputs_of(operator, device):
    """New values at each call."""

    def draw(name):
        if name == "repacked":
            return lt.Q8Matrix.quantize(torch.randn(48, 512, device=device)).data
        if name in SHAPES:
            return torch.randn(SHAPES[name], dtype=torch.float32 if name == "k_lse" else torch.float16)
        indices = {
            "page_table": torch.randperm(10).view(2, 5),
            "kv_lengths": torch.randint(1, 321, (2,)),
            "indices": torch.randint(640, (2, 1, 100)),
            "slots": torch.randperm(640)[:3],
        }
        return indices[name].int()

    return [draw(name).to(device) for name in inspect.signature(operator).parameters]


def on_host(tensors):
    return [tensor.cpu().numpy() for tensor in tensors]


def expected_of(operator, inputs):
    return on_host(operator(*[tensor.clone() for tensor in inputs]))

"""`latentia.compat.flash_mla` has FlashMLA's shapes and conventions, and refuses what it does not serve."""

import math

import pytest
from gpu import capture
from layers import check_flash_results, host, int32, normal, on_each_device, shuffled_table, torch

import latentia as lt
from latentia import reference
from latentia.compat import flash_mla

METADATA = flash_mla.get_mla_metadata()
SCALE = 0.07


def setup_function():
    torch.manual_seed(0)


def expect_dense(q, k_cache, table, lengths, **options):
    q, pages = host(q), host(k_cache)[:, :, 0]
    arguments = q[..., :512], q[..., 512:], pages[..., :512], pages[..., 512:], host(table), host(lengths)
    return reference.expect_mla(*arguments, **host(options), lse_includes_sink=False)


def sinks_with_infinities(heads, device):
    sinks = normal(heads, dtype=torch.float32, device=device) + 3
    sinks[:2] = torch.tensor([math.inf, -math.inf])
    return sinks


def fp8_pages(format, pages, page_size, device):
    """As FlashMLA's callers hold them: e4m3, with a KV-head axis and padding between pages."""
    cache = lt.LatentCache.empty(pages, page_size, format, like=normal(1, device=device))
    slots = torch.arange(pages * page_size, device=device)
    cache.append(normal(len(slots), cache.latent_dim, device=device), normal(len(slots), 64, device=device), slots)
    return cache.data.view(torch.float8_e4m3fn).unsqueeze(2), reference.Cache(host(cache.data), format)


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("kv_heads", [1, 3])
@on_each_device
def test_dense_decode(device, kv_heads, causal):
    q, k_cache = normal(4, 2, 9, 576, device=device), normal(12, 64, kv_heads, 576, device=device)
    table, lengths = shuffled_table(4, 3, device), int32([150, 0, 1, 64], device)
    old_style_metadata = flash_mla.get_mla_metadata(lengths, 2 * 9 // kv_heads, kv_heads)
    out, lse = flash_mla.flash_mla_with_kvcache(q, k_cache, table, lengths, 512, *old_style_metadata, causal=causal)
    assert (out.shape, lse.shape, lse.is_contiguous()) == ((4, 2, 9, 512), (4, 9, 2), True)
    groups = zip(*(each.chunk(kv_heads, dim=2) for each in (q, k_cache, out, lse.mT)), strict=True)
    for group_q, group_cache, group_out, group_lse in groups:
        expected = expect_dense(group_q, group_cache, table, lengths, scale=576**-0.5, causal=causal)
        check_flash_results(expected, group_out, group_lse)


@on_each_device
def test_dense_decode_takes_a_sink_and_an_output(device):
    q, k_cache = normal(2, 1, 8, 576, device=device), normal(4, 16, 1, 576, device=device)
    table, lengths, sinks = shuffled_table(2, 2, device), int32([20, 0], device), sinks_with_infinities(8, device)
    given = torch.full((2, 1, 8, 512), math.nan, dtype=q.dtype, device=device)
    out, lse = flash_mla.flash_mla_with_kvcache(
        q, k_cache, table, lengths, 512, *METADATA, SCALE, attn_sink=sinks, out=given
    )
    assert out is given
    check_flash_results(expect_dense(q, k_cache, table, lengths, scale=SCALE, sink_logits=sinks), out, lse.mT)


@pytest.mark.parametrize("function", [flash_mla.flash_mla_with_kvcache, flash_mla.flash_mla_with_kvcache_fp8])
@pytest.mark.parametrize("q_is_fp8", [False, True])
@on_each_device
def test_dense_decode_on_an_e4m3_cache(device, q_is_fp8, function):
    q, k_cache = (normal(*shape, 576, device=device).to(torch.float8_e4m3fn) for shape in [(3, 2, 8), (9, 64, 1)])
    table, lengths = shuffled_table(3, 3, device), int32([150, 0, 2], device)
    descale_q, descale_k = torch.tensor([[2.0], [0.25]], device=device)
    exact_q, exact_cache = q.bfloat16() * 2, k_cache.bfloat16() / 4
    options = {"q": q, "descale_q": descale_q} if q_is_fp8 else {"q": exact_q}
    metadata, splits = flash_mla.get_mla_metadata_dense_fp8(lengths, 16, 1)
    out, lse = function(
        k_cache=k_cache, block_table=table, cache_seqlens=lengths, head_dim_v=512, tile_scheduler_metadata=metadata,
        num_splits=splits, softmax_scale=SCALE, causal=True, descale_k=descale_k, **options,
    )  # fmt: skip
    cache = lt.LatentCache(k_cache, scale=0.25)
    direct = lt.mla(
        *options["q"].split([512, 64], -1), cache, table, lengths, scale=SCALE, q_scale=2.0 if q_is_fp8 else None
    )
    assert out.dtype == torch.bfloat16
    assert torch.equal(out, direct[0])
    if not q_is_fp8:  # e4m3 queries allow coarser products, which the operator's own tests bound
        check_flash_results(expect_dense(exact_q, exact_cache, table, lengths, scale=SCALE, causal=True), out, lse.mT)


@on_each_device
def test_dense_decode_on_a_packed_fp8_cache(device):
    q, (k_cache, _) = normal(2, 1, 8, 576, device=device), fp8_pages("fp8_656", 4, 16, device)
    table, lengths = shuffled_table(2, 2, device), int32([20, 3], device)
    out, _ = flash_mla.flash_mla_with_kvcache(q, k_cache, table, lengths, 512, *METADATA, SCALE, is_fp8_kvcache=True)
    cache = lt.LatentCache(k_cache, "fp8_656")
    assert torch.equal(out, lt.mla(*q.split([512, 64], -1), cache, table, lengths, scale=SCALE)[0])


@pytest.mark.parametrize(("format", "width"), [("fp8_656", 576), ("fp8_584", 512)])
@on_each_device
def test_sparse_decode_over_two_caches(device, format, width):
    q, sinks = normal(3, 2, 8, width, device=device), sinks_with_infinities(8, device)
    (k_cache, cache), (extra_k_cache, extra) = fp8_pages(format, 3, 61, device), fp8_pages(format, 40, 2, device)
    indices, extra_indices = (torch.randint(-9, 80, (3, 2, top_k)).int().to(device) for top_k in (64, 24))
    counts, extra_counts = int32([64, 0, 7], device), int32([5, 0, 24], device)
    out, lse = flash_mla.flash_mla_with_kvcache(
        q, k_cache, None, None, 512, *METADATA, SCALE, False, True, indices, sinks, extra_k_cache, extra_indices,
        counts, extra_counts,
    )  # fmt: skip
    expected = reference.expect_sparse_mla(
        host(q[..., :-64]), host(q[..., -64:]), cache, host(indices), scale=SCALE, counts=host(counts),
        extra=(extra, host(extra_indices), host(extra_counts)), sink_logits=host(sinks), lse_includes_sink=False,
    )  # fmt: skip
    check_flash_results(expected, out, lse.mT)


@pytest.mark.parametrize("width", [576, 512])
@on_each_device
def test_sparse_prefill(device, width):
    q, kv = normal(5, 8, width, device=device), normal(90, 1, width, device=device)
    indices = torch.randint(-9, 120, (5, 1, 40)).int().to(device)
    counts, sinks = int32([40, 0, 3, 17, 40], device), sinks_with_infinities(8, device)
    out, max_logits, lse = flash_mla.flash_mla_sparse_fwd(q, kv, indices, SCALE, attn_sink=sinks, topk_length=counts)
    expected = reference.expect_sparse_mla(
        host(q[..., :512]), host(q[..., 512:]), reference.Cache(host(kv)), host(indices[:, 0]), scale=SCALE,
        counts=host(counts), sink_logits=host(sinks), lse_includes_sink=False,
    )  # fmt: skip
    check_flash_results(expected, out, lse, max_logits)


def test_a_graph_follows_new_lengths_with_old_metadata(gpu_memory):
    q, k_cache = normal(2, 1, 16, 576, device="cuda"), normal(8, 64, 1, 576, device="cuda")
    table, lengths = shuffled_table(2, 4, "cuda"), int32([3, 200], "cuda")
    graph, (out, lse) = capture(
        gpu_memory, lambda: flash_mla.flash_mla_with_kvcache(q, k_cache, table, lengths, 512, *METADATA, SCALE)
    )
    lengths.copy_(int32([256, 0]))
    graph.replay()
    check_flash_results(expect_dense(q, k_cache, table, lengths, scale=SCALE), out, lse.mT)


def test_decode_compiles_to_one_graph():
    inputs = normal(2, 2, 4, 576), normal(4, 16, 1, 576), shuffled_table(2, 2), int32([20, 0])
    compiled = torch.compile(flash_mla.flash_mla_with_kvcache, fullgraph=True, backend="aot_eager")
    out, lse = compiled(*inputs, 512, *METADATA, SCALE, causal=True)
    check_flash_results(expect_dense(*inputs, scale=SCALE), out, lse.mT)


INDICES = int32([[[0]]])
BYTES = torch.zeros(1, 4, 1, 656, dtype=torch.uint8)


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": normal(1, 4, 576)}, ValueError, r"q has shape \[1, 4, 576\]"),
        ({"q": normal(1, 1, 4, 512)}, ValueError, "as wide as a key, 576"),
        ({"q": normal(1, 1, 4, 576).requires_grad_()}, ValueError, "requires grad"),
        ({"k_cache": normal(1, 4, 3, 576)}, ValueError, "k_cache has 3 heads"),
        ({"head_dim_v": 600}, ValueError, "head_dim_v is 600"),
        ({"tile_scheduler_metadata": int32([0])}, TypeError, "tile_scheduler_metadata is of type Tensor"),
        ({"num_splits": int32([0])}, ValueError, "num_splits is given"),
        ({"cache_seqlens": None}, ValueError, "cache_seqlens is None"),
        ({"topk_length": int32([1])}, ValueError, "topk_length is given"),
        ({"attn_sink": torch.zeros(5)}, ValueError, "sink_logits has shape"),
        ({"is_fp8_kvcache": True}, ValueError, "k_cache has dtype torch.bfloat16"),
        ({"descale_k": torch.ones(1)}, ValueError, "descale_k is given"),
        ({"k_cache": BYTES[..., :576], "descale_q": torch.ones(1)}, ValueError, "q_scale is given"),
        ({"indices": INDICES, "descale_q": torch.ones(1)}, ValueError, "descale_q is given"),
        ({"indices": INDICES, "causal": True}, ValueError, "causal is set with indices"),
        ({"indices": INDICES, "k_cache": BYTES}, ValueError, "k_cache has dtype torch.uint8"),
        ({"indices": INDICES, "is_fp8_kvcache": True}, ValueError, "k_cache has dtype torch.bfloat16"),
        ({"indices": INDICES, "k_cache": normal(1, 4, 2, 576)}, NotImplementedError, "k_cache has 2 heads"),
        ({"indices": INDICES, "k_cache": BYTES[..., :528], "is_fp8_kvcache": True}, NotImplementedError, "528 bytes"),
        ({"indices": INDICES, "k_cache": BYTES, "is_fp8_kvcache": True, "head_dim_v": 256}, ValueError, "must be 512"),
        ({"indices": INDICES, "extra_topk_length": int32([1])}, ValueError, "extra_topk_length is given"),
        ({"indices": INDICES, "extra_k_cache": normal(1, 4, 1, 576)}, ValueError, "extra_indices_in_kvcache is None"),
    ],
)
def test_decode_refuses(changes, error, message):
    arguments = {"q": normal(1, 1, 4, 576), "k_cache": normal(1, 4, 1, 576), "head_dim_v": 512}
    arguments |= {"block_table": int32([[0]]), "cache_seqlens": int32([2]), "tile_scheduler_metadata": METADATA[0]}
    with pytest.raises(error, match=message):
        flash_mla.flash_mla_with_kvcache(**arguments | changes)


def test_prefill_refuses_a_list_for_each_head():
    with pytest.raises(ValueError, match=r"indices has shape \[1, 2, 1\]"):
        flash_mla.flash_mla_sparse_fwd(normal(1, 4, 576), normal(4, 1, 576), int32([[[0], [1]]]), SCALE)

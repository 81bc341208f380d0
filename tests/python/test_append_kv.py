"""`lt.append_kv` changes the rows that it is told to, to the reference's bytes, and nothing else."""

import numpy as np
import pytest
from appends import E4M3, FORMS, POSITIONS, Append, random_append, rope_tables
from calls import DELAY_CYCLES
from gpu import capture
from memory import BF16, FP16, FP32, assert_same_bits, bits

import latentia as lt
from latentia import reference

EVERY_FORM = pytest.mark.parametrize("form", FORMS)
BOTH_PAIRINGS = pytest.mark.parametrize("interleaved", [False, True], ids=["halves", "interleaved"])
BOTH_CACHES = pytest.mark.parametrize("cache_dtype", [None, E4M3], ids=["16_bit", "e4m3"])


@EVERY_FORM
@pytest.mark.parametrize("index_dtype", [np.int32, np.int64])
@pytest.mark.parametrize("pairs", [0, 32])
def test_only_the_named_rows_change(memory, form, pairs, index_dtype):
    Append(memory, random_append(form, pairs=pairs), index_dtype=index_dtype).check()


def test_tokens_are_the_last_of_their_request(memory):
    k = np.arange(1, 10).astype(FP16).reshape(3, 3, 1, 1)
    caches = [memory.put(np.zeros((3, 4, 1, 1), FP16)) for _ in "kv"]
    lt.append_kv(memory.put(k), memory.put(-k), *caches, kv_lengths=memory.put(np.array([4, 0, 2])))
    keys, values = memory.get_all(caches)
    assert keys.reshape(3, 4).tolist() == (-values).reshape(3, 4).tolist() == [[0, 1, 2, 3], [0] * 4, [8, 9, 0, 0]]


@pytest.mark.parametrize("page_size", [1, 7, 64])
def test_page_sizes(memory, page_size):
    Append(memory, random_append("packed_paged", page_size=page_size)).check()


@BOTH_CACHES
@pytest.mark.parametrize(
    ("heads", "widths"), [(1, (8, 8)), (8, (192, 128)), (33, (64, 256)), (2, (1, 3)), (5, (64, 20)), (3, (75, 64))]
)
def test_heads_and_widths(memory, heads, widths, cache_dtype):
    Append(memory, random_append(heads=heads, widths=widths, cache_dtype=cache_dtype)).check()


@BOTH_CACHES
@BOTH_PAIRINGS
@pytest.mark.parametrize(("width", "pairs"), [(64, 32), (128, 16), (64, 8), (96, 12), (64, 4), (64, 1), (11, 5)])
def test_rotary_widths(memory, width, pairs, interleaved, cache_dtype):
    options = {"pairs": pairs, "interleaved": interleaved, "cache_dtype": cache_dtype}
    Append(memory, random_append(widths=(width, 64), **options)).check()


@BOTH_PAIRINGS
@pytest.mark.parametrize("table_dtype", [BF16, FP16, FP32], ids=str)
@pytest.mark.parametrize(
    ("dtype", "cache_dtype"), [(BF16, None), (FP16, None), (BF16, E4M3), (FP16, np.uint8), (FP32, E4M3)], ids=str
)
def test_dtypes(memory, dtype, cache_dtype, table_dtype, interleaved):
    options = {"pairs": 16, "table_dtype": table_dtype, "interleaved": interleaved}
    Append(memory, random_append(dtype=dtype, cache_dtype=cache_dtype, **options)).check()


def test_fp32_cache_is_for_the_cpu(memory):
    append = Append(memory, random_append(dtype=FP32, pairs=16))
    if not memory.on_gpu:
        append.check()
        return
    with pytest.raises(NotImplementedError, match="k_cache"):
        append.launch()


@BOTH_PAIRINGS
def test_quarter_turn(memory, interleaved):
    k = memory.put(np.arange(1, 7).astype(BF16).reshape(1, 1, 1, 6))
    caches = [memory.blank((1, 1, 1, 6), BF16) for _ in "kv"]
    tables = {"cos": memory.put(np.zeros((1, 2), FP32)), "sin": memory.put(np.ones((1, 2), FP32))}
    lt.append_kv(k, k, *caches, kv_lengths=memory.put(np.array([1])), interleaved=interleaved, **tables)
    keys, values = (cache.astype(FP32).ravel().tolist() for cache in memory.get_all(caches))
    assert keys == ([-2, 1, -4, 3, 5, 6] if interleaved else [-3, -4, 1, 2, 5, 6])
    assert values == [1, 2, 3, 4, 5, 6]


@BOTH_PAIRINGS
def test_reference_rotation_is_a_complex_product(interleaved):
    rows = np.random.default_rng(0).standard_normal((POSITIONS, 16))
    tables = rope_tables(8, np.float64)
    parts = (np.s_[:, 0::2], np.s_[:, 1::2]) if interleaved else (np.s_[:, :8], np.s_[:, 8:])
    expected = (rows[parts[0]] + 1j * rows[parts[1]]) * (tables["cos"] + 1j * tables["sin"])
    turned = reference.rotate(rows, **tables, interleaved=interleaved)
    np.testing.assert_allclose(turned[parts[0]] + 1j * turned[parts[1]], expected, atol=1e-6)


@pytest.mark.parametrize("form", ["paged", "packed_contiguous"])
def test_given_positions_replace_those_of_the_lengths(memory, form):
    arguments = random_append(form, pairs=32)
    arguments["positions"] = np.arange(36, 48).reshape(arguments["k"].shape[:-2])
    Append(memory, arguments).check()


def test_positions_may_be_shared_by_requests(memory):
    shared = np.array([7, 0, 40])
    append = Append(memory, random_append(pairs=32, positions=np.tile(shared, (4, 1))))
    append.check(positions=memory.put_broadcast(shared, (4, 3)))


@pytest.mark.parametrize("width", [64, 63], ids=["wide", "narrow"])
def test_unrotated_channels_keep_every_bit_pattern(memory, width):
    patterns = np.arange(2**16, dtype=np.uint16).view(FP16)
    arguments = random_append("contiguous", heads=400, widths=(width, width), dtype=FP16, pairs=8)
    arguments["k"][0, ..., 16:] = np.resize(patterns, (3, 400, width - 16))
    arguments["v"][0] = np.resize(patterns, (3, 400, width))
    append = Append(memory, arguments)
    append.launch()
    keys, values = (cache[0, -3:] for cache in append.caches())
    assert_same_bits([keys[..., 16:], values], [arguments["k"][0, ..., 16:], arguments["v"][0]])


@pytest.mark.parametrize("scale", [None, 0.75, 3e-30, 1e30])
@pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)
def test_every_value_gets_the_code_of_the_reference(memory, dtype, scale):
    k = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(4, 128, 128)
    caches = {name: np.zeros((1, 4, 128, 128), np.uint8) for name in ("k_cache", "v_cache")}
    Append(memory, {"k": k, "v": k, "slots": np.arange(4), "k_scale": scale} | caches).check()


def test_codes_saturate_and_infinity_becomes_nan(memory):
    k = memory.put(np.array([1.5, -1e4, 1e4, np.inf, np.nan, 0, -0.75, 336], BF16).reshape(1, 1, 8))
    caches = [memory.blank((1, 1, 1, 8), E4M3) for _ in "kv"]
    lt.append_kv(k, k, *caches, slots=memory.put(np.array([0])), k_scale=0.75)
    np.testing.assert_array_equal(
        memory.get(caches[0]).astype(FP32).ravel(), [2, -448, 448, np.nan, np.nan, 0, -1, 448]
    )


@pytest.mark.parametrize(
    ("form", "shape"),
    [*((form, shape) for form in FORMS for shape in [(1,), (3,), (4, 3)] if (form, shape) != ("packed_slots", (4, 3)))],
    ids=str,
)
def test_scale_tensors(memory, form, shape):
    k_scale, v_scale = np.random.default_rng(1).uniform(0.01, 2, (2, *shape)).astype(FP32)
    arguments = random_append(form, cache_dtype=E4M3, pairs=16, k_scale=k_scale, v_scale=v_scale)
    Append(memory, arguments, layouts={"k_scale": "padded"}).check()


@BOTH_CACHES
@pytest.mark.parametrize("layout", ["padded", "transposed"])
@pytest.mark.parametrize("form", ["slots", "packed_paged"])
def test_strides(memory, form, layout, cache_dtype):
    arguments = random_append(form, pairs=16, cache_dtype=cache_dtype)
    layouts = dict.fromkeys(arguments, layout) | {"v": "packed"}
    Append(memory, arguments, layouts=layouts).check()


@BOTH_CACHES
@pytest.mark.parametrize("name", ["k", "v", "k_cache", "v_cache", "cos", "sin"])
def test_one_tensor_off_its_alignment(memory, name, cache_dtype):
    Append(memory, random_append(pairs=16, cache_dtype=cache_dtype), shifts={name: 1}).check()


def test_slices_of_fused_tensors(memory):
    arguments = random_append(pairs=32)
    append = Append(memory, arguments)
    qkv = memory.put(np.concatenate([arguments["k"], arguments["k"], arguments["v"]], axis=2))
    tables = memory.put(np.concatenate([arguments["cos"], arguments["sin"]], axis=1))
    pool = memory.put(np.stack([arguments["k_cache"], arguments["v_cache"]], axis=1))
    append.placed |= {"k_cache": pool[:, 0], "v_cache": pool[:, 1]}
    append.check(k=qkv[:, :, 3:6], v=qkv[:, :, 6:], cos=tables[:, :32], sin=tables[:, 32:])


@pytest.mark.parametrize("tokens", [(0, 3), (4, 0)], ids=str)
def test_no_tokens(memory, tokens):
    arguments = random_append("slots")
    arguments |= {name: arguments[name][: tokens[0], : tokens[1]] for name in ("k", "v", "slots")}
    append = Append(memory, arguments)
    append.launch()
    append.assert_nothing_written()


def test_packed_tokens_without_requests(memory):
    arguments = random_append("packed_paged")
    arguments |= {"q_offsets": np.array([0]), "kv_lengths": np.arange(0), "page_table": arguments["page_table"][:0]}
    append = Append(memory, arguments)
    append.launch()
    append.assert_nothing_written()


@pytest.mark.parametrize("batch", [1, 66_000])
def test_more_tokens_than_a_grid_dimension_holds(memory, batch):
    tokens = 66_000 // batch
    k = np.arange(66_000 * 8).astype(np.uint16).view(FP16).reshape(66_000, 1, 8)
    caches = [memory.blank((batch, tokens, 1, 8), FP16) for _ in "kv"]
    requests = {"kv_lengths": np.full(batch, tokens), "q_offsets": np.arange(batch + 1) * tokens}
    lt.append_kv(memory.put(k), memory.put(k[::-1]), *caches, **{name: memory.put(a) for name, a in requests.items()})
    assert_same_bits([cache.reshape(k.shape) for cache in memory.get_all(caches)], [k, k[::-1]])


@pytest.mark.gigabytes
@pytest.mark.parametrize("by_slots", [True, False], ids=["slots", "page_table"])
def test_pages_past_32_bit_offsets(memory, by_slots):
    """A page holds 2^16 elements, keys and then values. The rest of the pool is never touched."""
    pool = memory.uninitialised((2**16 + 2, 2, 64, 4, 128), BF16)
    pages = [1, 2**15 + 1, 2**16 + 1]  # an offset that wrapped would land on the first
    for page in pages:
        pool[page] = 0
    k, v = np.random.default_rng(0).standard_normal((2, 3, 64, 4, 128)).astype(BF16)
    table = np.array(pages, np.int32)[:, None]
    places = {"slots": table * 64 + np.arange(64, dtype=np.int32)}
    if not by_slots:
        places = {"page_table": table, "kv_lengths": np.full(3, 64)}
    lt.append_kv(memory.put(k), memory.put(v), pool[:, 0], pool[:, 1], **{n: memory.put(a) for n, a in places.items()})
    assert_same_bits([memory.get(pool[page]) for page in pages], np.stack([k, v], axis=1))


@pytest.mark.parametrize("cache_dtype", [BF16, E4M3], ids=str)
def test_attention_sees_the_tokens_appended_just_before(memory, cache_dtype):
    scales = {"k_scale": 0.3, "v_scale": 0.1} if cache_dtype == E4M3 else {}
    arguments = random_append("packed_paged", pairs=32, cache_dtype=cache_dtype, **scales)
    append = Append(memory, arguments)
    append.expect()
    q = np.random.default_rng(1).standard_normal((12, 6, 64)).astype(BF16)
    requests = ["page_table", "kv_lengths", "q_offsets", *scales]
    own_key_only = {"causal": True, "window": 1}
    placed_q = memory.put(q)
    results = {"out": memory.put(np.zeros_like(q)), "lse": memory.put(np.full((12, 6), -np.inf, FP32))}

    append.launch()
    caches = append.placed["k_cache"], append.placed["v_cache"]
    options = {name: append.placed[name] for name in requests} | own_key_only
    result = lt.attention(placed_q, *caches, max_q_len=5, **options, **results)
    options = {name: arguments[name] for name in requests} | own_key_only
    reference.expect_attention(q, *append.expected, **options).check(*memory.get_all(result))


def test_graph_replay_reads_new_lengths(gpu_memory):
    append = Append(gpu_memory, random_append("contiguous", pairs=32))
    graph, _ = capture(gpu_memory, append.launch)
    append.expect()
    lengths = np.array([3, 30, 0, 48], np.int32)
    gpu_memory.write(append.placed["kv_lengths"], lengths)
    graph.replay()
    append.expect(kv_lengths=lengths)
    append.assert_as_expected()


@pytest.mark.parametrize("is_given", [False, True], ids=["current", "given"])
def test_work_follows_the_stream(gpu_memory, is_given):
    cuda = gpu_memory.torch.cuda
    append = Append(gpu_memory, random_append())
    late, stream = gpu_memory.blank(append.given["k"].shape, BF16), cuda.Stream()
    cuda.synchronize()
    with cuda.stream(stream):
        cuda._sleep(DELAY_CYCLES)
        late.copy_(append.placed["k"])
        if not is_given:
            append.launch(k=late)
    if is_given:
        append.launch(k=late, stream=stream)
    cuda.synchronize()
    append.expect()
    append.assert_as_expected()


@pytest.mark.sanitizer
@BOTH_CACHES
@BOTH_PAIRINGS
@pytest.mark.parametrize(("heads", "widths"), [(8, (128, 128)), (6, (192, 128)), (36, (64, 128))], ids=str)
def test_call_so_large_that_a_thread_takes_several_heads(gpu_memory, heads, widths, interleaved, cache_dtype):
    rng = np.random.default_rng(0)
    tokens = 2**20 // (heads * max(widths)) + 3
    slots = np.where(np.arange(tokens) % 7 == 2, -1, rng.permutation(tokens))
    arguments = {"slots": slots, "positions": slots % POSITIONS, "interleaved": interleaved, **rope_tables(16)}
    for name, width in zip("kv", widths, strict=True):
        arguments[name] = rng.standard_normal((tokens, heads, width), FP32).astype(BF16)
        arguments[f"{name}_cache"] = np.ones((tokens, 1, heads, width), cache_dtype or BF16)
        if cache_dtype:
            arguments[f"{name}_scale"] = rng.uniform(0.01, 1, heads).astype(FP32)
    Append(gpu_memory, arguments).check()


@pytest.mark.sanitizer
@BOTH_CACHES
@BOTH_PAIRINGS
@pytest.mark.parametrize(("form", "width"), [("slots", 32), ("packed_paged", 32), ("contiguous", 18)])
def test_every_path(memory, form, width, interleaved, cache_dtype):
    scales = {"k_scale": np.full((4, 3), 0.5, FP32), "v_scale": np.ones(1, FP32)} if cache_dtype else {}
    options = {"pairs": 8, "interleaved": interleaved, "cache_dtype": cache_dtype}
    Append(memory, random_append(form, widths=(width, 8), **options, **scales)).check()


# The form, the argument, the entry and its bad value, and what stands in for it on a GPU that does not check.
BAD_VALUES = {
    "slot_just_past_the_cache": ("packed_slots", "slots", 0, 13 * 16, {"slots": (0, -1)}),
    "slot_that_would_wrap": ("slots", "slots", (0, 0), 2**32 + 1, {"slots": ((0, 0), -1)}),
    "length_past_the_table": ("paged", "kv_lengths", 2, POSITIONS + 1, {"kv_lengths": (2, 0)}),
    "length_past_the_cache": ("contiguous", "kv_lengths", 0, POSITIONS + 1, {"kv_lengths": (0, 0)}),
    "length_negative": ("paged", "kv_lengths", 2, -(2**31), {"kv_lengths": (2, 0)}),
    "length_that_would_wrap": ("contiguous", "kv_lengths", 2, 2**32 + 9, {"kv_lengths": (2, 0)}),
    "page_negative": ("paged", "page_table", (3, 0), -1, {"kv_lengths": (3, 0)}),
    "page_past_the_cache": ("paged", "page_table", (0, 2), 13, {"kv_lengths": (0, 0)}),
    "offset_negative": ("packed_paged", "q_offsets", 0, -1, {"kv_lengths": (0, 0)}),
    "offset_past_the_tokens": ("packed_paged", "q_offsets", 4, 13, {"kv_lengths": (3, 0)}),
}


def with_entry(array, index, value):
    changed = array.copy()
    changed[index] = value
    return changed


@pytest.mark.sanitizer
@pytest.mark.parametrize("check", ["0", "1"])
@pytest.mark.parametrize("name", BAD_VALUES)
def test_bad_index_raises_or_is_skipped(memory, monkeypatch, name, check):
    monkeypatch.setenv("LATENTIA_CHECK", check)
    form, argument, index, value, stand_ins = BAD_VALUES[name]
    good = random_append(form)
    append = Append(memory, good)
    bad = {argument: memory.put(with_entry(good[argument], index, value))}
    if memory.checks_values:
        with pytest.raises(ValueError, match=rf"\b{argument}\b.* {value}\b"):
            append.launch(**bad)
    else:
        append.launch(**bad)
        append.expect(**{name: with_entry(good[name], *entry) for name, entry in stand_ins.items()})
    append.assert_as_expected()


@pytest.mark.sanitizer
@pytest.mark.parametrize("check", ["0", "1"])
@pytest.mark.parametrize("position", [None, -1, POSITIONS, 2**32])
def test_position_outside_the_tables_raises_or_gives_nan(memory, monkeypatch, position, check):
    """The bad token is the last of request 0. Without `positions` the tables are one row short of it."""
    monkeypatch.setenv("LATENTIA_CHECK", check)
    good = random_append("contiguous", pairs=8)
    if position is None:
        bad = rope_tables(8, positions=POSITIONS - 1)
    else:
        good["positions"] = np.arange(12).reshape(4, 3)
        bad = {"positions": with_entry(good["positions"], (0, 2), position)}
    append = Append(memory, good)
    bad = {name: memory.put(value) for name, value in bad.items()}
    if memory.checks_values:
        with pytest.raises(ValueError, match=r"\bcos and sin\b"):
            append.launch(**bad)
        append.assert_nothing_written()
        return
    append.launch(**bad)
    append.expect()
    keys, values = append.caches()
    rotary = np.s_[0, -1, :, :16]
    assert np.isnan(keys[rotary].astype(FP32)).all()
    bits(keys)[rotary] = bits(append.expected[0])[rotary]
    assert_same_bits([keys, values], append.expected)


@EVERY_FORM
def test_checking_accepts_good_values(memory, monkeypatch, form):
    monkeypatch.setenv("LATENTIA_CHECK", "1")
    Append(memory, random_append(form, pairs=8), layouts={"slots": "padded", "page_table": "padded"}).check()

"""`lt.dual_path_mla` and the shared prefix of `lt.mla` give one answer at every division of the keys."""

import numpy as np
import pytest
from calls import Target
from cases import id_of, random_case
from dual_path_cases import DualCall, check, dual_case, with_prefix
from gpu import capture, check_allocates_nothing, check_side_by_side
from memory import BF16, FP16, FP32, assert_same_bits
from quantised_cases import QuantisedCall, random_quantised
from storage import FP8, FP8_584, INT8

import latentia as lt
from latentia import reference

PACKED = {"splits": 2}  # a GPU would otherwise find these prefixes too short for a path of their own


@pytest.fixture
def automatic(memory):
    return Target(None, memory)


def test_the_reference_is_attention_over_expanded_keys():
    case = dual_case((40,), heads=2, tokens=3, widths=(32, 8, 16, 24))
    latent, rope = (part.astype(np.float64) for part in case.split(case.keys[0]))
    k, v = (np.einsum("nl,hld->nhd", latent, w.astype(np.float64)) for w in (case.w_k, case.w_v))
    k = np.concatenate([k, np.repeat(rope[:, None], 2, axis=1)], axis=-1)
    out, lse = reference.attention(case.q.astype(np.float64), k[None], v[None], causal=True)
    np.testing.assert_allclose(case.expected.out, out, atol=1e-12)
    np.testing.assert_allclose(case.expected.lse, lse, atol=1e-12)


@pytest.mark.parametrize("prefix", [None, 0, 1, 100, 128, 200])
@pytest.mark.parametrize("sharing", [{}, {"shared_prefix": 200}, {"shared_prefix": 200, **PACKED}], ids=id_of)
def test_every_division_of_a_prefix(automatic, prefix, sharing):
    """One request has no suffix, and one is padding."""
    check(automatic, dual_case((200, 201, 0, 330), prefix=200), prefix=prefix, **sharing)


@pytest.mark.parametrize("newest", [0, 1, 3, 8, 100, 256, 300])
@pytest.mark.parametrize("causal", [True, False])
def test_every_division_of_the_newest(automatic, newest, causal):
    """Below 8 the boundary lies among the query tokens. The third request has queries that see nothing."""
    check(automatic, dual_case((300, 77, 5, 0), tokens=8, causal=causal), newest=newest)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(
    "division", [{"prefix": 70}, {"prefix": 68, "shared_prefix": 70}, {"shared_prefix": 70}], ids=id_of
)
def test_queries_inside_the_prefix(automatic, division, causal):
    check(automatic, dual_case((150, 72, 70), tokens=6, prefix=70, causal=causal), **division, **PACKED)


@pytest.mark.sanitizer
@pytest.mark.parametrize("division", [{"prefix": 90, "shared_prefix": 130}, {"newest": 50, "spare": 5}], ids=id_of)
def test_each_latent_kernel(target, division):
    check(target, dual_case((130, 170, 260), tokens=(1, 0, 5), prefix=130, sinks=True), **division)


@pytest.mark.sanitizer
@pytest.mark.parametrize("tokens", [2, (1, 3, 0, 2, 1, 70)])
def test_groups(automatic, tokens):
    groups, prefix = (0, 2, 2, 3, 6), (600, 0, 33, 130)
    case = dual_case((610, 640, 40, 0, 135, 260), heads=2, tokens=tokens, prefix=prefix, groups=groups)
    check(automatic, case, prefix=prefix, groups=groups)


@pytest.mark.parametrize("layout", ["fused", "padded", "transposed"])
@pytest.mark.parametrize("as_linear", [False, True])
@pytest.mark.parametrize("division", [{"prefix": 40, "shared_prefix": 70}, {"newest": 20}], ids=id_of)
def test_layouts(automatic, layout, as_linear, division):
    case = dual_case((90, 75, 130), heads=3, tokens=2, prefix=70, page_size=16, dtype=FP16)
    options = {"separate_rope": as_linear, "index_dtype": np.int64, "out_dtype": FP32 if as_linear else None}
    check(automatic, case, layout=layout, as_linear=as_linear, **division, **options)


@pytest.mark.parametrize("widths", [(512, 64, 192, 256), (256, 32, 64, 64), (512, 0, 72, 40)], ids=str)
@pytest.mark.parametrize("as_linear", [False, True])
def test_widths(automatic, widths, as_linear):
    case = dual_case((150, 99), heads=3, tokens=3, prefix=90, widths=widths)
    check(automatic, case, prefix=90, as_linear=as_linear)
    check(automatic, case, newest=40, as_linear=as_linear)


@pytest.mark.parametrize("dtype", [BF16, FP32])
@pytest.mark.parametrize("as_linear", [False, True])
def test_any_width_on_the_cpu(automatic, dtype, as_linear):
    if automatic.memory.on_gpu:
        pytest.skip("a GPU takes multiples of 8")
    case = dual_case((60, 33), heads=2, tokens=50, widths=(70, 6, 13, 67), dtype=dtype)
    check(automatic, case, newest=21, as_linear=as_linear)


@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("dtype", "as_linear", "out_dtype"), [(BF16, False, None), (FP16, True, None), (BF16, True, FP32)]
)
def test_large_projection_tiles(gpu_memory, dtype, as_linear, out_dtype):
    case = dual_case((90, 75), heads=52, tokens=70, dtype=dtype, sinks=True)
    check(Target(None, gpu_memory), case, newest=70, as_linear=as_linear, out_dtype=out_dtype)


@pytest.mark.sanitizer
@pytest.mark.parametrize(("tokens", "heads"), [(20, 3), (40, 50), (70, 25), (100, 2), (400, 2)])
def test_streams_of_a_prefix(gpu_memory, tokens, heads):
    """A block has one warpgroup or two, and a team one block, a cluster, three, or fewer than the tokens need."""
    case = dual_case((1500,) * 3, heads=heads, tokens=tokens, prefix=1000, widths=(256, 32, 64, 64))
    check(Target(None, gpu_memory), case, prefix=1000, spare=30)


@pytest.mark.sanitizer
@pytest.mark.parametrize(("tokens", "heads", "dtype"), [(5, 100, BF16), (70, 8, FP16), (140, 4, BF16)])
def test_streams_of_rings(gpu_memory, tokens, heads, dtype):
    """The rings wrap at many places, and with 100 heads a block has more jobs than it keeps."""
    case = dual_case(tuple(range(40, 640, 50)), heads=heads, tokens=tokens, widths=(256, 32, 64, 64), dtype=dtype)
    check(Target(None, gpu_memory), case, newest=290, spare=30)


def test_a_long_prefix_in_chunks(gpu_memory):
    case = dual_case((4200,) * 3, heads=2, tokens=40, prefix=4100)
    check(Target(None, gpu_memory), case, prefix=3000, shared_prefix=4100, **PACKED)


def test_a_first_request_that_is_padding(automatic):
    check(automatic, dual_case((0, 150, 100), prefix=90), prefix=30, shared_prefix=90, **PACKED)


def test_sinks_left_out_of_the_lse(automatic):
    check(automatic, dual_case((0, 150, 100), prefix=90, sinks=True, lse_includes_sink=False), prefix=90)


def test_no_queries(automatic):
    out, lse = DualCall(automatic, dual_case((70, 90), tokens=0, prefix=64), prefix=64).run()
    assert (out.shape, lse.shape) == ((2, 0, 4, 128), (2, 0, 4))


@pytest.mark.parametrize("division", [{"prefix": 64}, {"newest": 30}], ids=id_of)
def test_the_expanded_positions_are_not_read_from_the_latent_cache(automatic, division):
    case = dual_case((100, 120), prefix=64)
    call = DualCall(automatic, case, **division)
    keys = [rows.copy() for rows in case.keys]
    for rows in keys:
        rows[slice(64) if "prefix" in division else slice(-30, None)] = np.nan
    call.load(case.but(keys=keys))
    case.expected.check(*call.run())


def test_an_invariant_call_ignores_the_division(automatic):
    case = dual_case((100, 120), prefix=64)
    together = DualCall(automatic, case, prefix=64, batch_invariant=True).run()
    alone = DualCall(automatic, case.but(queries=case.queries[1:], keys=case.keys[1:]), batch_invariant=True).run()
    assert_same_bits(case.rows_of(1, together), [rows[0] for rows in alone])


def steps_of_decoding():
    """Four tokens a step, of which some were rejected and are written again. The ring wraps several times."""
    case = dual_case((130, 130), heads=2, tokens=4, capacity=130)
    generator = np.random.default_rng(0)
    for length in (20, 24, 25, 29, 33, 34, 38, 42, 46, 50, 51, 55, 59):
        keys = [rows.copy() for rows in case.keys]
        lengths = length, length + 60
        for rows, end in zip(keys, lengths, strict=True):
            rows[end - 4 : end] = generator.standard_normal((4, 576))
        case = case.but(keys=keys)
        yield case.but(keys=[rows[:end] for rows, end in zip(keys, lengths, strict=True)])


def test_a_ring_follows_the_decode(automatic):
    first, *later = steps_of_decoding()
    call = check(automatic, first, newest=16)

    def step():
        call.extend(4)
        call.launch()

    run_step = capture(call.memory, step)[0].replay if call.memory.on_gpu else step
    for case in later:
        call.load(case)
        run_step()
        call.check_result(case)
    assert call.memory.get(call["expanded"].held).tolist() == [[43, 59], [103, 119]]


def test_the_helpers_allocate_and_a_prefix_grows(automatic):
    case = dual_case((150, 140), tokens=2, prefix=100)
    call = DualCall(automatic, case)
    cache, table, weights = call["cache"], call["page_table"], (call["w_k"], call["w_v"])
    prefix = lt.ExpandedCache.of_prefix(cache, table[0], 70, *weights)
    assert (prefix.length, prefix.capacity, prefix.nbytes) == (70, 128, 128 * 4 * 320 * 2)
    case.expected.check(*call.run(expanded=prefix, workspace=None))
    prefix.extend(cache, table[0], 100, *weights, tokens=30)
    prefix.length = 100
    assert call.memory.get(prefix.held).tolist() == [[0, 100]]
    case.expected.check(*call.run(expanded=prefix, workspace=None))

    lengths, offsets = (call.memory.put(np.array(values, np.int32)) for values in ([120, 9], [0, 1, 2]))
    groups = lt.ExpandedCache.of_prefix(cache, table, 120, *weights, lengths=lengths, group_offsets=offsets)
    newest = lt.ExpandedCache.of_newest(cache, table, call["kv_lengths"], 50, *weights)
    for expanded in (groups, newest):
        case.expected.check(*call.memory.get_all(call.launch_anew(expanded=expanded, workspace=None)))


def overlapped_call(memory, **shape):
    """Large enough for the paths to run side by side."""
    case = dual_case((900,) * 3, heads=16, tokens=64, **shape)
    return case, DualCall(Target(None, memory), case, newest=512)


@pytest.mark.parametrize("shape", [{}, {"widths": (512, 64, 192, 256)}], ids=["one_stream", "forked"])
def test_side_by_side_paths_in_a_graph_and_on_two_streams(gpu_memory, shape):
    (case, call), (_, other) = overlapped_call(gpu_memory, **shape), overlapped_call(gpu_memory, **shape)
    expected = call.run()
    case.expected.check(*expected)
    check_allocates_nothing(call)
    for options in ({}, {"workspace": None}):
        graph, _ = capture(gpu_memory, lambda options=options: [call.launch(**options) for _ in range(3)])
        call.fill_results(np.nan)
        graph.replay()
        assert_same_bits(call.result(), expected)
    check_side_by_side([call, other], own_workspace=True)


@pytest.mark.sanitizer
@pytest.mark.parametrize("tokens", [1, 3, (2, 0, 1, 5)])
def test_mla_with_a_shared_prefix(target, tokens):
    case = with_prefix(random_case((200, 131, 0, 100), heads=8, tokens=tokens, sinks=FP32), 100)
    target.check(case, shared_prefix=100)
    target.check(case, shared_prefix=37, out_dtype=FP32, layout="fused")


def test_mla_reads_a_shared_prefix_from_the_first_request(automatic):
    case = with_prefix(random_case((200, 140), heads=8), 128)
    call = automatic.call(case, shared_prefix=128, **PACKED)
    call["page_table"][1, :2] = -1
    case.expected.check(*call.run())


@pytest.mark.parametrize(
    "options", [{"window": 50}, {"align": "top_left"}, {"starts": (3, 9)}, {"causal": False}], ids=id_of
)
def test_a_shared_prefix_changes_no_mask(automatic, options):
    case = with_prefix(random_case((200, 140), heads=8, tokens=2, **options), 128)
    automatic.check(case, shared_prefix=128, **PACKED)
    automatic.check(case, shared_prefix=128, layout="padded", **PACKED)


def test_under_torch_compile(memory):
    if not hasattr(memory, "torch"):
        pytest.skip("it takes PyTorch tensors")
    case = dual_case((100, 120), tokens=2)
    call = DualCall(Target(None, memory), case, newest=30, layout="fused")

    def step():
        call.extend(2)
        return call.launch_anew(workspace=None)

    memory.torch.compiler.reset()
    case.expected.check(*memory.get_all(memory.torch.compile(step, fullgraph=True, backend="aot_eager")()))


@pytest.mark.parametrize(("storage", "e4m3"), [(FP8, False), (FP8, True), (INT8, False), (FP8_584, False)])
def test_a_shared_prefix_in_a_quantised_cache(automatic, storage, e4m3):
    case = with_prefix(random_quantised(storage, (200, 140), heads=8, e4m3=e4m3), 128)
    try:
        call = QuantisedCall(automatic, case, shared_prefix=128, **PACKED)
    except NotImplementedError as refusal:
        if not automatic.memory.on_gpu:
            raise
        pytest.skip(str(refusal))
    case.expected.check(*call.run())


@pytest.mark.sanitizer
@pytest.mark.parametrize("cache_format", ["fp8", "fp8_656", "int8"])
def test_a_quantised_cache_is_expanded_as_it_decodes(automatic, cache_format):
    case = dual_case((200, 140), tokens=2, prefix=128, garbage=0)
    call = DualCall(automatic, case)
    memory, (pages, page_size, _) = call.memory, case.pool.shape
    cache = lt.LatentCache.empty(pages, page_size, cache_format, like=call["q"])
    slots = memory.put(np.arange(pages * page_size))
    cache.append(*map(memory.put, case.split(case.pool.reshape(-1, 576))), slots)
    decoded = (rows.reshape(pages, page_size, -1) for rows in memory.get_all(cache.gather(slots)))
    arguments = *case.split(case.q), case.w_k, case.w_v, *decoded, case.page_table, case.kv_lengths
    expected = reference.expect_dual_path_mla(*arguments, **case.options)
    table, weights = call["page_table"], (call["w_k"], call["w_v"])
    for division in (
        {"shared_prefix": 128, **PACKED},
        {"expanded": lt.ExpandedCache.of_prefix(cache, table[0], 100, *weights)},
        {"expanded": lt.ExpandedCache.of_newest(cache, table, call["kv_lengths"], 150, *weights)},
    ):
        expected.check(*call.run(cache=cache, workspace=None, **division))
    with pytest.raises(NotImplementedError, match=f"w_k has dtype float16; .* {cache_format} it must be bfloat16"):
        lt.ExpandedCache.of_prefix(cache, table[0], 100, *(memory.put(w.astype(FP16)) for w in (case.w_k, case.w_v)))

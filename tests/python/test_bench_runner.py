"""Checking, timing and comparing one case."""

import dataclasses
import sys

import ml_dtypes
import numpy as np
import pytest
from bench_machines import UntimedCpu, untimed_machine

import latentia as lt
from latentia import reference
from latentia.bench import attention
from latentia.bench.cases import RECORDED_DEVICE, Case, Result
from latentia.bench.peers import Peer, installed_peers
from latentia.bench.pool import DISTINCT_TOKENS
from latentia.bench.runner import Options, new_workload, run_case, with_best_peer
from latentia.bench.shapes import DecodeShape, MixedShape, MlaShape, PrefillShape, SparseDecodeShape, SparsePrefillShape
from latentia.bench.workload import Contender

SHAPE = MlaShape(heads=3, batch=3, kv_len=70)
SHAPES = {
    "default": SHAPE,
    "skewed window": dataclasses.replace(SHAPE, q_len=3, lengths="skewed", window=50, page_size=7, dtype="fp16"),
    "no rotary part": dataclasses.replace(SHAPE, heads=40, q_len=2, latent_dim=256, rope_dim=0),
}
SPARSE = SparseDecodeShape(heads=3, batch=3, q_len=2, topk=50, slots=1000)
SPARSE_SHAPES = {
    "bf16": SPARSE,
    "bf16, two lists": dataclasses.replace(SPARSE, extra_topk=9, page_size=1),
    "fp8_656": dataclasses.replace(SPARSE, layout="fp8_656", scales="arbitrary"),
    "fp8_584": dataclasses.replace(SPARSE, layout="fp8_584", heads=40, extra_topk=70, extra_page_size=2),
    "fp8_640": dataclasses.replace(SPARSE, layout="fp8_640", scales="arbitrary", extra_topk=5),
    "fp8_640, block scales": dataclasses.replace(SPARSE, layout="fp8_640", scale_block=64, page_size=7),
    "prefill": SparsePrefillShape(heads=3, q_len=19, kv_len=60, topk=20, layout="fp8_656"),
}
HEADS = {"heads": 6, "kv_heads": 2, "dim": 32}
PROMPT = PrefillShape(**HEADS, batch=2, q_len=150)
GQA = DecodeShape(**HEADS, batch=3, kv_len=70)
MIXED = MixedShape(**HEADS, batch=5, kv_len=70, prefill_q_len=40, prefill_kv_len=100)
ATTENTION_SHAPES = {
    "prompt": PROMPT,
    "prompt, sink logits": dataclasses.replace(PROMPT, sink_logits=True, dim_v=16),
    "prompt, window and sinks": dataclasses.replace(PROMPT, window=20, sink_tokens=3, sink_logits=True),
    "prompt, ALiBi to sink tokens": dataclasses.replace(PROMPT, window=20, sink_tokens=3, alibi=True),
    "encoder": dataclasses.replace(PROMPT, causal=False, kv_len=160, kv_heads=6, dtype="fp16"),
    "encoder, ALiBi": dataclasses.replace(PROMPT, causal=False, alibi=True, lengths="skewed"),
    "chunk": dataclasses.replace(PROMPT, kv_len=200, dim_v=48),
    "paged chunk": dataclasses.replace(PROMPT, kv_len=400, page_size=7, window=64, softcap=1.5),
    "skewed prompts": dataclasses.replace(PROMPT, batch=4, lengths="skewed"),
    "decode": GQA,
    "decode, window and sinks": dataclasses.replace(GQA, window=9, sink_tokens=20, sink_logits=True, heads=40),
    "decode, e4m3": dataclasses.replace(GQA, kv_dtype="e4m3", q_len=3, lengths="skewed", alibi=True, softcap=2),
    "unpaged decode": dataclasses.replace(GQA, page_size=0),
    "unpaged skewed decode": dataclasses.replace(GQA, page_size=0, lengths="skewed", q_len=2),
    "mixed": MIXED,
    "unpaged mixed": dataclasses.replace(MIXED, page_size=0, prefill_kv_len=70, window=30),
}
QUANTISED_SHAPES = {
    "e4m3 queries": dataclasses.replace(SHAPE, cache="fp8", q_dtype="e4m3"),
    "int4": dataclasses.replace(SHAPE, cache="int4", dtype="fp16", page_size=7),
    "dense fp8_584": dataclasses.replace(SHAPE, cache="fp8_584", latent_dim=448),
}
EVERY_SHAPE = SHAPES | SPARSE_SHAPES | ATTENTION_SHAPES
ONE_OF_EACH = {"dense": SHAPE, "sparse": SPARSE, "prefill": PROMPT, "decode": GQA}


@pytest.fixture(params=["NumPy", "PyTorch"])
def machine(request, monkeypatch):
    return untimed_machine(request.param, monkeypatch)


def case_of(shape=SHAPE, **recorded_us):
    return Case(line={}, group="test", op="mla_decode", shape=shape, recorded_us=recorded_us)


def spoil_operator(monkeypatch, shape, spoil, *, from_call=1):
    correct, calls = getattr(lt, shape.operator), []

    def spoiled(**arguments):
        calls.append(correct(**arguments))
        if len(calls) >= from_call:
            spoil(*calls[-1])
        return calls[-1]

    monkeypatch.setattr(lt, shape.operator, spoiled)


@pytest.mark.parametrize("shape", (EVERY_SHAPE | QUANTISED_SHAPES).values(), ids=EVERY_SHAPE | QUANTISED_SHAPES)
def test_a_right_result_is_timed(shape, machine):
    result = run_case(case_of(shape), machine, [], Options())
    assert result == Result(us=1, kernel=result.kernel, device="test CPU")
    assert result.kernel in [kernel.name for kernel in lt.kernels() if kernel.operator == shape.operator]


@pytest.mark.parametrize("shape", ONE_OF_EACH.values(), ids=ONE_OF_EACH)
@pytest.mark.parametrize(
    "spoil",
    [lambda out, _: out[-1].fill(0), lambda _, lse: lse.fill(0), lambda out, _: out[2, 0, 1].fill(np.nan)],
    ids=["output", "lse", "NaN outside the sample"],
)
def test_a_wrong_result_is_never_timed(monkeypatch, spoil, shape):
    spoil_operator(monkeypatch, shape, spoil)
    machine = UntimedCpu()
    result = run_case(case_of(dataclasses.replace(shape, batch=8)), machine, [], Options())
    assert result.error
    assert (result.us, machine.timed) == (None, 0)


@pytest.mark.parametrize("shape", ONE_OF_EACH.values(), ids=ONE_OF_EACH)
def test_a_result_that_goes_wrong_while_timed_gets_no_time(monkeypatch, shape):
    spoil_operator(monkeypatch, shape, lambda out, _: out.fill(0), from_call=2)
    result = run_case(case_of(shape), UntimedCpu(), [], Options())
    assert "differs from the reference" in result.error
    assert result.us is None


@pytest.mark.parametrize(
    ("name", "dropped"),
    [
        ("prompt", "causal"),
        ("prompt, window and sinks", "window"),
        ("prompt, window and sinks", "sink_tokens"),
        ("prompt, window and sinks", "sink_logits"),
        ("encoder, ALiBi", "alibi_slopes"),
        ("decode, e4m3", "alibi_slopes"),
        ("decode, e4m3", "softcap"),
        ("decode, e4m3", "v_scale"),
    ],
)
def test_an_operator_that_ignores_an_option_fails_the_check(monkeypatch, name, dropped):
    correct = lt.attention
    monkeypatch.setattr(
        lt, "attention", lambda **given: correct(**{key: given[key] for key in given.keys() - {dropped}})
    )
    result = run_case(case_of(ATTENTION_SHAPES[name]), UntimedCpu(), [], Options())
    assert "differs from the reference" in result.error


def test_the_check_of_a_long_prefill_takes_a_few_tokens_at_its_start_middle_and_end():
    runs = attention.checked_runs(dataclasses.replace(PROMPT, batch=1, q_len=16384))
    assert [run.tokens for run in runs] == [range(8), range(8188, 8196), range(16376, 16384)]


def test_the_check_of_a_mix_takes_its_prefill_and_a_decode_however_long():
    runs = attention.checked_runs(dataclasses.replace(MIXED, kv_len=100_000, prefill_kv_len=100_000))
    assert [(run.request, run.tokens) for run in runs] == [(0, range(32, 40)), (5, range(44, 45))]


def test_buffer_sets_of_attention_share_no_tensor_that_streams():
    work = new_workload(GQA, UntimedCpu())
    first, second = (work.query_arguments() | work.key_arguments(buffer_set) for buffer_set in range(2))
    assert not any(np.shares_memory(first[name], second[name]) for name in ("q", "k", "v", "page_table"))


def test_copies_of_hidden_keys_are_bounded_with_a_warning(monkeypatch):
    monkeypatch.setattr(attention, "MAX_COPIED_BYTES", 10 * 3 * 70 * GQA.token_bytes)
    with pytest.warns(UserWarning, match="only 10 of 256 buffer sets fit"):
        assert new_workload(dataclasses.replace(GQA, page_size=0, window=4), UntimedCpu()).sets == 10


def test_an_e4m3_cache_is_unit_normal_once_scaled(machine):
    work = new_workload(dataclasses.replace(GQA, kv_dtype="e4m3"), machine)
    assert work.k.itemsize == work.v.itemsize == 1
    np.testing.assert_allclose([rows.std() for rows in work.context(2, np.arange(70))], 1, atol=0.05)


def test_alibi_slopes_are_the_usual_series():
    np.testing.assert_array_equal(np.log2(attention.alibi_slopes(6)), [-2, -4, -6, -8, -1, -3])


def test_decode_lists_are_new_for_each_call_and_token_and_a_prefill_has_one_set():
    work = new_workload(SPARSE, UntimedCpu())
    lists = np.reshape(work.lists, (-1, SPARSE.topk))
    assert len(np.unique(lists, axis=0)) == work.sets * SPARSE.batch * SPARSE.q_len
    assert (lists.min(), lists.max()) == (0, SPARSE.slots - 1)
    assert new_workload(SPARSE_SHAPES["prefill"], UntimedCpu()).sets == 1


@pytest.mark.parametrize("layout", ["fp8_656", "fp8_584", "fp8_640"])
def test_a_pool_is_unit_normal_to_its_last_slot(layout):
    shape = dataclasses.replace(SPARSE, layout=layout, slots=DISTINCT_TOKENS + 100)
    (pool,) = new_workload(shape, UntimedCpu()).pools
    excerpt = pool.excerpt(np.arange(shape.slots - 200, shape.slots))
    latent, _ = reference.decode(layout, excerpt.data, excerpt.scale)
    np.testing.assert_allclose(latent.std(axis=-1), 1, atol=0.2)


@pytest.mark.parametrize(("layout", "scale_block"), [("fp8_656", 0), ("fp8_640", 0), ("fp8_640", 128)])
@pytest.mark.parametrize("scales", ["power_of_two", "arbitrary"])
def test_only_arbitrary_scales_give_values_that_bf16_cannot_hold(machine, layout, scale_block, scales):
    shape = dataclasses.replace(SPARSE, layout=layout, scale_block=scale_block, scales=scales)
    (pool,) = new_workload(shape, machine).pools
    excerpt = pool.excerpt(np.arange(20))
    latent, _ = reference.decode(layout, excerpt.data, excerpt.scale)
    assert np.array_equal(latent, latent.astype(ml_dtypes.bfloat16)) == (scales == "power_of_two")


def test_a_peer_of_another_operator_is_passed_over():
    dense_only = Peer("dense only", {"mla": pytest.fail})
    result = run_case(case_of(SPARSE), UntimedCpu(), [dense_only], Options())
    assert result == Result(us=1, kernel=result.kernel, device="test CPU")


def test_a_wrong_peer_is_reported_and_not_timed():
    zeros = Contender("zeros", lambda _: lambda: np.zeros((3, 1, 3, 512), np.float32))
    result = run_case(case_of(), UntimedCpu(), [Peer("careless", {"mla": lambda _: [zeros]})], Options())
    assert (result.us, result.live_us, result.ratio) == (1, None, None)
    assert "differs from the reference" in result.peer_errors["careless (zeros)"]


def installed_peer(name):
    pytest.importorskip({"pytorch": "torch", "ggml": "ggml"}[name])
    return next(peer for peer in installed_peers("cpu") if peer.name == name)


def check_every_form(peer, shape):
    work = new_workload(shape, UntimedCpu())
    forms = list(peer.forms(work))
    assert forms
    for form in forms:
        work.check(work.sets - 1, form.to_out(form.new_call(work.sets - 1)()))


@pytest.fixture(params=["pytorch", "ggml"])
def peer(request):
    return installed_peer(request.param)


@pytest.mark.filterwarnings("ignore:ggml was built without")
@pytest.mark.parametrize("shape", (SHAPES | ATTENTION_SHAPES).values(), ids=SHAPES | ATTENTION_SHAPES)
def test_every_form_of_a_peer_computes_the_same_attention(peer, shape):
    # At bf16's tolerance, so that a form's own rounding cannot fail it but a fault in its adapter does.
    check_every_form(peer, dataclasses.replace(shape, dtype="bf16"))


@pytest.mark.parametrize("shape", SPARSE_SHAPES.values(), ids=SPARSE_SHAPES)
def test_every_form_of_the_pytorch_gather_computes_the_same_attention(shape):
    check_every_form(installed_peer("pytorch"), shape)


@pytest.mark.filterwarnings("ignore:ggml was built without")
def test_an_installed_peer_is_timed_live(peer):
    result = run_case(case_of(), UntimedCpu(), [peer], Options())
    assert result.live_us == {peer.name: 2}
    assert (result.best_peer, result.best_peer_source, result.ratio) == (peer.name, "live", 2)


class FlashAttention3:
    """The parameters of `flash_attn_interface` that the adapter uses, over the reference."""

    def get_scheduler_metadata(self, *, batch_size, cache_seqlens, **_):
        assert batch_size == len(cache_seqlens)

    def flash_attn_func(
        self, q, k, v, *, softmax_scale, causal=False, window_size=(-1, -1), softcap=0, num_splits=1, **indices
    ):
        options = {name: tensor.numpy() for name, tensor in indices.items() if tensor is not None}
        options |= {"scale": softmax_scale, "causal": causal, "window": window_size, "softcap": softcap or None}
        out, _ = reference.attention(*(tensor.float().numpy() for tensor in (q, k, v)), **options)
        return q.new_tensor(out)

    def flash_attn_varlen_func(self, q, k, v, *, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, **options):
        assert (max_seqlen_q, max_seqlen_k) == (cu_seqlens_q.diff().max(), cu_seqlens_k.diff().max())
        return self.flash_attn_func(q, k, v, q_offsets=cu_seqlens_q, kv_offsets=cu_seqlens_k, **options)

    def flash_attn_with_kvcache(
        self, q, k, v, *, cache_seqlens, scheduler_metadata, qv=None, cu_seqlens_q=None, max_seqlen_q=None, **options
    ):
        assert max_seqlen_q == (None if cu_seqlens_q is None else cu_seqlens_q.diff().max())
        if qv is not None:
            q, k = (pytest.importorskip("torch").cat(parts, -1) for parts in ((q, qv), (k, v)))
        return self.flash_attn_func(q, k, v, kv_lengths=cache_seqlens, q_offsets=cu_seqlens_q, **options)


@pytest.fixture
def gpu_peers(monkeypatch):
    """The GPU's adapters over stand-ins that take host tensors."""
    backends = pytest.importorskip("torch.nn.attention").SDPBackend
    library = FlashAttention3()
    library.__spec__ = "installed"
    monkeypatch.setitem(sys.modules, "flash_attn_interface", library)
    monkeypatch.setitem(sys.modules, "flash_mla", pytest.importorskip("latentia.compat.flash_mla"))
    monkeypatch.setattr("latentia.bench.peers.cudnn.BACKEND", backends.MATH)
    adapters = [f"latentia.bench.peers.{name}" for name in ("fa3", "fa3_bf16_cache", "flashmla")]
    for adapter in adapters:
        monkeypatch.delitem(sys.modules, adapter, raising=False)
    yield installed_peers("cuda")
    for adapter in adapters:
        del sys.modules[adapter]


@pytest.mark.parametrize("machine", ["PyTorch"], indirect=True)
@pytest.mark.parametrize(
    ("name", "serving"),
    [
        ("prompt", {"fa3", "cudnn"}),
        ("encoder", {"fa3", "cudnn"}),
        ("unpaged decode", {"fa3", "cudnn"}),
        ("prompt, sink logits", {"fa3_without_sinks", "cudnn_without_sinks"}),
        *((name, {"fa3_without_sinks"}) for name in ("prompt, window and sinks", "decode, window and sinks")),
        *((name, {"fa3"}) for name in ("chunk", "paged chunk", "skewed prompts", "decode", "unpaged skewed decode")),
        *((name, {"fa3"}) for name in ("mixed", "unpaged mixed")),
        *((name, set()) for name in ("encoder, ALiBi", "prompt, ALiBi to sink tokens", "decode, e4m3")),
        ("default", {"fa3", "flashmla"}),
        ("skewed window", {"fa3"}),
        *((name, {"fa3_bf16_cache", "flashmla"}) for name in ("bf16", "fp8_656", "fp8_640, block scales", "prefill")),
        ("fp8_584", {"flashmla"}),
        *((name, set()) for name in ("no rotary part", "bf16, two lists", "e4m3 queries")),
    ],
)
def test_gpu_peers_enter_the_cases_that_they_serve(machine, gpu_peers, name, serving):
    result = run_case(case_of((EVERY_SHAPE | QUANTISED_SHAPES)[name]), machine, gpu_peers, Options())
    assert (result.us, result.peer_errors, set(result.live_us or ())) == (1, None, serving)


@pytest.mark.parametrize(
    ("device", "live_us", "expected"),
    [
        (RECORDED_DEVICE, None, ("fa3", "recorded", 2)),
        (RECORDED_DEVICE, {"fa3": 25}, ("fa3", "live", 2.5)),
        (RECORDED_DEVICE, {"fa3": 50}, ("flashmla", "recorded", 3)),
        ("NVIDIA H200", {"fa3": 50}, ("fa3", "live", 5)),
        ("NVIDIA H100 PCIe", None, (None, None, None)),
    ],
)
def test_recorded_times_stand_in_for_absent_peers_on_their_own_gpu_only(device, live_us, expected):
    result = with_best_peer(case_of(fa3=20, flashmla=30), Result(us=10, device=device, live_us=live_us))
    assert (result.best_peer, result.best_peer_source, result.ratio) == expected

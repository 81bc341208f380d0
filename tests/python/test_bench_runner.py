"""Checking, timing and comparing one case."""

import dataclasses

import numpy as np
import pytest

import latentia as lt
from latentia.bench.cases import RECORDED_DEVICE, Case, MlaShape, Result
from latentia.bench.machines import Cpu, Timing
from latentia.bench.peers import Peer, installed_peers
from latentia.bench.runner import Options, run_case, with_best_peer
from latentia.bench.workload import Contender, Workload

SHAPE = MlaShape(heads=3, batch=3, kv_len=70)
SHAPES = {
    "default": SHAPE,
    "skewed window": dataclasses.replace(SHAPE, q_len=3, lengths="skewed", window=50, page_size=7, dtype="fp16"),
    "no rotary part": dataclasses.replace(SHAPE, heads=40, q_len=2, latent_dim=256, rope_dim=0),
}


class UntimedCpu(Cpu):
    """Makes each contender's last call, and says that the nth contender took n us."""

    timed = 0

    def __init__(self):
        super().__init__("test CPU", lt.devices()[0].processors)

    def time(self, contenders):
        self.timed += len(contenders)
        return [Timing(rank, calls[-1]()) for rank, calls in enumerate(contenders, start=1)]


def case_of(shape=SHAPE, **recorded_us):
    return Case(line={}, group="test", op="mla_decode", shape=shape, recorded_us=recorded_us)


def spoil_mla(monkeypatch, spoil, *, from_call=1):
    correct_mla, calls = lt.mla, []

    def mla(*arguments, **options):
        calls.append(correct_mla(*arguments, **options))
        if len(calls) >= from_call:
            spoil(*calls[-1])
        return calls[-1]

    monkeypatch.setattr(lt, "mla", mla)


@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_a_right_result_is_timed(shape):
    result = run_case(case_of(shape), UntimedCpu(), [], Options())
    assert result == Result(us=1, kernel=result.kernel, device="test CPU")
    assert result.kernel in [kernel.name for kernel in lt.kernels()]


@pytest.mark.parametrize(
    "spoil",
    [lambda out, _: out[-1].fill(0), lambda _, lse: lse.fill(0), lambda out, _: out[2, 0, 1].fill(np.nan)],
    ids=["output", "lse", "NaN outside the sample"],
)
def test_a_wrong_result_is_never_timed(monkeypatch, spoil):
    spoil_mla(monkeypatch, spoil)
    machine = UntimedCpu()
    result = run_case(case_of(dataclasses.replace(SHAPE, batch=8)), machine, [], Options())
    assert result.error
    assert (result.us, machine.timed) == (None, 0)


def test_a_result_that_goes_wrong_while_timed_gets_no_time(monkeypatch):
    spoil_mla(monkeypatch, lambda out, _: out.fill(0), from_call=2)
    result = run_case(case_of(), UntimedCpu(), [], Options())
    assert "differs from the reference" in result.error
    assert result.us is None


def test_a_wrong_peer_is_reported_and_not_timed():
    zeros = Contender("zeros", lambda: lambda: np.zeros((3, 1, 3, 512), np.float32))
    result = run_case(case_of(), UntimedCpu(), [Peer("careless", lambda _: [zeros])], Options())
    assert (result.us, result.live_us, result.ratio) == (1, None, None)
    assert "differs from the reference" in result.peer_errors["careless (zeros)"]


@pytest.fixture(params=[("pytorch", "torch"), ("ggml", "ggml")], ids=lambda names: names[0])
def peer(request):
    name, library = request.param
    pytest.importorskip(library)
    return next(peer for peer in installed_peers("cpu") if peer.name == name)


@pytest.mark.filterwarnings("ignore:ggml was built without")
@pytest.mark.parametrize("shape", SHAPES.values(), ids=SHAPES)
def test_every_form_of_a_peer_computes_the_same_attention(peer, shape):
    # At bf16's tolerance, so that a form's own rounding cannot fail it but a fault in its adapter does.
    work = Workload(dataclasses.replace(shape, dtype="bf16"), UntimedCpu())
    forms = list(peer.forms(work))
    assert forms
    for form in forms:
        work.check(form.to_out(form.new_call()()))


@pytest.mark.filterwarnings("ignore:ggml was built without")
def test_an_installed_peer_is_timed_live(peer):
    result = run_case(case_of(), UntimedCpu(), [peer], Options())
    assert result.live_us == {peer.name: 2}
    assert (result.best_peer, result.best_peer_source, result.ratio) == (peer.name, "live", 2)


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

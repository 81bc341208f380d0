"""`latentia roofline`: the model, the probes and the command."""

import json
import sys
from xml.etree import ElementTree

import pytest

import latentia as lt
from latentia.bench.machines import Cpu, Pace, Timing
from latentia.bench.shapes import MlaShape, SparsePrefillShape
from latentia.cli import main, roofline
from latentia.cli.timing import open_machine
from latentia.roofline import probes
from latentia.roofline.model import Roof, Roofs, place
from latentia.roofline.plot import draw

pytestmark = pytest.mark.filterwarnings("ignore:the timed threads had to wait")

GPU = Roofs(Roof(3e12, "a copy"), {"16-bit": Roof(800e12, "a product"), "int8": Roof(1500e12, "a product")})
LINES = [
    {"group": "$mine", "op": "mla_decode", "heads": 4, "batch": 2, "kv_len": 50},
    {"op": "some_new_operator"},
    {"group": "other", "op": "attention_prefill", "heads": 2, "kv_heads": 1, "dim": 32, "batch": 1, "q_len": 40},
]


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        "latentia.cli.roofline.open_machine", lambda cpu: Cpu(cpu.name, cpu.processors, Pace(0, 3, 0.001))
    )
    (tmp_path / "cases.jsonl").write_text("\n".join(map(json.dumps, LINES)))
    return lambda *options: (main(["roofline", "--cases", "cases.jsonl", *options]), *capsys.readouterr())


@pytest.fixture
def small_probes(monkeypatch):
    monkeypatch.setattr(probes, "COLD_BYTES", 1 << 20)
    monkeypatch.setattr(probes, "CPU_MATRICES", (64,))


def test_few_heads_are_bound_by_memory_and_many_by_arithmetic():
    few, many = (MlaShape(heads=heads, batch=128, kv_len=4096) for heads in (16, 256))
    point = place(few, 400, GPU)
    assert (point.bound, point.roof_us) == ("memory", pytest.approx(few.bytes_moved() / 3e6))
    assert point.of_roof == pytest.approx(point.roof_us / 400)
    point = place(many, 500, GPU)
    assert (point.bound, point.roof_us) == ("16-bit", pytest.approx(many.flops() / 800e6))
    assert point.tflops == pytest.approx(800 * point.of_roof)


def test_keys_that_are_selected_again_and_again_count_once():
    shape = SparsePrefillShape(heads=16, q_len=4096, kv_len=32768, topk=2048)
    assert shape.bytes_moved() / 3e6 > 2000  # us, which the kernel beats because the keys stay in L2
    assert place(shape, 1456, GPU).of_roof < 1


def test_a_case_gets_the_fastest_rate_that_can_do_its_arithmetic():
    emulating_cpu = Roofs(GPU.memory, {"fp32": Roof(100, ""), "16-bit": Roof(3, ""), "int8": Roof(400, "")})
    assert [emulating_cpu.rate_for(kind) for kind in ("fp32", "bf16", "int8")] == ["fp32", "fp32", "int8"]
    assert [GPU.rate_for(kind) for kind in ("fp32", "fp16", "int8")] == ["16-bit", "16-bit", "int8"]


@pytest.mark.usefixtures("small_probes")
def test_a_roof_is_the_work_of_a_call_over_its_time(monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    monkeypatch.setattr(Cpu, "time", lambda *_: [Timing(4.0, 0, None)])
    roofs = probes.measure_roofs(Cpu("cpu", 1))
    assert roofs.memory.per_second == pytest.approx(2**20 / 4e-6)
    assert {name: roof.per_second for name, roof in roofs.rates.items()} == {"fp32": pytest.approx(2 * 64**3 / 4e-6)}


def test_the_plot_joins_the_roofs_at_their_ridges_and_holds_every_point():
    point = place(MlaShape(heads=16, batch=8, kv_len=4096), 20, GPU)
    [axes] = draw("a GPU", GPU, {"mine": {7: point}}).axes
    memory, *rates = (line.get_xydata().tolist() for line in axes.lines)
    assert [start for start, _ in rates] == [pytest.approx([800 / 3, 800]), pytest.approx([500, 1500])]
    assert memory[1] == pytest.approx([500, 1500])
    assert axes.collections[0].get_offsets().tolist() == [[point.flops_per_byte, point.tflops]]
    assert [text.get_text() for text in axes.texts] == ["7"]
    assert axes.get_xlim()[0] < point.flops_per_byte


@pytest.mark.usefixtures("small_probes")
def test_the_command_prints_both_tables_and_writes_the_plot(run, tmp_path):
    status, output, _ = run("--device", "cpu")
    assert status == 0
    for text in ("GB/s", "fp32", "4h 1q 2x50", "2/1h d32 40q 1x40", "Of roof", "Skipped 1", "roofline.png"):
        assert text in output
    assert (tmp_path / "roofline.png").read_bytes().startswith(b"\x89PNG")


def test_json_gives_the_roofs_and_every_line(run, tmp_path, monkeypatch):
    monkeypatch.setattr(roofline, "measure_roofs", lambda _: GPU)
    status, output, _ = run("--device", "cpu", "--json", "--plot", "mine.svg")
    result = json.loads(output)
    timed, skipped, _ = result["cases"]
    assert (status, result["memory"]["per_second"], list(result["rates"])) == (0, 3e12, ["16-bit", "int8"])
    assert timed["of_roof"] == pytest.approx(timed["roof_us"] / timed["us"])
    assert "of_roof" not in skipped
    assert ElementTree.parse(tmp_path / "mine.svg").getroot().tag.endswith("svg")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--plot", "plot.doc"], ".png, .svg, .pdf"),
        (["--plot", "absent/plot.png"], "folder does not exist"),
        (["--group", "nine"], "the groups are $mine"),
        (["--cases", "absent.jsonl"], "No such file"),
    ],
)
def test_a_bad_option_is_explained_before_anything_is_timed(run, options, message):
    status, output, errors = run(*options)
    assert (status, output) == (2, "")
    assert message in errors


@pytest.mark.usefixtures("gpu_memory")
def test_a_gpu_has_a_roof_for_each_type_of_its_tensor_cores(run, monkeypatch):
    monkeypatch.setattr("latentia.cli.roofline.open_machine", open_machine)
    result = json.loads(run("--device", "cuda", "--json", "--group", "ungrouped")[1])
    capability = lt.devices()[1].compute_capability
    assert set(result["rates"]) == {
        name for name, least in (("16-bit", 0), ("int8", 80), ("fp8", 89)) if capability >= least
    }


@pytest.mark.usefixtures("gpu_memory")
def test_the_triton_probe_does_the_whole_product():
    torch = pytest.importorskip("torch")
    multiply = pytest.importorskip("latentia.roofline.triton_int8").multiply
    if torch.cuda.get_device_capability() != (9, 0):
        pytest.skip("the probe is for Hopper")
    a, b = probes._int8_matrices(torch, 2048, "cuda")
    out = a.int()
    multiply(a, b, out)
    assert torch.equal(out, torch._int_mm(a, b.T))

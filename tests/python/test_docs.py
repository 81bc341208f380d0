"""Runs or checks the code blocks and links of the README and docs/. A block's free names come from its page's scene."""

import inspect
import math
import re
import shlex
import subprocess
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest
import tvm_ffi.libinfo
from layers import on_each_device
from test_q8_gguf import write

import latentia as lt
from latentia import cli, tuning
from latentia.bench.cases import parse_case

torch = pytest.importorskip("torch")

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
FENCE = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)


def blocks(language):
    for page in PAGES:
        text = page.read_text()
        for match in FENCE.finditer(text):
            if match[1] == language:
                line = text.count("\n", 0, match.start()) + 1
                yield pytest.param(page.stem, textwrap.dedent(match[2]), id=f"{page.stem}_{line}")


def is_signature(block):
    return ", *," in block.values[1]


def normal(*shape):
    return torch.randn(shape, dtype=torch.bfloat16)


def integers(values):
    return torch.tensor(values, dtype=torch.int32)


def latent_scene(context=128):
    """Two requests of one query token and 16 heads, which share all their pages."""
    pool = normal(context // 64, 64, 576)
    cache, table, lengths = lt.LatentCache(pool), integers([range(len(pool))] * 2), integers([context] * 2)
    names = {"pool": pool, "cache": cache, "page_table": table, "kv_lengths": lengths, "scale": 0.07}
    names |= {"q_latent": normal(2, 1, 16, 512), "q_rope": normal(2, 1, 16, 64), "sinks": torch.zeros(16)}
    names |= {"latent": normal(2, 512), "rope": normal(2, 64), "slots": integers([0, 1]), "positions": integers([0, 1])}
    names |= {"cos": torch.ones(context, 32), "sin": torch.zeros(context, 32)}
    names |= {"kv_offsets": integers([0, 3, 5]), "total": 5}
    names |= {"pages": torch.zeros(2, 64, 656, dtype=torch.uint8), "indices": integers([[range(64)]] * 2)}
    names["out_a"], names["lse_a"] = names["out_b"], names["lse_b"] = normal(2, 16, 512), torch.zeros(2, 16)
    return names


def api_scene():
    """Its cache starts uninitialised, so every key that is read must be appended."""
    keys = 128
    return latent_scene(keys) | {"latent": normal(keys, 512), "rope": normal(keys, 64), "slots": integers(range(keys))}


def attention_scene():
    names = latent_scene() | {"q": normal(2, 1, 16, 64), "k": normal(2, 1, 2, 64), "v": normal(2, 1, 2, 64)}
    return names | {"k_cache": normal(2, 64, 2, 64), "v_cache": normal(2, 64, 2, 64)}


def sparse_scene():
    names = latent_scene()
    cache, indices = lt.LatentCache(torch.zeros(2, 64, 584, dtype=torch.uint8), "fp8_584"), names["indices"]
    second = {"recent": cache, "compressed": cache, "recent_indices": indices, "compressed_indices": indices}
    return names | second | {"q": normal(2, 1, 16, 512)}


def dual_path_scene():
    names = latent_scene(8704) | {"q": normal(2, 1, 16, 128), "w_k": normal(16, 512, 128), "w_v": normal(16, 512, 128)}
    keys = [names[name] for name in ("cache", "page_table", "kv_lengths")]
    return names | {"S": 1, "expanded": lt.ExpandedCache.of_newest(*keys, 64, names["w_k"], names["w_v"])}


def q8_scene():
    blocks = lt.Q8Matrix.quantize(normal(64, 64).cpu().float().numpy()).to_blocks()
    write(Path("model.gguf"), {"blk.0.ffn_up.weight": blocks})
    experts = lt.Q8Matrix.quantize(normal(3, 64, 64))
    names = {"x": normal(2, 64), "hidden": normal(2, 2, 64), "ids": integers([[0, 1], [2, 1]])}
    return names | {"w_gate_up": experts, "w_down": experts}


def transformers_scene():
    import tiny_models

    model = tiny_models.eager_model("llama", eos_token_id=list(range(1, tiny_models.VOCABULARY)))
    model.save_pretrained("model")
    names = {"AutoModelForCausalLM": tiny_models.transformers.AutoModelForCausalLM, "name": "model"}
    return names | {"model": model.bfloat16(), "inputs": {"input_ids": torch.tensor([[1, 2, 3]])}}


def tuning_scene():
    names = attention_scene()
    return {"model": SimpleNamespace(step=lambda: lt.attention(names["q"], names["k"], names["v"]))}


SCENES = {
    "README": lambda: attention_scene() | q8_scene(),
    "api": api_scene,
    "attention": attention_scene,
    "dual_path": dual_path_scene,
    "q8_matmul": q8_scene,
    "sparse_mla": sparse_scene,
    "transformers": transformers_scene,
    "tuning": tuning_scene,
}


@pytest.fixture
def alone(monkeypatch, tmp_path):
    """An empty folder and a world of one rank. What a block sets for the process is put back."""
    monkeypatch.chdir(tmp_path)
    for name, value in {"RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    folder = tuning.folder()
    yield
    tuning.set_folder(folder)
    if torch.distributed.is_initialized():
        torch.distributed.destroy_process_group()


@pytest.mark.usefixtures("alone")
@pytest.mark.parametrize(("page", "code"), [block for block in blocks("python") if not is_signature(block)])
@on_each_device
def test_python_runs_and_gives_finite_results(page, code, device):
    if device != "cpu" and '"gloo"' in code:
        pytest.skip("this example is for the CPU")
    if page == "transformers":
        code = code.replace(" cache=", f" {pytest.importorskip('tiny_models').CACHE}=")
    with torch.device(device):
        names = {"lt": lt, "math": math, "torch": torch} | SCENES.get(page, latent_scene)()
        exec(code.replace('"cuda"', f'"{device}"'), names)
    assert all(names[result].isfinite().all() for result in {"out", "lse", "y", "down"} & names.keys())


@pytest.mark.parametrize(("page", "code"), [*filter(is_signature, blocks("python"))])
def test_signatures_list_real_parameters_in_order(page, code):
    signatures = re.findall(r"lt\.([\w.]+)\((.*?)\)", code, re.DOTALL)
    assert signatures
    for name, listed in signatures:
        function = eval(f"lt.{name}")
        real = inspect.signature(function).parameters
        names = re.findall(r"(?:^|,)\s*(\w+)", listed)
        assert names == [parameter for parameter in real if parameter in names], name


@pytest.mark.parametrize(("page", "code"), [block for block in blocks("sh") if "latentia " in block.values[1]])
def test_commands_parse(page, code, monkeypatch):
    for module in filter(inspect.ismodule, vars(cli).values()):
        monkeypatch.setattr(module, "run", lambda _: 0, raising=False)
    commands = [shlex.split(line, comments=True) for line in code.splitlines() if line.startswith("latentia ")]
    assert [cli.main(words[1 : words.index(">") if ">" in words else None]) for words in commands] == [0] * len(
        commands
    )


@pytest.mark.parametrize(("page", "code"), [block for block in blocks("json") if '"op"' in block.values[1]])
def test_case_files_parse(page, code):
    assert all(parse_case(line).shape for line in code.splitlines())


def test_cpp_compiles():
    tensors = "pages latent rope slots q q_rope table lengths out lse workspace bytes indices k v k_pages v_pages"
    tensors += " cos sin sinks data blocks x"
    parameters = "".join(f"DLTensor {name}, " for name in tensors.split()) + "void* stream, float scale, int rows"
    bodies = "".join(f"{{\n{block.values[1]}}}\n" for block in blocks("cpp"))
    source = f"#include <latentia/latentia.h>\nvoid snippets({parameters}) {{\n{bodies}}}"
    includes = [f"-I{ROOT / 'include'}", f"-I{tvm_ffi.libinfo.find_dlpack_include_path()}"]
    command = ["c++", "-std=c++20", "-fsyntax-only", *includes, "-xc++", "-"]
    compiler = subprocess.run(command, input=source, text=True, capture_output=True)
    assert compiler.returncode == 0, compiler.stderr


def anchors(page):
    headings = re.findall(r"^#+ (.*)", FENCE.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", [*PAGES, ROOT / "CHANGELOG.md"], ids=lambda page: page.stem)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", FENCE.sub("", page.read_text())):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"

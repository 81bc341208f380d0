"""The vLLM plugin: in vLLM's layers on two CPU processes and on one GPU, and in whole engines on the CPU.

Without vLLM, only its warning is tested.
"""

import importlib
import json
import os
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import numpy as np
import pytest
from conftest import ON_GPU
from ranks import processes

from latentia.integrations import require
from latentia.integrations import vllm as plugin

CONTEXT_PARALLEL = {"decode_context_parallel_size": 2}
ALL_TO_ALL = CONTEXT_PARALLEL | {"dcp_comm_backend": "a2a"}
SPECULATIVE = {"speculative_config": {"method": "ngram", "num_speculative_tokens": 2}}


@pytest.mark.parametrize("installed", [None, "0.11.0"])
def test_another_release_gets_a_warning_and_keeps_running(monkeypatch, caplog, installed):
    def version(package):
        if installed is None:
            raise metadata.PackageNotFoundError(package)
        return installed

    monkeypatch.setattr(metadata, "version", version)
    plugin.register()
    assert f"pip install 'vllm{plugin.VLLM_VERSIONS}'" in caplog.text


def scenario(device, name, *arguments):
    os.environ["LATENTIA_TEST_DEVICE"] = device
    return getattr(importlib.import_module("vllm_scenarios"), name)(*arguments)


@pytest.fixture(scope="module")
def needs_vllm():
    try:
        require("vllm", plugin.VLLM_VERSIONS, extra="vllm")
    except ImportError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="module", params=["cpu", pytest.param("cuda", marks=ON_GPU)])
def run(request, tmp_path_factory, needs_vllm):
    ranks = 2 if request.param == "cpu" else 1

    def run_scenario(name, arguments, *others):
        if arguments.get("decode_context_parallel_size", 1) > ranks:
            pytest.skip("context parallelism is tested on the CPU")
        run(scenario, request.param, name, arguments, *others)

    with processes(ranks, tmp_path_factory.mktemp("group"), []) as run:
        yield run_scenario


def test_registering_again_changes_nothing(run):
    run("registered_again", {})


@pytest.mark.parametrize(
    ("arguments", "options"),
    [
        pytest.param({}, {"window": 16}, id="gpt-oss"),
        pytest.param({"kv_cache_dtype": "fp8"}, {"window": 16}, id="fp8"),
        pytest.param({}, {"softcap": 2.0, "alibi_slopes": np.float32([0.5, 0.2, 0.1, 0])}, id="soft cap and ALiBi"),
        pytest.param(CONTEXT_PARALLEL, {"softcap": 2.0}, id="context parallel"),
        pytest.param(ALL_TO_ALL | {"kv_cache_dtype": "fp8"}, {}, id="all to all"),
    ],
)
def test_attention_with_sinks(run, arguments, options):
    run("attention_with_sinks", arguments, options)


@pytest.mark.parametrize("layout", ["LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"])
def test_attention_reads_every_cache_layout(run, layout):
    run("attention_with_sinks", {}, {}, layout)


@pytest.mark.parametrize(
    ("arguments", "steps"),
    [
        pytest.param({}, [[70, 1], [1, 1, 20], [1, 1, 1]], id="decode"),
        pytest.param({"kv_cache_dtype": "fp8"}, [[70, 1], [1, 1, 20], [1, 1, 1]], id="fp8"),
        pytest.param(CONTEXT_PARALLEL | {"kv_cache_dtype": "fp8"}, [[1, 140], [1, 1]], id="fp8, context parallel"),
        pytest.param(SPECULATIVE, [[70, 9], [3, 1, 20], [3, 3, 3]], id="speculative"),
        pytest.param(CONTEXT_PARALLEL, [[1, 140], [1, 1, 20], [1, 1, 1]], id="context parallel"),
    ],
)
def test_dense_mla(run, arguments, steps):
    run("latent_attention", arguments, steps)


@pytest.mark.parametrize(
    "arguments",
    [
        pytest.param({}, id="bf16"),
        pytest.param({"kv_cache_dtype": "fp8_ds_mla"}, id="fp8_ds_mla"),
        pytest.param({"kv_cache_dtype": "fp8"}, id="fp8"),
        pytest.param(CONTEXT_PARALLEL | {"kv_cache_dtype": "fp8_ds_mla"}, id="context parallel"),
    ],
)
def test_sparse_mla(run, arguments):
    run("latent_attention", arguments, [[1, 150], [2, 5, 9], [1, 1, 1]], 128)


def test_sparse_mla_after_the_dense_prefill_of_a_short_prompt(run):
    run("latent_attention", {}, [[1, 150], [1, 1]], 256)


@pytest.mark.parametrize(
    ("backend", "arguments", "options", "message"),
    [
        ("LATENTIA", {}, {"head_size": 512}, "head_size not supported"),
        ("LATENTIA", {}, {"attn_type": "encoder_only"}, "encoder_only not supported"),
        ("LATENTIA", {"kv_cache_dtype": "fp8_e5m2"}, {}, "kv_cache_dtype not supported"),
        ("LATENTIA", CONTEXT_PARALLEL, {"per_layer_sliding_window": 8}, "sliding_window is 8.*context parallelism"),
        ("LATENTIA_MLA", {}, {}, "non-MLA not supported"),
        ("LATENTIA_MLA_SPARSE", {"kv_cache_dtype": "fp8_ds_mla"}, {}, "fp8_ds_mla needs a bfloat16 model"),
    ],
)
def test_refuses_when_the_model_is_built(run, backend, arguments, options, message):
    run("refused", arguments, backend, options, message)


TWO_RANKS = {"tensor_parallel_size": 2}


@pytest.mark.parametrize(
    ("model_type", "arguments"),
    [
        pytest.param("llama", {"dtype": "float16"}, id="llama in fp16"),
        pytest.param("llama", {"kv_cache_dtype": "fp8"}, id="fp8"),
        pytest.param("llama", {"pipeline_parallel_size": 2}, id="pipeline"),
        pytest.param("gemma2", TWO_RANKS, id="windows and a soft cap"),
        pytest.param("qwen3", TWO_RANKS | CONTEXT_PARALLEL, id="context parallel"),
        pytest.param("deepseek_v3", TWO_RANKS, id="deepseek"),
    ],
)
def test_whole_engine_matches_transformers(needs_vllm, model_type, arguments):
    arguments = arguments | {"attention_backend": "LATENTIA_MLA" if model_type == "deepseek_v3" else "LATENTIA"}
    command = [sys.executable, Path(__file__).with_name("vllm_engine.py"), model_type, json.dumps(arguments)]
    subprocess.run(command, check=True, timeout=300)

"""A whole vLLM engine serves a small model, whose log-probabilities must be those of transformers' eager attention.

usage: vllm_engine.py MODEL_TYPE ENGINE_ARGUMENTS_AS_JSON
"""

from vllm_platform import BarePlatform  # isort: skip (it must come before vLLM)

import json
import os
import sys
import tempfile

import torch
import vllm.platforms
from tiny_models import VOCABULARY, eager_model
from vllm.platforms.cpu import CpuPlatform
from vllm.platforms.interface import Platform, PlatformEnum

CHANGES = {
    "deepseek_v3": {"qk_nope_head_dim": 128, "qk_rope_head_dim": 64, "v_head_dim": 128, "head_dim": 64},
    "qwen3": {"num_key_value_heads": 1},  # context parallelism needs ranks that share a KV head
}


class CpuEnginePlatform(BarePlatform, CpuPlatform):
    """Its worker runs the GPU's model runner, with the Triton kernels interpreted."""

    _enum = PlatformEnum.CPU
    get_device_communicator_cls = Platform.get_device_communicator_cls

    @classmethod
    def check_and_update_config(cls, vllm_config):
        vllm_config.parallel_config.worker_cls = "vllm.v1.worker.cpu_worker.CPUWorker"


os.environ |= {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_CPU_OMP_THREADS_BIND": "nobind"}
vllm.platforms.current_platform = CpuEnginePlatform()
torch.ops._C.init_cpu_memory_env = lambda nodes: None  # a compiled extension's, which only places memory

from vllm import EngineArgs, LLMEngine, SamplingParams  # noqa: E402


def generate(engine, prompts):
    sampling = SamplingParams(temperature=0, max_tokens=6, logprobs=0, detokenize=False)
    for index, prompt in enumerate(prompts):
        engine.add_request(str(index), {"type": "token", "prompt_token_ids": prompt}, sampling)
    latest = {}
    while engine.has_unfinished_requests():
        latest |= {result.request_id: result for result in engine.step()}
    return [latest[str(index)] for index in range(len(prompts))]


@torch.no_grad()
def largest_error(model, result):
    prompt, [made] = result.prompt_token_ids, result.outputs
    logits = model(torch.tensor([[*prompt, *made.token_ids]])).logits[0, len(prompt) - 1 : -1]
    steps = zip(made.token_ids, made.logprobs, logits.log_softmax(-1), strict=True)
    return max(abs(theirs[token].logprob - exact[token].item()) for token, theirs, exact in steps)


def main(model_type, arguments):
    model = eager_model(model_type, **CHANGES.get(model_type, {}))
    with tempfile.TemporaryDirectory() as folder:
        model.bfloat16().save_pretrained(folder)
        common = {
            "skip_tokenizer_init": True, "enforce_eager": True, "max_model_len": 128, "max_num_seqs": 4,
            "max_num_batched_tokens": 32, "block_size": 16, "kv_cache_memory_bytes": 1 << 22, "async_scheduling": False,
            "compilation_config": {"custom_ops": ["none"]}, "kernel_config": {"enable_jit_warmup": False},
        }  # fmt: skip
        engine = LLMEngine.from_engine_args(EngineArgs(folder, **common | arguments))
    # The long prompt takes two steps beside the others' decodes, and its pages then serve the last request.
    prompts = [torch.randint(1, VOCABULARY, (length,)).tolist() for length in (3, 50, 20)]
    results = generate(engine, prompts) + generate(engine, [prompts[1] + prompts[0]])
    engine.engine_core.shutdown()
    assert results[-1].num_cached_tokens >= 32
    errors = [largest_error(model.float(), result) for result in results]
    print("errors in log-probability:", errors)
    assert max(errors) < (0.4 if "kv_cache_dtype" in arguments else 0.08)


if __name__ == "__main__":
    main(sys.argv[1], json.loads(sys.argv[2]))

"""One vLLM worker's attention, built by vLLM's own configuration, planner and runner code. For child processes."""

from vllm_platform import DEVICE, BarePlatform  # isort: skip (it must come before vLLM)

import contextlib
import itertools
import json
import tempfile
from pathlib import Path

import torch
import vllm.platforms

vllm.platforms.current_platform = BarePlatform()

from vllm.config import set_current_vllm_config  # noqa: E402
from vllm.distributed import parallel_state  # noqa: E402
from vllm.engine.arg_utils import EngineArgs  # noqa: E402
from vllm.forward_context import set_forward_context  # noqa: E402
from vllm.model_executor.models import ModelRegistry  # noqa: E402
from vllm.utils.torch_utils import set_default_torch_dtype  # noqa: E402
from vllm.v1.attention.backends import utils as backend_utils  # noqa: E402
from vllm.v1.core import kv_cache_planning  # noqa: E402
from vllm.v1.worker.gpu import attn_utils  # noqa: E402

MAX_LENGTH, REQUESTS, POOL_BYTES = 256, 4, 1 << 23


class AttentionOnly(torch.nn.Module):
    """What vLLM asks of a text model's class. Naming it spares the import of a real one."""

    def __init__(self, vllm_config, prefix=""): ...
    def embed_input_ids(self, input_ids): ...
    def forward(self, input_ids, positions): ...
    def compute_logits(self, hidden_states): ...


ModelRegistry.register_model("AttentionOnly", AttentionOnly)


@contextlib.contextmanager
def configured(model, **arguments):
    """Yields the VllmConfig of these engine arguments, with every process as a tensor-parallel rank."""
    rank, ranks = torch.distributed.get_rank(), torch.distributed.get_world_size()
    with tempfile.TemporaryDirectory() as folder:
        (Path(folder) / "config.json").write_text(json.dumps(model | {"architectures": ["AttentionOnly"]}))
        config = EngineArgs(
            folder, dtype="bfloat16", max_model_len=MAX_LENGTH, max_num_batched_tokens=MAX_LENGTH,
            max_num_seqs=REQUESTS, skip_tokenizer_init=True, enforce_eager=True, tensor_parallel_size=ranks,
            distributed_executor_backend="mp", **arguments,
        ).create_engine_config()  # fmt: skip
    with set_current_vllm_config(config), set_default_torch_dtype(torch.bfloat16), torch.inference_mode():
        parallel_state.init_distributed_environment(ranks, rank, local_rank=rank, backend="gloo")
        shards = config.parallel_config.decode_context_parallel_size
        parallel_state.initialize_model_parallel(ranks, decode_context_model_parallel_size=shards)
        try:
            yield config
        finally:
            parallel_state.destroy_model_parallel()


class Runner:
    """Allocates the caches of the layers that have been made, and stands in for the scheduler."""

    def __init__(self, config):
        self.config, device = config, torch.device(DEVICE)
        layers = attn_utils.get_kv_cache_layer_configs(config)
        modules = config.compilation_config.static_forward_context
        layouts = backend_utils.get_supported_kv_cache_layouts([each.get_attn_backend() for each in modules.values()])
        backend_utils.resolve_kv_cache_layout(config, [[each.name for each in layouts]], layers.values())
        groups = kv_cache_planning.get_global_kv_cache_groups(config, [layers])
        _, [self.plan] = kv_cache_planning.plan_kv_cache(config, [layers], [POOL_BYTES], groups)
        self.groups, _, self.block_sizes = attn_utils.init_attn_backend(self.plan, config, device)
        caches = attn_utils.init_kv_cache(modules, self.plan, device, self.block_sizes, config)
        for cache in caches.values():
            cache.view(torch.uint8).fill_(0xFF)  # NaN
        blocks = MAX_LENGTH // min(self.block_sizes)
        ids = 1 + torch.randperm(self.plan.num_blocks - 1, dtype=torch.int32)
        self.tables = ids[: len(self.groups) * REQUESTS * blocks].view(-1, REQUESTS, blocks)
        self.lengths, self._buffers = [0] * REQUESTS, {}

    def persistent(self, name, values):
        """The values on the device, at the same address in every step in which they have this shape."""
        return self._buffers.setdefault((name, values.shape), torch.empty_like(values, device=DEVICE)).copy_(values)

    def step(self, new_tokens, padding):
        """Gives request i `new_tokens[i]` more. Returns each token's request and position, and a maker of the context.

        The batch ends with `padding` empty requests and unused tokens, as for a CUDA graph.
        """
        counts = [*new_tokens, *[0] * padding]
        tokens = [(i, self.lengths[i] + offset) for i, count in enumerate(counts) for offset in range(count)]
        requests, positions = torch.tensor(tokens).unbind(1)
        self.lengths = [sum(pair) for pair in itertools.zip_longest(self.lengths, counts, fillvalue=0)]
        lengths = torch.tensor(self.lengths[: len(counts)], dtype=torch.int32)
        starts = torch.tensor([0, *itertools.accumulate(counts)], dtype=torch.int32)
        shards, shard = parallel_state.get_dcp_world_size_and_rank()
        slots = torch.full((len(self.groups), len(tokens) + padding), -1)
        for group, (table, size) in enumerate(zip(self.tables, self.block_sizes, strict=True)):
            local = positions // shards
            own_slots = table[requests, local // size] * size + local % size
            slots[group, : len(tokens)] = own_slots.where(positions % shards == shard, -1)
        slots = self.persistent("slots", slots)
        metadata = attn_utils.build_attn_metadata(
            self.groups,
            num_reqs=len(counts),
            num_tokens=slots.shape[1],
            query_start_loc_gpu=self.persistent("starts", starts),
            query_start_loc_cpu=starts,
            max_query_len=max(counts),
            seq_lens=self.persistent("lengths", lengths),
            seq_lens_cpu_upper_bound=lengths,
            dcp_local_seq_lens=self.persistent("local", backend_utils.get_dcp_local_seq_lens(lengths, shards, shard)),
            max_seq_len=max(self.lengths),
            block_tables=self.persistent("tables", self.tables[:, : len(counts)]),
            slot_mappings=slots,
            kv_cache_config=self.plan,
            for_cudagraph_capture=padding > 0,
        )
        by_layer = attn_utils.build_slot_mappings_by_layer(slots, self.plan)
        return (requests, positions), lambda: set_forward_context(metadata, self.config, slot_mapping=by_layer)

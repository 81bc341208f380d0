"""LLM inference kernels for any tensor that speaks DLPack. docs/api.md has the conventions and limits."""

from latentia._append_kv import append_kv
from latentia._attention import attention, plan_attention
from latentia._cache import LatentCache
from latentia._inventory import DeviceInfo, KernelInfo, __version__, backends, devices, kernels
from latentia._merge import merge
from latentia._mla import mla, plan_mla
from latentia._operator import Plan
from latentia._sparse_mla import plan_sparse_mla, sparse_mla

__all__ = [
    "DeviceInfo",
    "KernelInfo",
    "LatentCache",
    "Plan",
    "__version__",
    "append_kv",
    "attention",
    "backends",
    "devices",
    "kernels",
    "merge",
    "mla",
    "plan_attention",
    "plan_mla",
    "plan_sparse_mla",
    "sparse_mla",
]

"""LLM inference kernels for any tensor that speaks DLPack. docs/api.md has the conventions and limits."""

from latentia._attention import MlaPlan
from latentia._cache import LatentCache
from latentia._inventory import DeviceInfo, KernelInfo, __version__, backends, devices, kernels
from latentia._merge import merge
from latentia._mla import mla, plan_mla
from latentia._sparse_mla import plan_sparse_mla, sparse_mla

__all__ = [
    "DeviceInfo",
    "KernelInfo",
    "LatentCache",
    "MlaPlan",
    "__version__",
    "backends",
    "devices",
    "kernels",
    "merge",
    "mla",
    "plan_mla",
    "plan_sparse_mla",
    "sparse_mla",
]

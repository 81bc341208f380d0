"""The examples' tensors: PyTorch's on a GPU and NumPy's on the CPU. Latentia takes any that support DLPack."""

import importlib.util
from typing import Any

import ml_dtypes
import numpy as np

import latentia as lt

cpu, *gpus = lt.devices()
on_gpu = bool(gpus and importlib.util.find_spec("torch"))
if on_gpu:
    import torch
elif gpus:
    print("Install PyTorch to run this example on the GPU.")
device = gpus[0] if on_gpu else cpu
rng = np.random.default_rng(0)


def to_device(array: Any) -> Any:
    return torch.from_numpy(array).cuda() if on_gpu else array


def to_host(tensor: Any) -> Any:
    if on_gpu and tensor.dtype == torch.bfloat16:
        return tensor.cpu().view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.cpu().numpy() if on_gpu else tensor


def bf16(tensor: Any) -> Any:
    return tensor.bfloat16() if on_gpu else tensor.astype(ml_dtypes.bfloat16)


def normal(*shape: int) -> Any:
    return to_device(rng.standard_normal(shape, np.float32))


def synchronize() -> None:
    if on_gpu:
        torch.cuda.synchronize()

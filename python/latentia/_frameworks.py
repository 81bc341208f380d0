"""How each array library lends its memory, allocates results and orders its work on a GPU."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
import tvm_ffi

from latentia._native import library

try:
    import torch
except ImportError:
    torch = None

Tensor: TypeAlias = Any  # anything with `__dlpack__`

_DLPACK_VERSION = (1, 0)
_DLPACK_GPUS = (2, 13)  # CUDA, and its managed memory
_DLPACK_DEFAULT_STREAM = 1
_DLPACK_NO_WAIT = -1
# The dtypes that NumPy and CuPy cannot export: the integers that stand in for each, and its DLPack type code.
_STAND_INS = {np.dtype(ml_dtypes.bfloat16): (np.uint16, 4), np.dtype(ml_dtypes.float8_e4m3fn): (np.uint8, 10)}


def _numpy_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)


class Framework:
    """Any DLPack producer. Its streams are unknown, so a call on a GPU waits for its own work before it returns."""

    orders_own_work = False
    has_views = False  # slicing and reshaping share memory

    def export(self, name: str, tensor: Tensor, stream: int | None) -> Tensor:
        """The tensor in a form that the compiled library takes."""
        options = {"stream": stream or _DLPACK_DEFAULT_STREAM} if is_on_gpu(tensor) else {}
        try:
            capsule = tensor.__dlpack__(max_version=_DLPACK_VERSION, **options)
        except TypeError:  # the protocol's way to find a producer from before version 1
            capsule = tensor.__dlpack__(**options)
        return tvm_ffi.from_dlpack(capsule)

    def is_writable(self, tensor: Tensor) -> bool:
        # The unversioned protocol has no read-only flag, so producers refuse it for such memory.
        try:
            tensor.__dlpack__()
        except BufferError:
            return False
        return True

    def empty(self, like: Tensor, shape: tuple[int, ...], dtype: str) -> Tensor:
        if hasattr(like, "__array_namespace__"):
            namespace = like.__array_namespace__()
            return namespace.empty(shape, dtype=getattr(namespace, dtype), device=like.device)
        if is_on_gpu(like):
            raise TypeError(f"results of type {type(like).__name__} cannot be allocated on a GPU; pass out and lse")
        return np.empty(shape, _numpy_dtype(dtype))

    def to_host(self, tensor: Tensor) -> np.ndarray[Any, Any]:
        """A uint8 tensor as a NumPy array, which may share its memory."""
        return np.from_dlpack(tensor, device="cpu")

    def from_host(self, like: Tensor, array: np.ndarray[Any, Any]) -> Tensor:
        """The reverse, on the device of `like`."""
        if hasattr(like, "__array_namespace__"):
            return like.__array_namespace__().asarray(array, device=like.device)
        if is_on_gpu(like):
            raise TypeError(f"tensors of type {type(like).__name__} cannot be allocated on a GPU")
        return array

    def current_stream(self, like: Tensor) -> int | None:
        """None leaves it to tvm-ffi, which knows PyTorch's and otherwise gives the default stream."""
        return None

    def stream_for_others(self, like: Tensor) -> int | None:
        """The stream that was left to tvm-ffi, for another library that must order its own work with it."""
        return None

    def use_stream(self, like: Tensor, stream: Any, handle: int) -> AbstractContextManager[Any]:
        """Makes a stream current, so that the memory allocated for a call is ordered with the call's work."""
        return contextlib.nullcontext()


class _Jax(Framework):
    def is_writable(self, tensor: Tensor) -> bool:
        return False

    def to_host(self, tensor: Tensor) -> np.ndarray[Any, Any]:
        return np.array(tensor)


class _NumPy(Framework):
    orders_own_work = True
    has_views = True

    def export(self, name: str, tensor: Tensor, stream: int | None) -> Tensor:
        if tensor.dtype in _STAND_INS:
            integers, code = _STAND_INS[tensor.dtype]
            return library.retype(self._export_plain(tensor.view(integers)), code)
        return self._export_plain(tensor)

    def _export_plain(self, tensor: Tensor) -> Tensor:
        return tvm_ffi.from_dlpack(tensor.__dlpack__(max_version=_DLPACK_VERSION))

    def is_writable(self, tensor: Tensor) -> bool:
        return bool(tensor.flags.writeable)

    def empty(self, like: Tensor, shape: tuple[int, ...], dtype: str) -> Tensor:
        return np.empty(shape, _numpy_dtype(dtype))


class _CuPy(_NumPy):
    def __init__(self) -> None:
        self._cupy = sys.modules["cupy"]

    def _export_plain(self, tensor: Tensor) -> Tensor:
        return tvm_ffi.from_dlpack(tensor.__dlpack__(stream=_DLPACK_NO_WAIT))

    def is_writable(self, tensor: Tensor) -> bool:
        return True

    def empty(self, like: Tensor, shape: tuple[int, ...], dtype: str) -> Tensor:
        with like.device:
            return self._cupy.empty(shape, _numpy_dtype(dtype))

    def to_host(self, tensor: Tensor) -> np.ndarray[Any, Any]:
        return np.asarray(tensor.get())

    def from_host(self, like: Tensor, array: np.ndarray[Any, Any]) -> Tensor:
        with like.device:
            return self._cupy.asarray(array)

    def current_stream(self, like: Tensor) -> int | None:
        return int(self._cupy.cuda.get_current_stream(like.device.id).ptr)

    @contextlib.contextmanager
    def use_stream(self, like: Tensor, stream: Any, handle: int) -> Iterator[None]:
        cuda = self._cupy.cuda
        with like.device, stream if isinstance(stream, cuda.Stream) else cuda.ExternalStream(handle, like.device.id):
            yield


class _PyTorch(Framework):
    orders_own_work = True
    has_views = True

    def export(self, name: str, tensor: Tensor, stream: int | None) -> Tensor:
        if tensor.is_meta or tensor.layout is not torch.strided:
            raise ValueError(f"{name} is a {tensor.layout} tensor on {tensor.device}; it must be dense and hold memory")
        if not tensor.requires_grad:
            return tensor
        if torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires grad, but Latentia has no backward pass; detach it, or call under torch.no_grad()"
            )
        return tensor.detach()

    def is_writable(self, tensor: Tensor) -> bool:
        return True

    def empty(self, like: Tensor, shape: tuple[int, ...], dtype: str) -> Tensor:
        return torch.empty(shape, dtype=getattr(torch, dtype), device=like.device)

    def to_host(self, tensor: Tensor) -> np.ndarray[Any, Any]:
        return np.asarray(tensor.cpu())

    def from_host(self, like: Tensor, array: np.ndarray[Any, Any]) -> Tensor:
        return torch.from_numpy(array).to(like.device)

    def stream_for_others(self, like: Tensor) -> int | None:
        return int(torch.cuda.current_stream(like.device).cuda_stream) if like.is_cuda else None

    def use_stream(self, like: Tensor, stream: Any, handle: int) -> AbstractContextManager[Any]:
        if isinstance(stream, torch.cuda.Stream):
            if stream.device != like.device:
                raise ValueError(f"stream is on {stream.device} and the tensors on {like.device}; they must agree")
        elif handle in (0, _DLPACK_DEFAULT_STREAM):
            stream = torch.cuda.default_stream(like.device)
        else:
            stream = torch.cuda.ExternalStream(handle, like.device)
        scope: AbstractContextManager[Any] = torch.cuda.stream(stream)
        return scope


_FRAMEWORKS = {"torch": _PyTorch, "numpy": _NumPy, "cupy": _CuPy, "jax": _Jax, "jaxlib": _Jax}


@functools.cache
def _framework_of_type(kind: type) -> Framework | None:
    if not hasattr(kind, "__dlpack__"):
        return None
    packages = (base.__module__.partition(".")[0] for base in kind.__mro__)
    return next((_FRAMEWORKS[package] for package in packages if package in _FRAMEWORKS), Framework)()


def framework_of(name: str, tensor: Tensor) -> Framework:
    kind: type = type(tensor)
    framework = _framework_of_type(kind)
    if framework is None:
        raise TypeError(f"{name} is of type {kind.__name__}; it must be a tensor that supports DLPack")
    return framework


def tensor_on(name: str, device: Any) -> Tensor:
    """A tensor that stands for a PyTorch device or its name. Any other tensor stands for its own kind and device."""
    if hasattr(device, "__dlpack__"):
        return device
    if torch is not None and isinstance(device, str | int | torch.device):
        return torch.empty(0, device=device)
    if device == "cpu":
        return np.empty(0)
    raise TypeError(f"{name} is {device!r}; it must be a tensor or, with PyTorch installed, a device")


def is_on_gpu(tensor: Tensor) -> bool:
    return tensor.__dlpack_device__()[0] in _DLPACK_GPUS


# With DLPack's C exchange, tvm-ffi gets a tensor, its stream and its allocator without entering Python.
DIRECT_TYPE = torch.Tensor if torch is not None and hasattr(torch.Tensor, "__dlpack_c_exchange_api__") else None


def is_plain(tensor: Tensor) -> bool:
    """Whether the compiled library takes it as it is."""
    return (
        type(tensor) is DIRECT_TYPE and tensor.layout is torch.strided and not (tensor.requires_grad or tensor.is_meta)
    )


# True only in the code that torch.compile traces. Without PyTorch, bool() is the cheapest function that says False.
is_compiling: Callable[[], bool] = bool if torch is None else torch.compiler.is_dynamo_compiling


def contiguous_like(tensor: Tensor, width: int | None) -> Tensor:
    """For a tensor of DIRECT_TYPE. A `width` replaces its last dimension."""
    if width is not None:
        return tensor.new_empty(*tensor.shape[:-1], width)  # PyTorch parses a tuple more slowly
    return torch.empty_like(tensor, memory_format=torch.contiguous_format)

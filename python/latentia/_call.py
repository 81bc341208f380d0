"""What every operator does round its compiled function: convert tensors, allocate results and choose the stream."""

from contextlib import AbstractContextManager
from types import TracebackType
from typing import Any, Self

import numpy as np

from latentia._frameworks import Tensor, framework_of, is_compiling, is_on_gpu, is_plain
from latentia._native import library

DTYPE_OF_FORMAT = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_WRITTEN = frozenset(("out", "workspace", "lse", "max_logits", "k_cache", "v_cache", "new_lengths"))


def dtype_name(dtype: Any) -> str:
    """The name of a dtype of any array library, such as "bfloat16"."""
    if isinstance(dtype, type):
        return np.dtype(dtype).name
    name = str(dtype).removeprefix("torch.")
    return DTYPE_OF_FORMAT.get(name, name)


def stream_handle(stream: Any) -> int:
    if type(stream) is int and 0 <= stream < 1 << 63:
        return stream
    for attribute in ("cuda_stream", "ptr"):  # PyTorch's and CuPy's
        if hasattr(stream, attribute):
            return int(getattr(stream, attribute))
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    raise TypeError(f"stream is {stream!r}; it must be a CUDA stream, or its handle as an int")


class Call:
    """The scope of one call. `first` decides its device, its default stream and the kind of its results."""

    __slots__ = ("_first", "_stream_scope", "_unordered", "framework", "stream")

    library: Any = library  # the compiled functions

    def __init__(self, name: str, first: Tensor, stream: Any) -> None:
        self._first = first
        self.framework = framework_of(name, first)
        self._stream_scope: AbstractContextManager[Any] | None = None
        self._unordered: Tensor = None  # a tensor whose owner will not wait for our stream
        if stream is None:
            self.stream = self.framework.current_stream(first)
            return
        self.stream = stream_handle(stream)
        if is_on_gpu(first):
            self._stream_scope = self.framework.use_stream(first, stream, self.stream)

    def __enter__(self) -> Self:
        if self._stream_scope is not None:
            self._stream_scope.__enter__()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        if self._stream_scope is not None:
            self._stream_scope.__exit__(kind, error, trace)
        if self._unordered is not None and error is None:
            library.synchronize(self._unordered, self.stream)

    def read(self, name: str, tensor: Tensor) -> Tensor:
        """Converts a tensor for the compiled library. None stays None."""
        if tensor is None or is_plain(tensor):
            return tensor
        framework = framework_of(name, tensor)
        if self.stream is None and not framework.orders_own_work:
            self.stream = self.framework.stream_for_others(self._first)
        try:
            exported = framework.export(name, tensor, self.stream)
        except BufferError as error:
            raise ValueError(f"{name} has dtype {tensor.dtype} and cannot be passed through DLPack: {error}") from None
        if not framework.orders_own_work and is_on_gpu(tensor):
            self._unordered = exported
        return exported

    def write(self, name: str, tensor: Tensor) -> Tensor:
        """The same for a tensor of the caller's that the call writes."""
        if tensor is None or is_plain(tensor):
            return tensor
        if not framework_of(name, tensor).is_writable(tensor):
            raise ValueError(f"{name} is a read-only {type(tensor).__name__}; this call writes to it")
        return self.read(name, tensor)

    def converted(self, names: tuple[str | None, ...], arguments: tuple[Any, ...]) -> list[Any]:
        """Converts each argument that has a name. A scale may be a number."""
        native = list(arguments)
        for index, (name, value) in enumerate(zip(names, arguments, strict=False)):
            if name is not None and not (type(value) is float and name.endswith("scale")):
                native[index] = self.write(name, value) if name in _WRITTEN else self.read(name, value)
        return native

    def empty(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        return self.framework.empty(self._first, shape, dtype)

    def result(self, name: str, given: Tensor, shape: tuple[int, ...], dtype: str) -> tuple[Tensor, Tensor]:
        """The caller's tensor or a new one, and its converted form."""
        if given is not None:
            return given, self.write(name, given)
        made = self.empty(shape, dtype)
        return made, self.read(name, made)


def open_call(name: str, first: Tensor, stream: Any) -> Call:
    """The scope of a call that torch.compile can trace, provided that it uses the scope's `library`."""
    if not is_compiling():
        return Call(name, first, stream)
    from latentia._torch import TracedCall  # registers the operators

    return TracedCall(name, first, stream)


def result_dtype(model: Tensor, out: Tensor, out_dtype: Any, *, may_narrow: bool = False) -> str:
    """The dtype of a call's output. `model` is the converted tensor that it follows, and with `may_narrow` rounds."""
    own = dtype_name(model.dtype)
    wanted = None if out_dtype is None else dtype_name(out_dtype)
    if own in ("float8_e4m3fn", "uint8"):  # codes stand for either 16-bit type
        own = "float16" if wanted == "float16" else "bfloat16"
    if wanted is None:
        return own
    if may_narrow and own == "float32" and wanted in DTYPE_OF_FORMAT.values():
        own = wanted
    if wanted not in (own, "float32"):
        raise ValueError(f"out_dtype is {wanted}; it must be float32 or the input's dtype, {own}")
    if out is not None and dtype_name(out.dtype) != wanted:
        raise ValueError(f"out_dtype is {wanted} and out has dtype {dtype_name(out.dtype)}; they must agree")
    return wanted

"""Tensors for tests, in NumPy or PyTorch, each inside a larger buffer whose other bytes must stay untouched."""

import ctypes
import math
import os

import ml_dtypes
import numpy as np

BF16, FP16, FP32 = np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16), np.dtype(np.float32)

POISON = 0xFF  # NaN in every floating-point type, and -1 in every index type
ALIGNMENT = 256
_FORBID_FOR_ASAN = getattr(ctypes.CDLL(None), "__asan_poison_memory_region", None)
# A checker finds stray reads only if buffers have their exact size. The variable is set for compute-sanitizer.
GUARD_BYTES = 0 if _FORBID_FOR_ASAN or os.environ.get("PYTORCH_NO_CUDA_MEMORY_CACHING") else 4096
HINT_BYTES = 20 * 1024 + ALIGNMENT  # at the start of a workspace
GAP = 8  # elements; keeps rows aligned to 16 bytes


def bits(values):
    return values.view(f"i{values.dtype.itemsize}")


def assert_same_bits(actual, expected):
    """Compares two sequences of arrays, such as two `(out, lse)` pairs."""
    for one, other in zip(actual, expected, strict=True):
        assert (one.shape, one.dtype) == (other.shape, other.dtype)
        assert np.array_equal(bits(one), bits(other)), f"they differ at {np.argwhere(bits(one) != bits(other))[:4]}"


def strides_of(shape, layout, gap=GAP):
    """Strides in elements. "padded" leaves a gap after every dimension; "transposed" reverses all but the last.

    "heads_first" swaps the two before the last, and a tuple is the strides themselves.
    """
    if isinstance(layout, tuple):
        return layout
    last = len(shape) - 1
    inner_to_outer = [last, *range(last)] if layout == "transposed" else [*range(last, -1, -1)]
    if layout == "heads_first":
        inner_to_outer[1:3] = reversed(inner_to_outer[1:3])
    strides, step = [0] * len(shape), 1
    for axis in inner_to_outer:
        strides[axis] = step
        step = step * max(shape[axis], 1) + (gap if layout == "padded" else 0)
    return strides


class Memory:
    """Hands out guarded tensors. Subclasses supply the few operations that differ between array libraries."""

    on_gpu = False
    is_under_initcheck = False

    def __init__(self):
        self._buffers = []

    @property
    def checks_values(self):
        """Whether the library raises for an index that is out of range, as opposed to returning NaN."""
        return not self.on_gpu or os.environ.get("LATENTIA_CHECK") == "1"

    def blank(self, shape, dtype, layout="packed", shift=0):
        """A tensor of NaN (or -1), starting `shift` elements after an aligned address."""
        dtype = np.dtype(dtype)
        strides = strides_of(shape, layout)
        last_element = sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        span = last_element + 1 if math.prod(shape) else 1
        first = GUARD_BYTES // dtype.itemsize + shift
        buffer = self.uninitialised(((first + span) * dtype.itemsize + GUARD_BYTES,), np.uint8)
        if self.is_under_initcheck:  # it sees no write by PyTorch's kernels
            self.write(buffer, np.full(len(buffer), POISON, np.uint8))
        else:
            buffer[...] = POISON
        self._buffers.append((buffer, self.view(buffer, f"i{dtype.itemsize}", shape, strides, first)))
        return self.view(buffer, dtype, shape, strides, first)

    def workspace(self, size, has_one_table=True):
        """For initcheck it is left unwritten, but for the tables of hints, which kernels may read before any write."""
        if not (self.is_under_initcheck and has_one_table):
            return self.blank((size,), np.uint8)
        workspace = self.uninitialised((size,), np.uint8)
        self.write(workspace[:HINT_BYTES], np.full(min(size, HINT_BYTES), POISON, np.uint8))
        return workspace

    def put(self, values, layout="packed", shift=0):
        if values is None:
            return None
        tensor = self.blank(values.shape, values.dtype, layout, shift)
        self.write(tensor, values)
        return tensor

    def put_broadcast(self, values, shape):
        """A tensor whose new or stretched dimensions have a stride of 0."""
        tensor = self.put(values)
        return np.broadcast_to(tensor, shape) if isinstance(tensor, np.ndarray) else tensor.expand(shape)

    def get_all(self, tensors):
        return tuple(self.get(tensor) for tensor in tensors)

    def get_later(self, tensors):
        """A function that returns the tensors' values as they are now, so that a GPU is waited for only then."""
        values = self.get_all(tensors)
        return lambda: values

    def release(self):
        """Poisons every tensor again, after which any other byte in a buffer is a stray write."""
        buffers, self._buffers = self._buffers, []
        for _, elements in buffers:
            elements[...] = -1
        lowest_bytes = self._numbers([buffer.min() for buffer, _ in buffers])
        for lowest, (_, elements) in zip(lowest_bytes, buffers, strict=True):
            assert lowest == POISON, f"bytes round a tensor of shape {tuple(elements.shape)} were written"


class NumpyMemory(Memory):
    device = None

    def dtype(self, dtype):
        return np.dtype(dtype)

    def uninitialised(self, shape, dtype):
        size = math.prod(shape) * np.dtype(dtype).itemsize
        buffer = np.empty(size + 4 * ALIGNMENT, np.uint8)  # NumPy would reuse a smaller one without telling ASan
        first = -buffer.ctypes.data % ALIGNMENT
        if _FORBID_FOR_ASAN:
            for spare in (buffer[:first], buffer[first + size :]):
                _FORBID_FOR_ASAN(ctypes.c_void_p(spare.ctypes.data), ctypes.c_size_t(spare.size))
        return buffer[first : first + size].view(dtype).reshape(shape)

    def write(self, tensor, values):
        tensor[...] = values

    def get(self, tensor):
        assert isinstance(tensor, np.ndarray)
        return tensor.copy()

    def sibling(self):
        return NumpyMemory()

    def _numbers(self, scalars):
        return scalars

    def view(self, buffer, dtype, shape, strides, first=0):
        size = np.dtype(dtype).itemsize
        return np.ndarray(shape, dtype, buffer, first * size, [stride * size for stride in strides])


class TorchMemory(Memory):
    def __init__(self, torch, device):
        super().__init__()
        self.torch = torch
        self.device = torch.device(device)
        self.on_gpu = self.device.type == "cuda"
        self.queues_writes = False  # saves waits for a GPU, but leaves other streams unordered with the writes

    def dtype(self, dtype):
        return getattr(self.torch, np.dtype(dtype).name)

    def uninitialised(self, shape, dtype):
        if self.on_gpu:
            return self.torch.empty(shape, dtype=self.dtype(dtype), device=self.device)
        # PyTorch aligns host memory to 64 bytes only.
        return self._from_numpy(NumpyMemory().uninitialised(shape, dtype))

    def write(self, tensor, values):
        source = self._from_numpy(np.array(values, order="C"))
        is_queued = self.on_gpu and self.queues_writes
        tensor.copy_(source.pin_memory() if is_queued else source, non_blocking=is_queued)

    def get(self, tensor):
        assert tensor.device == self.device
        dtype = np.dtype(str(tensor.dtype).removeprefix("torch."))
        return tensor.view(self.dtype(f"i{dtype.itemsize}")).cpu().numpy().copy().view(dtype)

    def get_later(self, tensors):
        copies = [tensor.clone(memory_format=self.torch.contiguous_format) for tensor in tensors]
        return lambda: self.get_all(copies)

    def sibling(self):
        """Memory of the same kind, whose tensors outlive this one's release."""
        sibling = TorchMemory(self.torch, self.device)
        sibling.queues_writes = self.queues_writes
        return sibling

    def _numbers(self, scalars):
        """In one copy, so that a GPU is waited for once."""
        return self.torch.stack(scalars).tolist() if scalars else []

    def _from_numpy(self, values):
        return self.torch.from_numpy(bits(values)).view(self.dtype(values.dtype))

    def view(self, buffer, dtype, shape, strides, first=0):
        return buffer.view(self.dtype(dtype)).as_strided(shape, strides, first)

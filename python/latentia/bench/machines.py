"""The CPU and the GPU as the benchmark uses them: making arrays, and timing calls that each have their own buffers."""

import dataclasses
import functools
import itertools
import math
import statistics
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

from latentia.bench.shapes import DTYPES

Tensor = Any  # a NumPy array on the CPU, a PyTorch tensor on a GPU
Call = Callable[[], Any]


@dataclass(frozen=True)
class Pace:
    rest_seconds: float
    rounds: int
    cpu_sample_seconds: float


CAREFUL = Pace(rest_seconds=0.1, rounds=9, cpu_sample_seconds=0.05)  # waking another library's threads does not count
QUICK = Pace(rest_seconds=0, rounds=3, cpu_sample_seconds=0.01)


@dataclass(frozen=True)
class Timing:
    us: float
    last_set: int  # the buffer set of the last timed call, and its result, so that what was timed can be checked too
    last_result: Any


class Machine(Protocol):
    name: str

    def normal(self, shape: tuple[int, ...], dtype: str) -> Tensor: ...
    def e4m3_codes(self, values: Tensor) -> Tensor: ...
    def nans(self, shape: tuple[int, ...], dtype: str) -> Tensor: ...
    def empty_bytes(self, count: int) -> Tensor: ...
    def indices(self, shape: tuple[int, ...], end: int) -> Tensor: ...
    def copy(self, tensor: Tensor) -> Tensor: ...
    def upload(self, array: NDArray[Any]) -> Tensor: ...
    def download(self, tensor: Tensor) -> NDArray[Any]: ...

    def time(self, contenders: Sequence[Sequence[Call]]) -> list[Timing]:
        """The median time of one call for each contender, which is given as one call per buffer set."""
        ...

    def prepare(self, calls: Sequence[Call]) -> Any:
        """Readies a contender for any number of `time_round`."""
        ...

    def time_round(self, prepared: Sequence[Any]) -> list[float]:
        """One short sample of each contender in turn, in microseconds a call. They may share their buffer sets."""
        ...


class Cpu:
    ROUND_SECONDS = 0.005
    LEAST_CORE_SHARE = 0.8  # on an idle machine the calling thread computes or spins nearly all the time

    def __init__(self, name: str, threads: int, pace: Pace = CAREFUL) -> None:
        self.name = name
        self._pace = pace
        self.threads = threads
        self._random = np.random.default_rng(0)
        self._turns = itertools.count()

    def normal(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        return self._random.standard_normal(shape, np.float32).astype(DTYPES[dtype])

    def e4m3_codes(self, values: Tensor) -> Tensor:
        return values.astype(ml_dtypes.float8_e4m3fn).view(np.uint8)

    def nans(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        return np.full(shape, math.nan, DTYPES[dtype])

    def empty_bytes(self, count: int) -> Tensor:
        return np.empty(count, np.uint8)

    def indices(self, shape: tuple[int, ...], end: int) -> Tensor:
        return self._random.integers(end, size=shape, dtype=np.int32)

    def copy(self, tensor: Tensor) -> Tensor:
        return tensor.copy()

    def upload(self, array: NDArray[Any]) -> Tensor:
        return array

    def download(self, tensor: Tensor) -> NDArray[Any]:
        return np.asarray(tensor)

    def time(self, contenders: Sequence[Sequence[Call]]) -> list[Timing]:
        """Contenders take turns, so that a drifting clock or a busy neighbour affects them alike."""
        turns = [itertools.cycle(enumerate(calls)) for calls in contenders]
        time.sleep(self._pace.rest_seconds)
        start, running_start = time.perf_counter(), time.thread_time()
        seconds = self._pace.cpu_sample_seconds
        rounds = [[self._sample(calls, seconds) for calls in turns] for _ in range(self._pace.rounds)]
        if time.thread_time() - running_start < self.LEAST_CORE_SHARE * (time.perf_counter() - start):
            warnings.warn("the timed threads had to wait for cores, so times and ratios are unreliable", stacklevel=1)
        return [
            dataclasses.replace(samples[-1], us=statistics.median(sample.us for sample in samples))
            for samples in zip(*rounds, strict=True)
        ]

    def prepare(self, calls: Sequence[Call]) -> Iterator[tuple[int, Call]]:
        """A contender goes on from the set at which the last one stopped, so it finds nothing in the cache."""
        return ((turn % len(calls), calls[turn % len(calls)]) for turn in self._turns)

    def time_round(self, prepared: Sequence[Iterator[tuple[int, Call]]]) -> list[float]:
        return [self._sample(calls, self.ROUND_SECONDS).us for calls in prepared]

    def _sample(self, calls: Iterator[tuple[int, Call]], seconds: float) -> Timing:
        start = time.perf_counter()
        count = 0
        while True:
            buffer_set, call = next(calls)
            result = call()
            count += 1
            elapsed = time.perf_counter() - start
            if elapsed >= seconds:
                return Timing(1e6 * elapsed / count, buffer_set, result)


@dataclass(frozen=True)
class _Graph:
    captured: Any
    calls: int
    last_result: Any


class Gpu:
    EAGER_BURST = 32  # far fewer launches than the driver queues, so that the host never waits for the GPU

    def __init__(self, name: str, index: int, pace: Pace = CAREFUL) -> None:
        import torch  # optional, and slow to import

        if not torch.cuda.is_available():
            raise ImportError("the installed PyTorch has no CUDA support")
        torch.cuda.set_device(index)
        torch.manual_seed(0)
        self.name = name
        self._pace = pace
        self._torch: Any = torch
        self._device = torch.device("cuda", index)
        self._dtypes = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}

    def normal(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        return self._torch.randn(shape, dtype=self._dtypes[dtype], device=self._device)

    def e4m3_codes(self, values: Tensor) -> Tensor:
        return values.to(self._torch.float8_e4m3fn).view(self._torch.uint8)

    def nans(self, shape: tuple[int, ...], dtype: str) -> Tensor:
        return self._torch.full(shape, math.nan, dtype=self._dtypes[dtype], device=self._device)

    def empty_bytes(self, count: int) -> Tensor:
        return self._torch.empty(count, dtype=self._torch.uint8, device=self._device)

    def indices(self, shape: tuple[int, ...], end: int) -> Tensor:
        return self._torch.randint(end, shape, dtype=self._torch.int32, device=self._device)

    def copy(self, tensor: Tensor) -> Tensor:
        return tensor.clone()

    def upload(self, array: NDArray[Any]) -> Tensor:
        return self._torch.from_numpy(array).to(self._device)

    def download(self, tensor: Tensor) -> NDArray[Any]:
        host = tensor.cpu()
        is_bf16 = host.dtype == self._torch.bfloat16  # which PyTorch cannot hand to NumPy
        return np.asarray(host.view(self._torch.int16).numpy().view(DTYPES["bf16"]) if is_bf16 else host.numpy())

    def time(self, contenders: Sequence[Sequence[Call]]) -> list[Timing]:
        ours, *peers = contenders
        timings = [self._time_graph(ours)]
        for calls in peers:
            self._torch.cuda.empty_cache()  # a peer allocates during the capture, when nothing can be handed back
            timings.append(self._time_graph(calls))
        return timings

    def prepare(self, calls: Sequence[Call]) -> _Graph:
        cuda = self._torch.cuda
        graph = cuda.CUDAGraph()
        with cuda.stream(self._capture_stream):  # cuda.graph would also hand all cached memory back, which is slow
            graph.capture_begin()
            try:
                results = [call() for call in calls]
            finally:
                graph.capture_end()
        graph.replay()  # the first replay uploads the graph
        return _Graph(graph, len(calls), results[-1])

    @functools.cached_property
    def _capture_stream(self) -> Any:
        return self._torch.cuda.Stream()

    def time_round(self, prepared: Sequence[_Graph]) -> list[float]:
        prepared[-1].captured.replay()  # keeps the GPU busy while the first sample is queued
        return self._replay(prepared)

    def _replay(self, graphs: Sequence[_Graph]) -> list[float]:
        cuda = self._torch.cuda
        events = [cuda.Event(enable_timing=True) for _ in range(len(graphs) + 1)]
        events[0].record()
        for graph, event in zip(graphs, events[1:], strict=True):
            graph.captured.replay()
            event.record()
        cuda.synchronize()
        spans = zip(graphs, itertools.pairwise(events), strict=True)
        return [1e3 * start.elapsed_time(end) / graph.calls for graph, (start, end) in spans]

    def _time_graph(self, calls: Sequence[Call]) -> Timing:
        graph = self.prepare(calls)
        if self._pace.rest_seconds:
            self._torch.cuda.synchronize()
            time.sleep(self._pace.rest_seconds)
        return Timing(statistics.median(self._replay([graph] * self._pace.rounds)), len(calls) - 1, graph.last_result)

    def time_after_foreign_kernel(self, calls: Sequence[Call]) -> tuple[float, float]:
        """What a call adds when a small PyTorch kernel keeps it apart from the next, and that kernel's own time."""
        foreign, foreign_us = self._foreign_kernel
        pair_us = 2 * self._time_graph([step for call in calls for step in (foreign, call)]).us
        return pair_us - foreign_us, foreign_us

    @functools.cached_property
    def _foreign_kernel(self) -> tuple[Call, float]:
        add = functools.partial(self._torch.zeros(1, device=self._device).add_, 1)
        add()  # loads the kernel before the capture
        return add, self._time_graph([add] * 256).us

    def time_host(self, call: Call) -> float:
        """The time that an eager call takes to return."""
        bursts = []
        for _ in range(self._pace.rounds):
            start = time.perf_counter()
            for _ in range(self.EAGER_BURST):
                call()
            bursts.append(time.perf_counter() - start)
            self._torch.cuda.synchronize()
        return 1e6 * statistics.median(bursts) / self.EAGER_BURST

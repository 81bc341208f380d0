"""Attention problems as NumPy arrays: random ones, and probes whose answers are known by hand."""

import dataclasses
import functools
import math

import ml_dtypes
import numpy as np
from memory import BF16, FP32

from latentia import reference

DEEPSEEK_SCALE = 192**-0.5
PROBE_SCALE = 1 / 8
WIDTHS = ((512, 64), (512, 0), (256, 64), (256, 32))
MASKS = [
    {"causal": False},
    {"align": "top_left"},
    {"window": 1},
    {"window": 100},
    {"window": 100, "sink_tokens": 4},
    {"window": 64, "sink_tokens": 70},
    {"window": 2, "sink_tokens": 1, "align": "top_left"},
    {"window": (30, 2), "causal": False},
    {"window": (None, 1), "causal": False},
    {"window": (70, -1), "causal": False},
    {"window": (1, 130), "causal": False, "align": "top_left"},
    {"window": (0, 0), "causal": False, "sink_tokens": 3},
    {"window": (9, 9)},
]


class Problem:
    """What all cases share. Each is a dataclass with `options`; latent ones have a `latent_dim` and a `rope_dim`."""

    def but(self, **changes):
        """A copy with other fields or options."""
        fields = {field.name: changes.pop(field.name) for field in dataclasses.fields(self) if field.name in changes}
        return dataclasses.replace(self, options=self.options | changes, **fields)

    def split(self, rows):
        """The latent part and the rotary part, which is None if it has no width."""
        return rows[..., : self.latent_dim], rows[..., self.latent_dim :] if self.rope_dim else None


@dataclasses.dataclass(frozen=True, eq=False)
class Requests(Problem):
    """A batch of requests. Its pages are shuffled, and every slot that no query sees holds `garbage`."""

    queries: list  # [tokens, heads, row] for each request
    keys: list  # [length, ...] for each request, left padding included
    options: dict  # of the operator and the reference alike
    page_size: int = 64
    ragged: bool = False
    capacity: int = 0  # reserves pages and table entries for this length, so that two cases can share tensors
    garbage: float = math.nan
    unused_entry: int = -1

    def select(self, requests):
        """A batch of some of these requests, packed if their query lengths differ."""
        queries = [self.queries[request] for request in requests]
        starts = self.options.get("kv_starts")
        return self.but(
            queries=queries,
            keys=[self.keys[request] for request in requests],
            ragged=len({len(tokens) for tokens in queries}) > 1,
            kv_starts=None if starts is None else starts[list(requests)],
        )

    def tokens_of(self, request):
        return slice(*self.q_offsets[request : request + 2]) if self.ragged else request

    def rows_of(self, request, result):
        """One request's part of `(out, lse)`."""
        return tuple(array[self.tokens_of(request)] for array in result)

    @property
    def key_dtype(self):
        return self.keys[0].dtype

    @property
    def kv_lengths(self):
        return np.array([len(keys) for keys in self.keys], np.int32)

    @functools.cached_property
    def q(self):
        return np.concatenate(self.queries) if self.ragged else np.stack(self.queries)

    @functools.cached_property
    def q_offsets(self):
        return np.cumsum([0, *map(len, self.queries)], dtype=np.int32)

    @property
    def all_options(self):
        packing = {"q_offsets": self.q_offsets, "max_q_len": max(map(len, self.queries))} if self.ragged else {}
        return packing | self.options

    @functools.cached_property
    def page_table(self):
        entries = -(-self.kv_lengths // self.page_size)
        live = np.arange(max(entries.max(), -(-self.capacity // self.page_size)) + 1) < entries[:, None]
        table = np.full(live.shape, self.unused_entry, np.int32)
        table[live] = 1 + np.random.default_rng(entries.sum()).permutation(entries.sum())
        return table

    @functools.cached_property
    def pool(self):
        """The first page and the last are free."""
        pages = 2 + (-(-np.maximum(self.kv_lengths, self.capacity) // self.page_size)).sum()
        size = self.page_size
        return self._stored((pages, size), lambda request, seen: (self.page_table[request, seen // size], seen % size))

    def _stored(self, slots, place):
        """An array of garbage in the shape `slots`, with the keys that are seen at `place(request, positions)`."""
        stored = np.full((*slots, *self.keys[0].shape[1:]), self.key_dtype.type(self.garbage))
        for request, (keys, seen) in enumerate(zip(self.keys, self.seen, strict=True)):
            stored[place(request, seen)] = keys[seen]
        return stored

    @functools.cached_property
    def seen(self):
        """For each request, the positions that some query sees."""
        return [np.flatnonzero(self.visible(request).any(axis=0)) for request in range(len(self.keys))]

    def visible(self, request):
        mask = {name: self.options[name] for name in self.options.keys() & {"causal", "window", "sink_tokens", "align"}}
        starts = self.options.get("kv_starts")
        start = 0 if starts is None else starts[request]
        return reference.visible_keys(len(self.queries[request]), len(self.keys[request]), start=start, **mask)


@dataclasses.dataclass(frozen=True, eq=False)
class Case(Requests):
    """A call of `lt.mla`. A key is one row."""

    latent_dim: int = 512

    @property
    def rope_dim(self):
        return self.queries[0].shape[-1] - self.latent_dim

    @property
    def value_dim(self):
        return self.latent_dim

    @property
    def reference_arguments(self):
        return *self.split(self.q), *self.split(self.pool), self.page_table, self.kv_lengths

    @functools.cached_property
    def expected(self):
        return reference.expect_mla(*self.reference_arguments, **self.all_options)


def id_of(options):
    return "-".join(f"{name}={value}" for name, value in options.items())


def normal(generator, shape, dtype):
    return generator.standard_normal(shape, np.float32).astype(dtype)


def per_request(tokens, batch):
    return tokens if isinstance(tokens, tuple) else (tokens,) * batch


# The kernels take turns at each case, so a short memory is enough to share its reference result between them.
@functools.lru_cache(maxsize=20)
def random_case(lengths, heads=16, tokens=1, *, widths=(512, 64), dtype=BF16, sinks=None, starts=None, **changes):
    """Unit normal values. A tuple of `tokens` makes the queries ragged; `sinks` is the sink logits' dtype."""
    generator = np.random.default_rng([heads, *lengths])
    row = sum(widths)
    return Case(
        queries=[normal(generator, (count, heads, row), dtype) for count in per_request(tokens, len(lengths))],
        keys=[normal(generator, (length, row), dtype) for length in lengths],
        options={
            "scale": DEEPSEEK_SCALE,
            "sink_logits": None if sinks is None else generator.uniform(0, 8, heads).astype(sinks),
            "kv_starts": None if starts is None else np.array(starts, np.int32),
        },
        latent_dim=widths[0],
        ragged=isinstance(tokens, tuple),
    ).but(**changes)


def probe(values, heads=3, tokens=1, *, logits=None, dtype=BF16, **changes):
    """Key j of request r has the value `values[r][j]`, a number or a whole row, and the logit `logits[r][j]` or 0.

    The logits come from one rotary channel, which leaves the values free.
    """
    queries = [np.zeros((count, heads, 576), dtype) for count in per_request(tokens, len(values))]
    keys = [np.zeros((len(request), 576), dtype) for request in values]
    for request, rows in enumerate(keys):
        given = np.asarray(values[request], FP32).astype(dtype)
        rows[:, :512] = given if given.ndim == 2 else given[:, None]
        if logits is not None:
            queries[request][..., 512] = 1 / PROBE_SCALE
            rows[:, 512] = logits[request]
    return Case(queries, keys, {"scale": PROBE_SCALE}, ragged=isinstance(tokens, tuple)).but(**changes)


def assert_rows(result, values, lses):
    """Every channel of a row holds its one of `values`, to within a unit in the last place. Both broadcast."""
    out, lse = result
    expected = np.broadcast_to(values, lse.shape)[..., None]
    tolerance = max(float(ml_dtypes.finfo(out.dtype).eps), 1e-5)
    np.testing.assert_allclose(out.astype(FP32), np.broadcast_to(expected, out.shape), rtol=tolerance)
    np.testing.assert_allclose(lse, np.broadcast_to(lses, lse.shape), rtol=2e-6, atol=1e-5)

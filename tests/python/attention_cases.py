"""Problems for `lt.attention` as NumPy arrays: random ones, and probes whose answers are known by hand."""

import dataclasses
import functools

import numpy as np
import pytest
from cases import PROBE_SCALE, Requests, normal, per_request
from diagnosis import Answer
from memory import BF16, FP16, FP32
from storage import E4M3

from latentia import reference

FORMS = ["batched", "packed", "spaced", "paged"]
NATIVE_WIDTHS = [(64, 64), (96, 96), (128, 128), (192, 128), (256, 256)]
PADDED_WIDTHS = [(8, 8), (40, 40), (72, 72), (80, 80), (136, 136), (200, 200), (64, 128), (128, 40)]
SINK_MODES = {"none": set(), "tokens": {"tokens"}, "logits": {"logits"}, "both": {"tokens", "logits"}}
SPARE_ROWS = 5  # round each request of the form "spaced"

# Kernels choose their path by a request's rows, so most tests take a batch of each kind, or the mix.
DECODE = {"lengths": (1, 64, 0, 333, 130), "tokens": 1}
PREFILL = {"lengths": (150, 400), "tokens": 150}
MIX = {"lengths": (450, 330, 9, 0, 45, 129, 37), "tokens": (1, 140, 0, 2, 3, 1, 37)}

TOKENS = pytest.mark.parametrize("tokens", [1, 70], ids=["decode", "prefill"])
PHASES = pytest.mark.parametrize("phase", [DECODE, PREFILL], ids=["decode", "prefill"])
DTYPES = pytest.mark.parametrize("dtype", [BF16, FP16], ids=str)


def each_width(widths):
    return pytest.mark.parametrize("widths", widths, ids=lambda pair: "width_{}_{}".format(*pair))


def each_form(forms=FORMS):
    return pytest.mark.parametrize("form", forms)


COMMON_WIDTHS = each_width([(64, 64), (128, 128)])


@dataclasses.dataclass(frozen=True, eq=False)
class HeadCase(Requests):
    """A call of `lt.attention`. A request's keys are `[length, KV heads, row]`, and a row is a key and its value.

    The form "spaced" is packed with rows to spare, so it has lengths as well as offsets. "batched" has lengths only if
    they differ from its capacity. In the form "paged", a page that no query sees is missing from the table.
    """

    form: str = "paged"

    def split(self, rows):
        """The keys and the values."""
        return rows[..., : self.key_dim], rows[..., self.key_dim :]

    def select(self, requests):
        names = ("alibi_slopes", "k_scale", "v_scale")
        own = {name: self.options[name][list(requests)] for name in names if np.ndim(self.options.get(name)) == 2}
        return super().select(requests).but(**own)

    @property
    def key_dim(self):
        return self.queries[0].shape[-1]

    @property
    def value_dim(self):
        return self.keys[0].shape[-1] - self.key_dim

    @property
    def longest(self):
        return max(self.capacity, *map(len, self.keys))

    @functools.cached_property
    def page_table(self):
        allotted = super().page_table
        table = np.full_like(allotted, self.unused_entry)
        for request, seen in enumerate(self.seen):
            table[request, seen // self.page_size] = allotted[request, seen // self.page_size]
        return table

    @functools.cached_property
    def kv_offsets(self):
        spare = SPARE_ROWS * (self.form == "spaced")
        return np.cumsum([spare, *self.kv_lengths + spare], dtype=np.int32)

    @functools.cached_property
    def kv(self):
        """The arguments `k` and `v`, side by side."""
        if self.form == "paged":
            return self.pool
        if self.form == "batched":
            return self._stored((len(self.keys), self.longest), lambda request, seen: (request, seen))
        rows = max(self.kv_offsets[-1], (self.capacity + 2 * SPARE_ROWS) * len(self.keys) if self.capacity else 0)
        return self._stored((rows,), lambda request, seen: self.kv_offsets[request] + seen)

    @property
    def all_options(self):
        is_full = not self.capacity and (self.kv_lengths == self.longest).all()
        names = {
            "batched": [] if is_full else ["kv_lengths"],
            "packed": ["kv_offsets"],
            "spaced": ["kv_offsets", "kv_lengths"],
            "paged": ["page_table", "kv_lengths"],
        }
        return {name: getattr(self, name) for name in names[self.form]} | super().all_options

    def solve(self, function, **changes):
        """Calls a function of the reference."""
        options = {name: value for name, value in self.all_options.items() if name != "max_q_len"}
        return function(self.q, *self.split(self.kv), **options | changes)

    @functools.cached_property
    def expected(self):
        return Answer(self, self.solve(reference.expect_attention))

    def with_bias(self, shape, dtype=FP32):
        """A copy with a random bias. `shape` has a letter for each dimension, or a 1 for one that is broadcast."""
        sizes = {"B": len(self.keys), "H": self.q.shape[-2], "S": self.q.shape[-3], "N": self.longest, "1": 1}
        return self.but(bias=normal(np.random.default_rng(len(shape)), [sizes[axis] for axis in shape], dtype))

    def __str__(self):
        def brief(value):
            if not isinstance(value, np.ndarray):
                return str(value)
            is_list = value.ndim == 1 and value.dtype.kind == "i"
            return str(value[:8].tolist()) if is_list else f"{value.dtype}{list(value.shape)}"

        pages = f" of {self.page_size}" if self.form == "paged" else ""
        options = ", ".join(f"{name}={brief(value)}" for name, value in self.options.items() if value is not None)
        keys = f"{self.keys[0].shape[1]} KV heads, widths {self.key_dim}/{self.value_dim}, {self.key_dtype}"
        return f"{len(self.keys)} requests, q {brief(self.q)}, {keys}, {self.form}{pages}; {options}"


class Repeated(HeadCase):
    """A large batch drawn from a few paged requests. It shares their pages and their reference result."""

    @classmethod
    def of(cls, source, requests):
        selected = source.select(requests)
        case = cls(**{field.name: getattr(selected, field.name) for field in dataclasses.fields(cls)})

        def gathered(rows):
            parts = [rows[source.tokens_of(request)] for request in requests]
            return np.concatenate(parts) if case.ragged else np.stack(parts)

        exact = tuple(map(gathered, source.solve(reference.attention)))
        plain_out, _ = source.solve(reference.attention, precision=source.q.dtype)
        expected = Answer(case, reference.Expected(exact, gathered(plain_out), source.q.dtype))
        vars(case).update(kv=source.kv, page_table=source.page_table[list(requests)], expected=expected)
        return case


def sinks_of(kinds, sink_tokens=3):
    """The arguments of `random_case` that give it these kinds of sink. Sink tokens need a window to matter."""
    return {"sink_tokens": sink_tokens if "tokens" in kinds else 0, "sinks": FP32 if "logits" in kinds else None}


def _cache_scale(generator, kind, batch, kv_heads):
    if kind == "unit":
        return None
    scales = generator.uniform(0.5, 2, {"number": (), "one": 1, "head": kv_heads, "request": (batch, kv_heads)}[kind])
    return float(scales) / 32 if kind == "number" else (scales / 32).astype(FP32)


# The kernels take turns at each case, so a short memory is enough to share its reference result between them.
@functools.lru_cache(maxsize=12)
def random_case(
    lengths, tokens=1, *, heads=(4, 2), widths=(64, 64), dtype=BF16, sinks=None, starts=None, e4m3=None, alibi=None,
    bias=None, **changes,
):  # fmt: skip
    """Unit normal values, under a causal mask unless `changes` say otherwise. A tuple of `tokens` is ragged.

    `heads` are the query's and the keys', and `sinks` is the sink logits' dtype. `e4m3` quantises the cache, with
    scales that are "unit", a "number", a tensor of "one", or one for each "head" or "request". `alibi` is one of the
    last two. `bias` has the arguments of `with_bias`.
    """
    generator = np.random.default_rng([*heads, *widths, *lengths])
    batch = len(lengths)
    queries = [normal(generator, (count, heads[0], widths[0]), dtype) for count in per_request(tokens, batch)]
    keys = [generator.standard_normal((length, heads[1], sum(widths)), FP32) for length in lengths]
    options = {
        "causal": True,
        "sink_logits": None if sinks is None else generator.uniform(0, 6, heads[0]).astype(sinks),
        "kv_starts": None if starts is None else np.array(starts, np.int32),
    }
    if e4m3:
        keys = [(rows * (1 if e4m3 == "unit" else 32)).astype(E4M3) for rows in keys]
        options |= {name: _cache_scale(generator, e4m3, batch, heads[1]) for name in ("k_scale", "v_scale")}
    else:
        keys = [rows.astype(dtype) for rows in keys]
    if alibi:
        shape = {"head": heads[0], "request": (batch, heads[0])}[alibi]
        options["alibi_slopes"] = np.exp2(generator.uniform(-8, -1, shape)).astype(FP32)
    case = HeadCase(queries, keys, options, ragged=isinstance(tokens, tuple)).but(**changes)
    return case.with_bias(*bias) if bias else case


def probe(values, tokens=1, *, heads=(4, 2), widths=(64, 64), logits=None, dtype=BF16, **changes):
    """Key j of request r has the value `values[r][j]` and the logit `logits[r][j]` or 0. The mask is causal.

    A value is a number, a row, or a row for each KV head. The logits come from the first channel.
    """
    queries = [np.zeros((count, heads[0], widths[0]), dtype) for count in per_request(tokens, len(values))]
    keys = [np.zeros((len(request), heads[1], sum(widths)), dtype) for request in values]
    for request, rows in enumerate(keys):
        given = np.asarray(values[request], FP32).astype(dtype)
        rows[..., widths[0] :] = np.expand_dims(given, tuple(range(1, 4 - given.ndim)))
        if logits is not None:
            queries[request][..., 0] = 1 / PROBE_SCALE
            rows[..., 0] = np.asarray(logits[request])[:, None]
    options = {"scale": PROBE_SCALE, "causal": True}
    return HeadCase(queries, keys, options, ragged=isinstance(tokens, tuple)).but(**changes)


@functools.lru_cache(maxsize=4)
def spelling_case(lengths, tokens, *, widths=(64, 64), **changes):
    """Every logit is 0 and key j's value is channel j % width alone, so the output spells out which keys counted."""
    values = [np.eye(widths[1])[np.arange(length) % widths[1]] for length in lengths]
    return probe(values, tokens, widths=widths, **changes)

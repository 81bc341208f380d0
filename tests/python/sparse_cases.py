"""Sparse attention problems as NumPy arrays: random ones, and probes whose answers are known by hand."""

import dataclasses
import functools

import numpy as np
from cases import DEEPSEEK_SCALE, PROBE_SCALE, Problem, assert_rows, normal
from memory import FP32
from storage import NAN_WORD, Keys, Storage

from latentia import reference

CODE_SIZE = 128  # of random codes, some of which then reach 448


@dataclasses.dataclass(frozen=True, eq=False)
class KeyList:
    """A cache, and what each query selects from it. Every slot without a key holds `garbage`."""

    storage: Storage
    keys: Keys
    slots: np.ndarray
    pages: int
    indices: np.ndarray
    counts: np.ndarray | None = None
    page_table: np.ndarray | None = None
    garbage: int = NAN_WORD

    @functools.cached_property
    def cache(self):
        return self.storage.cache(self.keys, self.slots, self.pages, self.garbage)

    @property
    def end(self):
        """The first index that is too large."""
        return self.storage.page_size * (self.pages if self.page_table is None else self.page_table.shape[1])


@dataclasses.dataclass(frozen=True, eq=False)
class SparseCase(Problem):
    q: np.ndarray
    lists: tuple  # the main one, and the extra one if there is one
    options: dict  # of lt.sparse_mla and the reference alike

    def but_lists(self, **changes):
        return self.but(lists=tuple(dataclasses.replace(listed, **changes) for listed in self.lists))

    def select(self, tokens):
        """Some tokens of a packed case with counts and no page table, in the shape of `tokens`."""
        tokens = np.asarray(tokens)
        lists = (dataclasses.replace(of, indices=of.indices[tokens], counts=of.counts[tokens]) for of in self.lists)
        return self.but(q=self.q[tokens], lists=tuple(lists))

    @property
    def storage(self):
        return self.lists[0].storage

    @property
    def latent_dim(self):
        return self.storage.widths[0]

    @property
    def rope_dim(self):
        return self.storage.widths[1]

    @property
    def value_dim(self):
        return 512 if self.storage.format == "fp8_584" else self.latent_dim

    @property
    def key_dtype(self):
        return self.storage.dtype

    @property
    def all_options(self):
        return self.options

    @staticmethod
    def by_name(main, extra=None):
        """The arguments that give lists of `(cache, indices, counts, page_table)`."""
        if extra is not None and extra[3] is None:
            extra = extra[:3]
        return dict(zip(("cache", "indices", "counts", "page_table"), main, strict=True), extra=extra)

    def solve(self, function, **options):
        lists = ((listed.cache, listed.indices, listed.counts, listed.page_table) for listed in self.lists)
        return function(*self.split(self.q), **self.by_name(*lists), **self.options, **options)

    @functools.cached_property
    def expected(self):
        return self.solve(reference.expect_sparse_mla)


def random_keys(generator, storage, count):
    """Values of about 1, with a different scale for every group."""
    codes = np.clip(CODE_SIZE * normal(generator, (count, storage.widths[0]), FP32), -448, 448)
    scales = generator.uniform(0.5, 1.6, (1, 1) if storage.has_one_scale else (count, storage.groups)) / CODE_SIZE
    return Keys(codes, scales, normal(generator, (count, storage.widths[1]), FP32))


def key_list(storage, keys, picks, counts=None, owners=None, seed=0):
    """Scatters the keys over a cache, leaving slot 0 free. `picks` are numbers of keys, or -1.

    Entries past `counts` name a free slot. With `owners`, each token's request, there is a page table, in which every
    request has the pages in an order of its own. Entries past `counts` then fall on its last column, of -1.
    """
    generator, page_size, picks = np.random.default_rng(seed), storage.page_size, np.asarray(picks)
    pages = 2 + 3 * len(keys.codes) // 2 // page_size
    slots = 1 + generator.permutation(pages * page_size - 1)[: len(keys.codes)]
    indices, unread, table = slots[picks], 0, None
    if owners is not None:
        orders = generator.permuted(np.tile(np.arange(pages), (owners.max(initial=0) + 1, 1)), axis=1)
        indices = np.argsort(orders)[owners[..., None], indices // page_size] * page_size + indices % page_size
        unread, table = pages * page_size, np.pad(orders, [(0, 0), (0, 1)], constant_values=-1).astype(np.int32)
    indices = np.where(picks < 0, -1, indices).astype(np.int32)
    if counts is not None:
        counts = np.asarray(counts, np.int32)
        limits = counts.reshape(counts.shape + (1,) * (picks.ndim - counts.ndim))
        indices = np.where(np.arange(picks.shape[-1]) < limits, indices, np.int32(unread))
    return KeyList(storage, keys, slots, pages, indices, counts, table)


@dataclasses.dataclass(frozen=True)
class Draw:
    """How to draw a list. `counts` is None, "tokens" or "requests" for random ones, or a tuple."""

    top_k: int
    counts: str | tuple | None = None
    paged: bool = False
    page_size: int | None = None
    skipped: float = 0.1  # the share of the entries that are negative or too large

    def list_of(self, generator, storage, owners):
        storage = storage.but(page_size=self.page_size or storage.page_size)
        keys = random_keys(generator, storage, min(40 + self.top_k, 400))
        picks = generator.integers(0, len(keys.codes), (*owners.shape, self.top_k))
        counts = self.counts
        if isinstance(counts, str):
            margin = 1 + self.top_k // 8  # of counts that are clamped
            counts = generator.integers(
                -margin, self.top_k + margin, len(owners) if counts == "requests" else owners.shape
            )
        listed = key_list(storage, keys, picks, counts, owners if self.paged else None, generator)
        skipped = generator.random(picks.shape) < self.skipped
        listed.indices[skipped] = generator.choice([-1, -1, -2, -(2**31), listed.end, 2**31 - 1], skipped.sum())
        return listed


@dataclasses.dataclass(frozen=True)
class Ragged:
    """The query tokens of each request, packed and described by `q_offsets`. The last request must have some."""

    lengths: tuple


# The kernels take turns at each case, so a short memory is enough to share its reference result between them.
@functools.lru_cache(maxsize=30)
def random_case(storage, tokens, heads, *draws, sinks=None, seed=0, **options):
    """`tokens` is `(B, S)`, `(T,)` or `Ragged`. There is a `Draw` for each list; `sinks` is the sink logits' dtype."""
    generator = np.random.default_rng([seed, heads, *(draw.top_k for draw in draws)])
    if isinstance(tokens, Ragged):
        owners = np.repeat(np.arange(len(tokens.lengths)), tokens.lengths)
        options["q_offsets"] = np.cumsum([0, *tokens.lengths], dtype=np.int32)
    else:
        owners = np.indices(tokens)[0]
    return SparseCase(
        q=normal(generator, (*owners.shape, heads, sum(storage.widths)), storage.dtype),
        lists=tuple(draw.list_of(generator, storage, owners) for draw in draws),
        options={
            "scale": DEEPSEEK_SCALE,
            "sink_logits": None if sinks is None else generator.uniform(0, 8, heads).astype(sinks),
        }
        | options,
    )


def probe(storage, codes, picks, heads=3, *, logits=0, counts=None, extra=None, scales=None, **options):
    """Key j has the logit `logits[j]`, and `codes[j] * storage.unit` in every channel of its value.

    The logits come from the last rotary channel. `extra` is the `(codes, picks)` of a second list, whose logits are 0.
    """

    def listed(codes, picks, logits=0, counts=None):
        codes = np.asarray(codes, FP32)[:, None]
        factors = np.reshape(storage.unit if scales is None else scales, (-1, 1))
        keys = Keys(codes.repeat(storage.widths[0], axis=1), factors, (codes * factors).repeat(64, axis=1))
        keys.rope[:, -1] = logits
        return key_list(storage, keys, picks, counts)

    q = np.zeros((*np.shape(picks)[:-1], heads, sum(storage.widths)), storage.dtype)
    q[..., -1] = 1 / PROBE_SCALE
    lists = listed(codes, picks, logits, counts), *([] if extra is None else [listed(*extra)])
    return SparseCase(q, lists, {"scale": PROBE_SCALE} | options)


def check_probe(target, case, codes, lses, **options):
    """Every row is its one of `codes` times the unit. In fp8_584 the last channel holds logits, so it is left out."""
    out, lse = target.run(case, **options)
    assert_rows((out[..., :-1], lse), np.multiply(codes, case.storage.unit), lses)

"""Draws a call of each operator, with any of its formats and options, and checks it against the reference.

Each function takes a `Draws` and a memory, and returns the kernels that it ran.
"""

import itertools
import random

import attention_cases
import cases
import numpy as np
import q8_cases
import sparse_cases
from appends import FORMS as APPEND_FORMS
from appends import Append, random_append, rope_tables
from attention_calls import LAYOUTS, AttentionTarget
from calls import Target, kernels_of
from dual_path_cases import DualCall, dual_case, with_prefix
from memory import BF16, FP16, FP32, assert_same_bits
from merges import merge, random_parts
from pools import Fp8Pool
from q8_calls import Q8Target
from quantised_cases import QuantisedCall, random_quantised
from storage import E4M3, FP8_VARIANTS, PLAIN_BF16, PLAIN_FP16, ROPE_FIRST_BF16, UNIFORM_FORMATS, UNIFORM_VARIANTS

from latentia import reference

FORCED_KERNELS = 3  # for each case, after the one that selection takes
TILE_ENDS = [0, 1, 15, 16, 17, 47, 48, 49, 63, 64, 65, 96, 127, 128, 129, 144, 256, 257]
PLAIN = [PLAIN_BF16, PLAIN_FP16, ROPE_FIRST_BF16]
UNIFORM = UNIFORM_FORMATS + UNIFORM_VARIANTS


class Draws(random.Random):
    """`notes` say what was drawn, for the report of a failure."""

    def __init__(self, seed):
        super().__init__(seed)
        self.notes = []

    def noted(self, **arguments):
        self.notes.append(", ".join(f"{name}={value!r}" for name, value in arguments.items()))
        return arguments

    def one_of(self, *values):
        return self.choice(values)

    def chance(self, probability=0.5):
        return self.random() < probability

    def size(self, most, least=1):
        """Each power of two is about as likely as the next, which keeps most references quick."""
        return min(most, least - 1 + int((max(most - least, 0) + 2) ** self.random()))

    def lengths(self, keys):
        """A few requests of at most about this many keys in all, or very many short ones."""
        if self.chance(0.06):
            return tuple(self.size(12, 0) for _ in range(self.randint(30, 300)))
        batch = self.size(6)
        most = keys // batch * (5 if self.chance(0.06) else 1)
        return tuple(self.one_of(self.choice(TILE_ENDS), self.randint(2, most)) for _ in range(batch))

    def tokens(self, batch, most, least=0):
        """One count, or one for each request, of at most `most` in all."""
        counts = [self.one_of(1, self.randint(least, 4), self.size(max(most // batch, 1))) for _ in range(batch)]
        counts[0] = max(counts[0], 1)
        return self.one_of(counts[0], (*counts[1:], counts[0]))

    def heads(self, batch):
        return self.size(4) if batch > 10 else self.one_of(self.size(40), self.size(130), self.one_of(16, 32, 64, 128))

    def page_size(self):
        return self.one_of(1, 16, 64, 64, 256, self.randint(2, 100))

    def storage(self):
        storage = self.choice(self.one_of(PLAIN, UNIFORM, UNIFORM, FP8_VARIANTS))
        return storage.but(page_size=self.page_size())

    def mask(self, lengths):
        sides = tuple(self.one_of(None, self.randint(0, 150)) for _ in range(2))
        window = self.one_of(None, None, self.randint(1, 300), self.size(130), sides)
        return {
            "causal": self.chance(0.7),
            "align": self.one_of("bottom_right", "bottom_right", "top_left"),
            "window": window,
            "sink_tokens": self.one_of(0, self.size(80)) if window else 0,
            "starts": tuple(self.randint(0, length) for length in lengths) if self.chance(0.25) else None,
        }

    def sinks(self):
        return {"sinks": self.one_of(None, None, FP32, BF16), "lse_includes_sink": self.chance(0.7)}

    def placement(self, layouts=("packed", "fused", "padded", "transposed")):
        return self.noted(
            layout=self.choice(layouts),
            index_dtype=self.one_of(np.int32, np.int64),
            out_dtype=self.one_of(None, None, FP32),
            splits=self.one_of(None, None, self.size(40)),
            batch_invariant=self.chance(0.15),
        )


def on_several_kernels(draws, call, check, operator=None):
    """Gives `check` the results of the kernel that selection takes, and of others that serve the call."""
    results = {}

    def launch():
        draws.noted(launched=call.plan.kernel)
        call.launch()
        results[call.plan.kernel] = call.result_later()

    launch()
    others = [kernel for kernel in kernels_of(operator or call.operator, call.memory) if kernel not in results]
    for kernel in draws.sample(others, len(others)):
        if len(results) <= FORCED_KERNELS and call.move_to(kernel):
            launch()
    for kernel, result in results.items():
        draws.noted(checked=kernel)
        check(*result())
    return list(results)


def check_attention_call(draws, call, case, operator=None):
    return on_several_kernels(draws, call, lambda *result: case.expected.check(*result), operator)


def mla(draws, memory):
    lengths = draws.lengths(1000)
    heads = draws.heads(len(lengths))
    shape = {"lengths": lengths, "heads": heads, "tokens": draws.tokens(len(lengths), 300 // heads)} | draws.sinks()
    shares = draws.chance(0.15)
    shape |= {"causal": draws.chance()} if shares else draws.mask(lengths)
    if draws.chance(0.45):
        widths = draws.one_of(512, 512, 256), draws.one_of(64, 64, 8 * draws.randint(0, 8))
        shape |= {"widths": widths, "dtype": draws.one_of(BF16, FP16), "page_size": draws.page_size()}
        shape |= {"capacity": draws.one_of(0, 0, 1500 // len(lengths)), "scale": draws.one_of(0.01, 0.07, 0.2)}
        case, kind = cases.random_case(**draws.noted(**shape)), Target.call
        options = draws.noted(separate_rope=draws.chance(0.3))
    else:
        storage = draws.storage()
        shape |= {"e4m3": storage.format == "fp8" and draws.chance(0.4), "storage": storage}
        draws.noted(page_size=storage.page_size)
        case, kind, options = random_quantised(**draws.noted(**shape)), QuantisedCall, {}
    if shares:
        options |= draws.noted(shared_prefix=draws.randint(0, min(filter(None, lengths), default=0)))
        case = with_prefix(case, options["shared_prefix"])
    options |= {name: value for name, value in draws.placement().items() if value is not None}
    return check_attention_call(draws, kind(Target(None, memory), case, **options), case)


def sparse_mla(draws, memory):
    storage = next(storage for storage in iter(draws.storage, None) if storage.widths[0] != 256)
    ragged = sparse_cases.Ragged((*(draws.randint(0, 3) for _ in range(draws.randint(0, 3))), draws.size(3)))
    is_large = draws.chance(0.06)
    lists = [
        sparse_cases.Draw(
            top_k=draws.size(20) if is_large else draws.one_of(draws.choice(TILE_ENDS), draws.size(1100)),
            counts=draws.one_of(None, "tokens", "requests"),
            paged=draws.chance(0.3),
            page_size=draws.page_size(),
            skipped=draws.one_of(0, 0.1, 0.9),
        )
        for _ in range(draws.one_of(1, 1, 2))
    ]
    tokens = (draws.randint(20, 150), 2) if is_large else draws.one_of((draws.size(3), draws.size(3)), ragged)
    shape = draws.noted(storage=storage, tokens=tokens, heads=draws.heads(100 if is_large else 1), lists=lists)
    options = draws.noted(seed=draws.getrandbits(16), **draws.sinks())
    case = sparse_cases.random_case(storage, tokens, shape["heads"], *lists, **options)
    call = Target(None, memory).call(case, **draws.placement(), **draws.noted(max_logits=draws.one_of(None, True)))
    return check_attention_call(draws, call, case)


def dual_path_mla(draws, memory):
    lengths, shape, division = draws.lengths(400), {}, {}
    batch = len(lengths)
    way = draws.one_of("latent", "prefix", "prefix", "groups", "newest", "newest")
    if way == "newest":
        division = {"newest": draws.size(20 if batch > 10 else 300, 0), "spare": draws.one_of(0, 5, 64)}
    else:
        cuts = sorted(draws.randint(0, batch) for _ in range(draws.size(3) if way == "groups" else 0))
        groups = (0, *cuts, batch)
        members = [lengths[begin:end] for begin, end in itertools.pairwise(groups)]
        prefixes = tuple(draws.randint(0, min(filter(None, group), default=0)) for group in members)
        if way == "groups":
            shape = division = {"prefix": prefixes, "groups": groups}
        else:
            shape = {"prefix": prefixes[0]}
            division = {"shared_prefix": draws.one_of(0, prefixes[0])}
            division |= {"prefix": draws.one_of(prefixes[0], draws.randint(0, prefixes[0]))} if way == "prefix" else {}
    heads = draws.size(2 if batch > 10 else 18)
    widths = draws.one_of((512, 64, 128, 128), (512, 64, 192, 256), (256, 32, 64, 64), (512, 0, 72, 40))
    # A case stores no keys for a request without queries, and a prefix may be expanded from any request.
    tokens = draws.tokens(batch, 200 // heads, least=int("prefix" in division))
    shape = shape | {"heads": heads, "tokens": tokens, "widths": widths}
    shape |= {"dtype": draws.one_of(BF16, FP16), "page_size": draws.page_size(), "causal": draws.chance(0.7)}
    case = dual_case(**draws.noted(lengths=lengths, sinks=draws.chance(0.3), **shape))
    options = draws.noted(as_linear=draws.chance(), separate_rope=draws.chance(0.3), **division) | draws.placement()
    return check_attention_call(draws, DualCall(Target(None, memory), case, **options), case, "mla")


def attention(draws, memory):
    lengths = draws.lengths(1400)
    group, kv_heads = draws.one_of(1, 2, 4, 8, draws.size(4 if len(lengths) > 10 else 70)), draws.size(3)
    dtype = draws.one_of(BF16, FP16)
    shape = {
        "lengths": lengths,
        "tokens": draws.tokens(len(lengths), 900 // (group * kv_heads)),
        "heads": (group * kv_heads, kv_heads),
        "dtype": dtype,
        "form": draws.one_of(*attention_cases.FORMS, "paged"),
        "page_size": draws.page_size(),
        "widths": draws.one_of((64, 64), (64, 64), (32, 32), (40, 56), (128, 128)),
    }
    placement = draws.placement(LAYOUTS)
    if draws.chance():  # what the fastest kernels do not serve
        extras = {
            "e4m3": draws.one_of("unit", "number", "one", "head", "request"),
            "softcap": draws.one_of(1.0, 5.0, 30.0),
            "alibi": draws.one_of("head", "request"),
            "bias": (draws.one_of("HSN", "H1N", "SN", "N"), draws.one_of(dtype, FP32)),
        }
        shape |= {name: value for name, value in extras.items() if draws.chance(0.3)}
        shape["widths"] = draws.choice(attention_cases.NATIVE_WIDTHS + attention_cases.PADDED_WIDTHS)
        if draws.chance(0.2) and not placement["batch_invariant"]:
            shape |= {"dropout": draws.uniform(0.05, 0.5), "dropout_seed": draws.getrandbits(64)}
            shape |= {"dropout_offset": draws.getrandbits(40)}
    case = attention_cases.random_case(**draws.noted(**shape, **draws.mask(lengths), **draws.sinks()))
    return check_attention_call(draws, AttentionTarget(None, memory).call(case, **placement), case)


def q8_matmul(draws, memory):
    experts = draws.size(20) if draws.chance(0.3) else 0
    shape = draws.noted(
        tokens=draws.one_of(draws.size(9), draws.size(300), draws.size(40) if experts else (draws.size(5), 7)),
        rows=draws.size(100 if experts else 600),
        cols=32 * draws.size(40 if experts else 130),
        dtype=draws.choice(q8_cases.DTYPES),
        bias=draws.one_of(None, None, *q8_cases.DTYPES),
        experts=experts,
        slots=draws.size(4),
        shared=not experts or draws.chance(),
        seed=draws.getrandbits(16),
    )
    options = draws.noted(
        layout=draws.one_of("packed", "padded", "transposed"),
        out_shift=draws.one_of(0, 0, 1),
        out_dtype=draws.one_of(None, None, FP32),
        index_dtype=draws.one_of(np.int32, np.int64),
        splits=draws.one_of(None, None, draws.size(20)),
    )
    target = Q8Target(None, memory, **draws.noted(activations=draws.one_of(None, None, "int8")))
    call = target.call(q8_cases.random_case(**shape), **options)
    return on_several_kernels(draws, call, lambda out: call.check_values(call.case, out))


def merge_parts(draws, memory):
    rows = tuple(draws.size(most) for most in draws.one_of((6, 4, 20), (40, 20)))
    width = draws.one_of(64, 128, 512, draws.size(600))
    parts = random_parts(
        **draws.noted(count=draws.size(32), rows=rows, width=width, dtype=draws.choice(q8_cases.DTYPES))
    )
    sinks = draws.sinks()
    logits = sinks.pop("sinks") and np.array([draws.uniform(-3, 6) for _ in range(rows[-1])], FP32)
    options = draws.noted(sink_logits=logits, **sinks)
    placement = draws.noted(layout=draws.one_of("packed", "padded", "transposed"), shift=draws.one_of(0, 0, 1))
    reference.expect_merge(parts, **options).check(*merge(memory, parts, **placement, **options))
    return ["merge"]


def append_and_gather(draws, memory):
    storage = draws.storage()
    draws.noted(storage=storage, page_size=storage.page_size)
    pool = Fp8Pool(memory, storage, **draws.noted(slots=draws.size(200), layout=draws.one_of("packed", "padded")))
    slots = np.array(draws.sample(range(len(pool.rows)), draws.size(len(pool.rows))))
    slots[[draws.chance(0.2) for _ in slots]] = -1
    rotation = {}
    if storage.widths[1] and draws.chance():
        tables = draws.noted(pairs=draws.size(storage.widths[1] // 2), dtype=draws.choice(q8_cases.DTYPES))
        positions = np.array([draws.randrange(48) for _ in slots])
        rotation = rope_tables(**tables) | {"positions": positions} | draws.noted(interleaved=draws.chance())
    index_dtype = draws.one_of(np.int32, np.int64)
    pool.append(slots, index_dtype, **rotation)
    pool.assert_as_expected()
    expected = pool.gathered_rows()[slots]
    expected[slots < 0] = 0
    assert_same_bits([pool.gather(slots, index_dtype)], [expected])
    return ["append", "gather"]


def append_kv(draws, memory):
    widths = tuple(draws.one_of(64, 128, 8 * draws.size(32), draws.size(260, 2)) for _ in "kv")
    shape = {"heads": draws.size(10), "widths": widths, "dtype": draws.one_of(BF16, FP16)}
    if draws.chance():
        shape |= {"cache_dtype": E4M3, "k_scale": draws.uniform(0.01, 2), "v_scale": draws.one_of(None, 0.3)}
    if draws.chance():
        shape |= {"pairs": draws.one_of(widths[0] // 2, draws.size(widths[0] // 2)), "interleaved": draws.chance()}
        shape |= {"table_dtype": draws.choice(q8_cases.DTYPES)}
    arguments = random_append(**draws.noted(form=draws.choice(APPEND_FORMS), page_size=draws.size(64), **shape))
    names = ["k", "v", "k_cache", "v_cache"]
    placement = draws.noted(
        index_dtype=draws.one_of(np.int32, np.int64),
        layouts={name: draws.one_of("packed", "packed", "padded", "transposed") for name in names},
        shifts={name: 1 for name in names if draws.chance(0.1)},
    )
    Append(memory, arguments, **placement).check()
    return ["append_kv"]


# Each takes turns as often as it is listed.
ROTA = [*[mla, attention, sparse_mla, q8_matmul] * 3, *[mla, attention, dual_path_mla] * 2]
ROTA += [merge_parts, append_and_gather, append_kv]

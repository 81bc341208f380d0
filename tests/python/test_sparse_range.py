"""Whatever bf16 holds must come through, although kernels take short cuts with values of ordinary size.

Queries and keys here lie far outside fp16's range, or on either side of a size at which a short cut has to stop.
"""

import functools
import math

import numpy as np
import pytest
from calls import EVERY_SCHEDULE
from cases import DEEPSEEK_SCALE, normal
from memory import BF16, FP32
from sparse_cases import CODE_SIZE, Draw, SparseCase, check_probe, key_list, probe, random_case, random_keys
from storage import (
    EVERY_CODE,
    FORMATS,
    FP8_584,
    FP8_640,
    FP8_640_BLOCKS,
    FP8_640_NUMBER,
    FP8_640_TENSOR,
    FP8_656,
    FP8_656_ANY,
    FP8_FORMATS,
    PLAIN_BF16,
    Keys,
    each,
)

from latentia import reference

pytestmark = pytest.mark.sparse

WIDE = [PLAIN_BF16, *FP8_FORMATS]
GROUPED = [storage for storage in WIDE if not storage.has_one_scale]
HEADS = 20
GROUP = 32  # the fewest channels that share a scale

# The kernels take turns at each case, and share its reference result.
cached = functools.lru_cache(maxsize=40)


class Draft:
    """Ordinary keys and queries for a test to resize. Query t selects the keys of `picks[t]`, or else all of them."""

    def __init__(self, storage, tokens=2, keys=100):
        self.storage, self.generator = storage, np.random.default_rng(keys)
        self.keys = random_keys(self.generator, storage, keys)
        self.q = normal(self.generator, (tokens, HEADS, sum(storage.widths)), FP32)
        self.q_latent, self.q_rope = np.split(self.q, [storage.widths[0]], axis=-1)
        self.picks = self.generator.permuted(np.tile(np.arange(keys), (tokens, 1)), axis=1)
        self.scale = DEEPSEEK_SCALE

    @property
    def group_width(self):
        return self.storage.widths[0] // self.storage.groups

    def resize_keys(self, size, which=slice(None)):
        self.keys.scales[which] *= size
        self.keys.rope[which] *= size

    def finish(self):
        listed = key_list(self.storage, self.keys, self.picks)
        return SparseCase(self.q.astype(BF16), (listed,), {"scale": self.scale})


@cached
def expected_groups(case):
    """Each group of channels is a row of its own, so that a large one cannot hide the error of a small one."""
    plain_out, _, _ = case.solve(reference.sparse_mla, precision=BF16)
    exact = case.expected.out.reshape(-1, GROUP)
    return reference.Expected((exact, np.zeros(len(exact))), plain_out.reshape(-1, GROUP), BF16)


def check(target, case, label="", **options):
    try:
        out, *_ = target.check(case, **options)
        expected_groups(case).check(out.reshape(-1, GROUP), expected_groups(case).lse)
    except AssertionError as error:
        error.add_note(f"{label} {options}")
        raise


@cached
def sized(storage, q_size, scale):
    draft = Draft(storage)
    draft.q *= q_size
    draft.scale = scale
    draft.resize_keys(DEEPSEEK_SCALE / scale / q_size)
    return draft.finish()


@each([*WIDE, FP8_640_NUMBER])
def test_queries_of_any_size_against_keys_of_the_inverse_size(target, storage):
    for size in (1e-30, 1e-6, 1e-3, 300, 1e3, 1e4, 1e5, 1e30):
        check(target, sized(storage, size, DEEPSEEK_SCALE), f"queries of {size}")


@each(WIDE)
def test_softmax_scales(target, storage):
    """The queries make up for the scale, and then the keys do."""
    for scale in (1e-6, 1e-3, 1.0, 1e3):
        for q_size in (DEEPSEEK_SCALE / scale, 1):
            check(target, sized(storage, q_size, scale), f"scale {scale}, queries of {q_size}", max_logits=True)


@cached
def with_cache_scale(storage, cache_scale, code_size):
    """The queries stay ordinary, and the softmax scale makes up for the keys."""
    draft = Draft(storage, tokens=1, keys=70)
    size = abs(cache_scale) * code_size or 1
    draft.keys.codes *= code_size / CODE_SIZE
    draft.keys.scales[...] = cache_scale
    draft.keys.rope *= size
    draft.scale /= size
    return draft.finish()


def cache_scales(storage):
    edges = 2.0 ** np.array([-18, 3, 7, 8])
    if storage.powers_of_two:
        return sorted({*edges / 2, *edges, *edges * 2, 2.0**-100, 2.0**100})
    return [*edges * 0.99, *edges, *edges * 1.01, 147, 254.9, 255.9, 1e-30, 1e30, 0, -0.75, -300]


@each(FP8_FORMATS)
@pytest.mark.parametrize("code_size", [CODE_SIZE, 2**-7], ids=["large_codes", "subnormal_codes"])
def test_cache_scales(target, storage, code_size):
    for cache_scale in cache_scales(storage):
        check(target, with_cache_scale(storage, float(cache_scale), code_size), f"cache scale {cache_scale}")


@cached
def queries_with_keys_of_their_own(storage):
    sizes = [1, 1e20, 1, 1e-20, 1e-5, 1, 1e5, 300]
    draft = Draft(storage, tokens=len(sizes), keys=70 * len(sizes))
    draft.picks = np.arange(70 * len(sizes)).reshape(-1, 70)
    for token, size in enumerate(sizes):
        draft.resize_keys(size, draft.picks[token])
        draft.q[token] /= size
    return draft.finish()


@cached
def groups_of_different_sizes(storage):
    draft = Draft(storage)
    sizes = np.resize([1e12, 1, 1e-12, 1e-25, 3e4, 1e25, 1e-5], storage.groups)
    draft.keys.scales *= sizes
    draft.q_latent /= sizes.repeat(draft.group_width)
    return draft.finish()


@cached
def mostly_tiny_groups(storage):
    draft = Draft(storage)
    draft.keys.scales *= draft.generator.choice([1, 1e-3, 1e-8, 1e-30], draft.keys.scales.shape)
    return draft.finish()


@cached
def signed_and_zero_scales(storage):
    draft = Draft(storage)
    draft.keys.scales *= draft.generator.choice([1, -1, 0], draft.keys.scales.shape)
    return draft.finish()


def with_one_odd_key(storage):
    """Key 0 stands at another place in each query's list, and the last query does not select it."""
    places = [0, 7, 63, 64, 130, 199]
    draft = Draft(storage, tokens=len(places) + 1, keys=200)
    draft.picks[draft.picks == 0] = 1
    draft.picks[range(len(places)), places] = 0
    return draft


@cached
def one_key_with_a_huge_group(storage):
    draft = with_one_odd_key(storage)
    draft.keys.scales[0, -1] *= 1e20
    draft.q_latent[..., -draft.group_width :] = 0
    return draft.finish()


@cached
def one_key_with_a_large_scale_and_subnormal_codes(storage):
    draft = with_one_odd_key(storage)
    draft.keys.scales[0] = 512
    draft.keys.codes[0] /= 512 * CODE_SIZE
    return draft.finish()


@cached
def one_tiny_head(storage):
    """Only that head looks at the last group, where the keys are huge."""
    draft = Draft(storage)
    draft.keys.scales[:, -1] *= 2.0**40
    draft.q_latent[..., -draft.group_width :] *= 2.0**-40 * (np.arange(HEADS) == 17)[:, None]
    return draft.finish()


@cached
def one_huge_head(storage):
    """It is huge in a few channels, where the scales are ordinary but the codes are subnormal or zero."""
    draft = Draft(storage)
    draft.keys.codes[:, 40:48] *= 2.0**-15
    draft.keys.codes[:, 300] = 0
    draft.q[0, 17, 40:48] *= 2.0**17
    draft.q[1, 3, 300] = 1e30
    return draft.finish()


@each(GROUPED)
@pytest.mark.parametrize(
    "build",
    [
        queries_with_keys_of_their_own,
        groups_of_different_sizes,
        mostly_tiny_groups,
        one_key_with_a_huge_group,
        one_key_with_a_large_scale_and_subnormal_codes,
        one_tiny_head,
    ],
)
def test_sizes_that_differ_within_a_call(target, build, storage):
    check(target, build(storage), splits=1)
    check(target, build(storage), splits=3, max_logits=True)


@each([FP8_656, FP8_656_ANY, FP8_640_BLOCKS])
def test_negative_and_zero_scales_among_others(target, storage):
    check(target, signed_and_zero_scales(storage))


@each(WIDE)
def test_one_huge_head_among_ordinary_ones(target, storage):
    check(target, one_huge_head(storage))


@cached
def with_rotary_size(storage, latent_size, rope_size):
    draft = Draft(storage)
    draft.keys.scales *= latent_size
    draft.keys.rope *= rope_size
    draft.q_latent /= latent_size
    draft.q_rope /= rope_size
    return draft.finish()


@each(WIDE)
def test_rotary_values_have_a_size_of_their_own(target, storage):
    for sizes in [(0.01, 1000), (1, 1e5), (1, 1e30), (1, 1e-30)]:
        check(target, with_rotary_size(storage, *sizes), f"latent and rotary sizes {sizes}")


@each(WIDE)
def test_tiny_weight_on_a_huge_value(target, storage):
    """A weight of about 1e-12 on a value of about 1e12, before or after a key of 0 that has all the other weight."""
    picks = np.full((4, 130), -1)
    picks[range(4), [0, 1, 0, 129]], picks[range(4), [1, 0, 129, 0]] = 0, 1
    scales = storage.unit * np.array([2.0**40] if storage.has_one_scale else [1, 2.0**40])
    case = probe(storage, [0, 4], picks, logits=[0, -27.75], scales=scales)
    for splits in (1, 3):
        check_probe(target, case, 2.0**42 * math.exp(-27.75), 0, splits=splits)


@each(FORMATS)
def test_sums_have_the_range_of_fp32(target, storage):
    for size in [2.0**-100, 2.0**7, 2.0**100] if storage.dtype == BF16 else [2.0**7]:
        case = probe(storage, [448], np.zeros((1, 1024), int), scales=storage.unit * size)
        check_probe(target, case, 448 * size, math.log(1024), splits=1)


@each(FORMATS)
def test_logits_that_keep_rising_or_falling(target, storage):
    positions = np.arange(600)
    codes = 1 + positions % 7
    for slope in (1 / 64, 0.25, 3, -0.25):
        logits = (slope * positions).astype(BF16).astype(np.float64)
        lse = np.logaddexp.reduce(logits)
        case = probe(storage, codes, [positions], logits=logits)
        check_probe(target, case, np.exp(logits - lse) @ codes, lse, splits=1)


@each([FP8_656, FP8_584, FP8_640, FP8_640_TENSOR, FP8_640_BLOCKS])
def test_every_finite_code_is_exact_as_a_key_and_as_a_value(target, storage):
    """There is one key. Each row's query singles out one channel of it, so its logit is that channel's code."""
    latent_dim = storage.widths[0]
    codes = np.resize(EVERY_CODE[np.isfinite(EVERY_CODE)], latent_dim)
    for exponent in [0] if storage == FP8_640 else [-110, -18, -7, 0, 7, 8, 110]:
        keys = Keys(codes[None], 2.0**exponent, np.zeros((1, 64)))
        q = np.eye(latent_dim, latent_dim + 64, dtype=BF16).reshape(-1, 64, latent_dim + 64)
        case = SparseCase(q, (key_list(storage, keys, np.zeros((len(q), 1), int)),), {"scale": 2.0**-exponent})
        out, lse = target.run(case)
        assert (out[..., :latent_dim].astype(FP32) == codes * FP32.type(2.0**exponent)).all(), f"scale 2^{exponent}"
        np.testing.assert_allclose(lse.ravel(), codes, rtol=2e-6, atol=1e-5, err_msg=f"scale 2^{exponent}")


@each([FP8_656_ANY, FP8_640_BLOCKS.but(powers_of_two=False)])
def test_scales_are_not_rounded_to_powers_of_two(target, storage):
    scales = np.resize([0.75, 3, 0.625, 1.25], storage.groups)
    listed = key_list(storage, Keys(np.full((1, 512), 2), scales, np.zeros((1, 64))), [[0]])
    out, lse = target.run(SparseCase(np.ones((1, 3, 576), BF16), (listed,), {"scale": 1 / 128}))
    assert (out.astype(FP32) == 2 * scales.repeat(512 // storage.groups)).all()
    np.testing.assert_allclose(lse, 1.5 + 6 + 1.25 + 2.5, rtol=2e-6)


@each(WIDE)
def test_nan_in_a_key_reaches_the_queries_that_select_it_and_no_others(target, storage):
    clean = with_one_odd_key(storage).finish()
    places = [("codes", 5, np.nan), ("codes", 446, -np.nan), ("rope", 63, np.nan), ("scales", -1, np.nan)]
    for field, index, value in places[:-1] if storage.has_one_scale else places:
        draft = with_one_odd_key(storage)
        getattr(draft.keys, field)[0, index] = value
        target.call(draft.finish(), splits=1 + index % 2).check_nan_rows(clean.expected, slice(-1))


@each(FORMATS)
def test_nan_in_one_query_stays_in_its_row(target, storage):
    case = random_case(storage, (3,), HEADS, Draw(100))
    call = target.call(case)
    call["q_latent"][1, 17, 5] = math.nan
    call.check_nan_rows(case.expected, (1, 17))


@each(FORMATS)
def test_nan_keys_leave_nothing_behind_for_the_next_query(target, storage):
    """There are so many queries that each block takes several. Two in five fill their tiles from the free slots."""
    is_poisoned = np.resize([True, False, True, False, False], 500)
    counts = np.where(is_poisoned, 0, np.resize([1, 5, 33, 63, 65, 17, 0], 500))
    case = random_case(storage, (500,), 2, Draw(256, tuple(counts)))
    for options in EVERY_SCHEDULE.values():
        call = target.call(case, counts=np.where(is_poisoned, 256, counts), **options)
        call.check_nan_rows(case.expected, is_poisoned)

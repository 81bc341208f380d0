"""Runs a case through `lt.attention` on one kernel. The kernel must refuse exactly the calls that are listed here."""

import contextlib
import functools
import math
import re

import numpy as np
import pytest
from attention_cases import SINK_MODES
from calls import AttentionCall, Target
from diagnosis import check_exactly
from memory import BF16, strides_of
from storage import E4M3

import latentia as lt

FAMILIES = (
    *(f"sm90_{way}" for way in ("prefill", "window", "sliding", "chunk", "decode", "mixed")),
    *(f"sm75_{way}" for way in ("prefill", "decode", "mixed", "mixed_99kb", "mixed_64kb")),
)
LAYOUTS = ["packed", "fused", "padded", "transposed", "heads_first", "unlike"]
UNLIKE = {"q": "transposed", "k": "heads_first", "v": "padded"}  # and the results are packed
ROW_ALIGNMENT = 16


def family_and_mode(kernel):
    """Such as `("sm90_decode", "both")`, or None for a kernel of the CPU or of another operator."""
    match = re.fullmatch(r"(sm\d+_\w+)_sinks_(\w+)", kernel)
    return match and match.groups()


@functools.cache
def gpu_kernels():
    return [kernel.name for kernel in lt.kernels() if (kernel.operator, kernel.backend) == ("attention", "cuda")]


def compiled_modes():
    return {family_and_mode(kernel)[1] for kernel in gpu_kernels()}


def has_twin_with_more_sinks(kernel):
    parts = family_and_mode(kernel)
    return bool(parts) and any(SINK_MODES[parts[1]] < SINK_MODES[mode] for mode in compiled_modes())


def sliding_lacks(case, options):
    group = case.q.shape[-2] // case.keys[0].shape[1]
    step_tokens = 64 // math.ceil(group / math.ceil(group / 64))
    window = options.get("window")
    left, right = window if isinstance(window, tuple) else (window and window - 1, window and 0)
    sides = [left, 0 if options.get("causal") else right]
    seen = sum(math.inf if side is None or side < 0 else side for side in sides) + step_tokens
    sink_tokens = options.get("sink_tokens") or 0
    keys = min(seen, capacity_of(options)) + 8 * bool(sink_tokens)
    is_fp32 = options["out"].itemsize == 4
    return ["so many keys"] * (keys > 425) + ["so many sink tokens"] * (sink_tokens > 8) + ["fp32 results"] * is_fp32


def capacity_of(options):
    rows = options["k"].shape[-3]
    return rows if options.get("page_table") is None else rows * options["page_table"].shape[1]


def refusal(kernel, case, options):
    """What the kernel lacks for the case with these options, or None if it must serve it."""
    given = {name for name, value in options.items() if value is not None and (not np.isscalar(value) or value)}
    if kernel == "cpu_attention_amx":
        return None if case.q.dtype == BF16 else "this dtype"
    if not family_and_mode(kernel):
        return None
    family, mode = family_and_mode(kernel)
    lacks = [f"sink {kind}" for kind in sorted(SINK_MODES["both"] - SINK_MODES[mode]) if f"sink_{kind}" in given]
    if widest := {"sm90_window": 64, "sm90_sliding": 64, "sm90_chunk": 128}.get(family):
        lacks += ["these widths"] * (max(case.key_dim, case.value_dim) > widest) + ["e4m3"] * (case.key_dtype == E4M3)
        lacks += sorted(given & {"softcap", "alibi_slopes", "bias", "dropout"})
    if family == "sm90_sliding":
        lacks += sliding_lacks(case, options)
    if family in ("sm90_prefill", "sm90_window", "sm90_sliding"):
        lacks += ["splits"] * ((options.get("splits") or 1) > 1)
    if family.endswith("kb"):
        lacks += ["widths up to 128"] * (max(case.key_dim, case.value_dim) <= 128)
    if family in ("sm90_chunk", "sm90_decode"):
        lacks += given & {"batch_invariant"}
    if family.startswith("sm75") or (family == "sm90_mixed" and "batch_invariant" in given):
        lacks += ["these e4m3 widths"] * bool(case.key_dtype == E4M3 and (case.key_dim % 16 or case.value_dim % 16))
    return " or ".join(lacks) or None


class AttentionTarget(Target):
    @property
    def sinks(self):
        """The kinds of sink that the kernel has."""
        parts = family_and_mode(self.kernel or "")
        return SINK_MODES[parts[1] if parts else "both"]

    @property
    def least_width(self):
        return 144 if "kb_" in (self.kernel or "") else 16

    def serves(self, case):
        return True  # the call itself checks each refusal

    def refusal(self, case, options):
        if self.kernel:
            return refusal(self.kernel, case, options)
        if self.memory.on_gpu and all(refusal(kernel, case, options) for kernel in gpu_kernels()):
            return "a sink mode that is not compiled"
        return None

    def call(self, case, **options):
        return HeadCall(self, case, **options)

    def check(self, case, **options):
        __tracebackhide__ = True
        return self.call(case, **options).check()

    def check_splits(self, case, splits=(1, 3), **options):
        __tracebackhide__ = True
        for call in self.call(case, **options).with_splits(splits):
            call.check()

    def check_rows(self, case, values, lses, splits=(1, 3), **options):
        """Checks a probe against its answer by hand; see `check_exactly`."""
        __tracebackhide__ = True
        for call in self.call(case, **options).with_splits(splits):
            with call.noted():
                check_exactly(case, call.run(), values, lses)


class HeadCall(AttentionCall):
    """A call that its kernel does not serve is checked to be refused, and the test is then skipped.

    The layout "fused" slices q from a tensor of more heads, and k and v from one tensor. In "unlike" all differ.
    """

    operator = "attention"

    def __init__(self, target, case, **options):
        self._target, self.case = target, case
        super().__init__(target, case, **options)

    @property
    def index_tensors(self):
        return [self[name] for name in self._index_names]

    @property
    def _index_names(self):
        names = ("kv_lengths", "page_table", "kv_offsets", "kv_starts", "q_offsets")
        return [name for name in names if self.arguments.get(name) is not None]

    def _layout_of(self, name):
        return UNLIKE[name] if self._layout == "unlike" else self._layout

    def _place_queries(self, case):
        if self._layout != "fused":
            return {"q": self.memory.put(case.q, self._layout_of("q"))}
        *tokens, heads, width = case.q.shape
        q = self.memory.blank((*tokens, heads + 3, width), case.q.dtype)[..., 1 : heads + 1, :]
        self.memory.write(q, case.q)
        return {"q": q}

    def _place_keys(self, case, separate_rope):
        if self._layout == "fused" and case.key_dtype != E4M3:
            return dict(zip("kv", case.split(self.memory.put(case.kv)), strict=True))
        return {name: self._place_cache(name, rows) for name, rows in zip("kv", case.split(case.kv), strict=True)}

    def _place_cache(self, name, rows):
        if rows.dtype != E4M3:
            return self.memory.put(rows, self._layout_of(name))
        *slots, width = rows.shape
        strides = strides_of((*slots, width + -width % ROW_ALIGNMENT), self._layout_of(name), gap=ROW_ALIGNMENT)
        return self.memory.put(rows.view(np.uint8), tuple(strides)).view(self.memory.dtype(E4M3))

    def _query_inputs(self, case):
        return [(self["q"], case.q)]

    def _key_inputs(self, case):
        for name, rows in zip("kv", case.split(case.kv), strict=True):
            is_e4m3 = rows.dtype == E4M3
            yield (self[name].view(self.memory.dtype(np.uint8)), rows.view(np.uint8)) if is_e4m3 else (self[name], rows)
        options = case.all_options
        yield from ((self[name], values) for name, values in options.items() if isinstance(values, np.ndarray))

    def _prepare(self):
        if reason := self._checked_refusal():
            self.assert_nothing_written()
            pytest.skip(f"refused, as it should be: {reason}")
        super()._prepare()

    def _checked_refusal(self):
        self.arguments["workspace"] = None
        reason = self._target.refusal(self.case, self.arguments)
        if reason:
            for function in (lt.plan_attention, lt.attention):
                with pytest.raises(NotImplementedError, match=self._target.kernel or "LATENTIA_SINK_MODES"):
                    function(**self.arguments)
        return reason

    def with_splits(self, counts):
        """Yields this call with each count of splits that the kernel takes. It must refuse the others."""
        for index, splits in enumerate(counts):
            self.arguments["splits"] = splits
            if not self._checked_refusal():
                super()._prepare()
                if index:
                    self._poison_results()
                yield self

    def _poison_results(self):
        for tensor in (self["out"], self["lse"]):
            tensor.view(self.memory.dtype(f"i{tensor.itemsize}"))[...] = -1

    @contextlib.contextmanager
    def noted(self, *notes):
        """Adds to a failure what the test's name may not say."""
        try:
            yield
        except (AssertionError, RuntimeError) as error:
            schedule = {name: self.arguments.get(name) for name in ("splits", "batch_invariant")}
            call = f"ran on {self.plan.kernel}, {schedule}, layout {self._layout}, out {self['out'].dtype}"
            error.add_note("; ".join([*notes, call]))
            raise

    def check(self, case=None, **changes):
        __tracebackhide__ = True
        with self.noted():
            result = self.run(**changes)
            (case or self.case).expected.check(*result)
        return result

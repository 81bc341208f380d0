"""Says where a result of `lt.attention` is wrong, so that the log of a run is enough to find the fault."""

import ml_dtypes
import numpy as np
from memory import bits

REQUESTS_SHOWN = 3
RUNS_SHOWN = 6


class Answer:
    """A case's `reference.Expected`, whose failure names the requests, tokens, heads and channels that are wrong."""

    def __init__(self, case, expected):
        self._case, self._expected = case, expected
        self.out, self.lse = expected.out, expected.lse

    def check(self, out, lse):
        __tracebackhide__ = True
        comparison = self._expected.compare(out, lse)
        if not comparison.passed:
            sizes = np.abs(self.out).max(axis=-1, keepdims=True)
            limits = comparison.out_limit * np.maximum(sizes, _least(self._case.q.dtype)), comparison.lse_limit
            raise AssertionError(f"{comparison}\n{mistakes(self._case, (out, lse), (self.out, self.lse), limits)}")


def check_exactly(case, result, values, lses):
    """Each channel of a row holds its one of `values`, to a unit in the last place of q's type. Both broadcast."""
    __tracebackhide__ = True
    out, lse = result
    exact = np.broadcast_to(np.asarray(values, float)[..., None], out.shape), np.broadcast_to(lses, lse.shape)
    finite_lses = np.where(np.isfinite(exact[1]), exact[1], 0)
    limits = float(ml_dtypes.finfo(case.q.dtype).eps) * np.abs(exact[0]), 1e-5 + 2e-6 * np.abs(finite_lses)
    if report := mistakes(case, result, exact, limits):
        raise AssertionError(f"the result differs from the answer by hand\n{report}")


def mistakes(case, result, exact, limits):
    """A report of the elements of `(out, lse)` that are further than their limits from the exact ones, or ""."""
    lines = []
    for name, actual, right, limit in zip(("out", "lse"), result, exact, limits, strict=True):
        widened = actual.astype(np.float64)
        with np.errstate(invalid="ignore"):
            wrong = (widened != right) & ~(np.abs(widened - right) <= limit)
        requests = [request for request in range(len(case.keys)) if wrong[case.tokens_of(request)].any()]
        if requests:
            lines.append(f"{name}: {wrong.sum()} of {wrong.size} are wrong, in requests {_runs(requests)}")
        for request in requests[:REQUESTS_SHOWN]:
            places = _places(*case.rows_of(request, (wrong, actual, right)))
            lines.append(f"  request {request} (q {len(case.queries[request])}, kv {len(case.keys[request])}) {places}")
    return "\n".join([*lines, f"case: {case}"]) if lines else ""


def _places(wrong, actual, right):
    places = np.nonzero(wrong)
    axes = ", ".join(f"{name} {_runs(at)}" for name, at in zip(("tokens", "heads", "channels"), places, strict=False))
    values = actual[wrong].astype(np.float64)
    unwritten = bits(actual[wrong]) == -1  # the poison; arithmetic makes other NaNs
    kinds = {
        "unwritten or poison": unwritten,
        "NaN": np.isnan(values) & ~unwritten,
        "infinite": np.isinf(values),
        "zero": values == 0,
    }
    counts = "".join(f", {found.sum()} {kind}" for kind, found in kinds.items() if found.any())
    first = [int(at[0]) for at in places]
    return f"{axes}: {len(values)} wrong{counts}; {first} is {values[0]:.6g}, not {right[tuple(first)]:.6g}"


def _runs(indices):
    """Such as "0-7,16,24-31"."""
    distinct = np.unique(indices)
    runs = np.split(distinct, np.flatnonzero(np.diff(distinct) > 1) + 1)
    shown = [f"{run[0]}-{run[-1]}" if len(run) > 1 else f"{run[0]}" for run in runs[:RUNS_SHOWN]]
    return ",".join(shown) + (f",...{distinct[-1]}" if len(runs) > RUNS_SHOWN else "")


def _least(dtype):
    return float(ml_dtypes.finfo(dtype).smallest_normal)

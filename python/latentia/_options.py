"""Options that several operators take, in the form that the compiled library reads."""

from numbers import Integral, Real
from typing import Any, TypeAlias

Window: TypeAlias = int | tuple[int | None, int | None] | None


def is_top_left(align: Any) -> bool:
    if align not in ("bottom_right", "top_left"):
        raise ValueError(f"align is {align!r}; it must be 'bottom_right' or 'top_left'")
    return bool(align == "top_left")


def window_sides(window: Any) -> tuple[int | None, int | None]:
    if isinstance(window, (tuple, list)):
        if len(window) != 2:
            raise ValueError(f"window is {window!r}; a two-sided window must be (left, right)")
        return window[0], window[1]
    if type(window) is not int and (isinstance(window, bool) or not isinstance(window, Integral)):
        raise TypeError(f"window is {window!r}; it must be None, an integer or (left, right)")
    if window < 1:
        raise ValueError(f"window is {window}; it must be at least 1, as it counts the query's own key")
    return int(window) - 1, 0


def number_or_tensor(name: str, scale: Any) -> Any:
    """A scale of 8-bit codes: None, a float or a tensor."""
    if scale is None or type(scale) is float or hasattr(scale, "__dlpack__"):
        return scale
    if not isinstance(scale, Real) or isinstance(scale, bool):
        raise TypeError(f"{name} is {scale!r}; it must be None, a number or a tensor")
    return float(scale)

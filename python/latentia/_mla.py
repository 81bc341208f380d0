"""Dense multi-head latent attention over a paged cache."""

from dataclasses import dataclass
from numbers import Integral
from typing import Any, TypeAlias

from latentia._cache import LatentCache
from latentia._call import Call, result_dtype, stream_handle
from latentia._frameworks import DIRECT_TYPE, Tensor, contiguous_like
from latentia._native import library, rows_from

Window: TypeAlias = int | tuple[int | None, int | None] | None

_INPUTS = (
    "q_latent",
    "q_rope",
    "cache.data",
    "cache.rope",
    "page_table",
    "kv_lengths",
    "kv_starts",
    "q_offsets",
    "sink_logits",
)
_TENSORS = len(_INPUTS) + 3  # and workspace, out and lse
_native_mla = library.mla


@dataclass(frozen=True, slots=True)
class MlaPlan:
    """The host's choices for a call. They depend on shapes and options, never on lengths or pages."""

    kernel: str
    workspace_bytes: int


def mla(
    q_latent: Tensor,
    q_rope: Tensor,
    cache: LatentCache,
    page_table: Tensor,
    kv_lengths: Tensor,
    *,
    scale: float,
    causal: bool = True,
    window: Window = None,
    sink_tokens: int = 0,
    sink_logits: Tensor = None,
    lse_includes_sink: bool = True,
    align: str = "bottom_right",
    kv_starts: Tensor = None,
    q_offsets: Tensor = None,
    max_q_len: int | None = None,
    out: Tensor = None,
    lse: Tensor = None,
    out_dtype: Any = None,
    workspace: Tensor = None,
    plan: MlaPlan | None = None,
    stream: Any = None,
    batch_invariant: bool = False,
    kernel: str | None = None,
    splits: int | None = None,
) -> tuple[Tensor, Tensor]:
    """Attends from queries in latent form to each request's cached tokens, and returns `(out, lse)`.

    `q_latent` is `[B, S, H, latent_dim]`, or `[T, H, latent_dim]` with `q_offsets[B + 1]` and `max_q_len`; `q_rope` is
    the same, `rope_dim` wide. `page_table[B, pages]` and `kv_lengths[B]` give each request's keys, which include its
    query tokens. `out` is shaped like `q_latent`, and `lse` is fp32 without the last dimension.
    docs/api.md describes every option.
    """
    # Plain PyTorch tensors go straight to the library, which allocates lse and workspace on PyTorch's current stream.
    direct = type(q_latent) is DIRECT_TYPE and out_dtype is None
    if stream is not None:
        direct = direct and out is not None and lse is not None and workspace is not None
    elif direct and out is None:
        out = contiguous_like(q_latent)
    arguments = _native_arguments(
        q_latent, q_rope, cache, page_table, kv_lengths, kv_starts, q_offsets, sink_logits, workspace, out, lse,
        scale, causal, window, sink_tokens, lse_includes_sink, align, max_q_len, batch_invariant, kernel, splits, plan,
        stream,
    )  # fmt: skip
    if (
        direct
        and type(out) is DIRECT_TYPE
        and not (q_latent.requires_grad or out.requires_grad or getattr(q_rope, "requires_grad", False))
        and (sink_logits is None or not getattr(sink_logits, "requires_grad", False))
        and (lse is None or (type(lse) is DIRECT_TYPE and not lse.requires_grad))
        and (workspace is None or type(workspace) is DIRECT_TYPE)
    ):
        try:
            new_lse = _native_mla(*arguments)
            return out, new_lse if lse is None else lse
        except BufferError:
            pass  # an input of another framework needs converting; nothing has run yet
        except RuntimeError:
            _converted(Call("q_latent", q_latent, None), arguments)  # names the tensor, if PyTorch would not lend one
            raise

    with Call("q_latent", q_latent, stream) as call:
        inputs, native_out, native_lse, options = _converted(call, arguments)
        dtype = result_dtype(inputs[0], native_out, out_dtype)
        if out is None or lse is None:
            library.plan_mla(None, *inputs, native_out, native_lse, *options)  # check first, then allocate
            shape = tuple(inputs[0].shape)
            out, native_out = call.result("out", out, shape, dtype)
            lse, native_lse = call.result("lse", lse, shape[:-1], "float32")
        _native_mla(*inputs, native_out, native_lse, *options)
    return out, lse


def plan_mla(
    q_latent: Tensor, q_rope: Tensor, cache: LatentCache, page_table: Tensor, kv_lengths: Tensor, **options: Any
) -> MlaPlan:
    """Checks the arguments of `mla` and returns its choice of kernel and its workspace size. It reads no values."""
    defaults = mla.__kwdefaults__ or {}
    if unknown := options.keys() - defaults.keys() - {"scale"}:
        raise TypeError(f"plan_mla() got an unexpected keyword argument {unknown.pop()!r}")
    options = {"scale": None} | defaults | options
    out_dtype = options.pop("out_dtype")
    arguments = _native_arguments(q_latent, q_rope, cache, page_table, kv_lengths, **options)
    call = Call("q_latent", q_latent, options["stream"])
    inputs, out, lse, scalars = _converted(call, arguments)
    dtype = result_dtype(inputs[0], out, out_dtype)
    if out is None and out_dtype is not None:
        _, out = call.result("out", None, tuple(inputs[0].shape), dtype)
    [(kernel, workspace_bytes)] = rows_from(library.plan_mla, *inputs, out, lse, *scalars)
    return MlaPlan(kernel, workspace_bytes)


def _native_arguments(
    q_latent: Tensor, q_rope: Tensor, cache: LatentCache, page_table: Tensor, kv_lengths: Tensor,
    kv_starts: Tensor, q_offsets: Tensor, sink_logits: Tensor, workspace: Tensor, out: Tensor, lse: Tensor,
    scale: float, causal: bool, window: Window, sink_tokens: int, lse_includes_sink: bool, align: str,
    max_q_len: int | None, batch_invariant: bool, kernel: str | None, splits: int | None, plan: MlaPlan | None,
    stream: Any,
) -> tuple[Any, ...]:  # fmt: skip
    """The tensors, the options and the stream, in the order in which the compiled library reads them."""
    if not isinstance(cache, LatentCache):
        raise TypeError(f"cache is of type {type(cache).__name__}; it must be a LatentCache")
    if plan is not None and not isinstance(plan, MlaPlan):
        raise TypeError(f"plan is of type {type(plan).__name__}; it must come from plan_mla")
    top_left = align != "bottom_right"
    if top_left and align != "top_left":
        raise ValueError(f"align is {align!r}; it must be 'bottom_right' or 'top_left'")
    left, right = (None, None) if window is None else _window_sides(window)
    return (
        q_latent, q_rope, cache.data, cache.rope, page_table, kv_lengths, kv_starts, q_offsets, sink_logits,
        workspace, out, lse,
        cache.rope_dim, scale, causal, left, right, sink_tokens, lse_includes_sink, top_left, max_q_len,
        batch_invariant, kernel, splits, None if plan is None else plan.kernel,
        None if stream is None else stream_handle(stream),
    )  # fmt: skip


def _window_sides(window: Any) -> tuple[int | None, int | None]:
    if isinstance(window, tuple | list):
        if len(window) != 2:
            raise ValueError(f"window is {window!r}; a two-sided window must be (left, right)")
        return window[0], window[1]
    if type(window) is not int and (isinstance(window, bool) or not isinstance(window, Integral)):
        raise TypeError(f"window is {window!r}; it must be None, an integer or (left, right)")
    if window < 1:
        raise ValueError(f"window is {window}; it must be at least 1, as it counts the query's own key")
    return int(window) - 1, 0


def _converted(call: Call, arguments: tuple[Any, ...]) -> tuple[list[Tensor], Tensor, Tensor, tuple[Any, ...]]:
    """The native arguments of a call in any framework: those before out, out, lse, and those after."""
    *inputs, workspace, out, lse = arguments[:_TENSORS]
    before = [*map(call.read, _INPUTS, inputs), call.write("workspace", workspace)]
    return before, call.write("out", out), call.write("lse", lse), (*arguments[_TENSORS:-1], call.stream)

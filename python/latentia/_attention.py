"""What the attention operators share: the way from their arguments to a compiled function, and plans."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from latentia._call import Call, result_dtype
from latentia._frameworks import DIRECT_TYPE, Tensor, contiguous_like
from latentia._native import rows_from

# A call's arguments in the order of src/bindings/signatures.cpp. One flat tuple is the cheapest thing to pass there.
Arguments: TypeAlias = tuple[Any, ...]
# The name of each argument that may be a tensor, and None for any other that comes before one.
TensorNames: TypeAlias = tuple[str | None, ...]

# Every operator starts with these tensors, then the stream, the plan and five more options.
_SHARED = ("out", "q_latent", "q_rope", "sink_logits", "workspace", "lse", "q_offsets", *[None] * 7)
_OUT, _Q_LATENT, _LSE, _STREAM = 0, 1, 5, 7
_WRITTEN = frozenset(("out", "workspace", "lse", "max_logits"))


@dataclass(frozen=True, slots=True)
class MlaPlan:
    """The host's choices for a call. They depend on shapes and options, never on lengths, pages or indices."""

    kernel: str
    workspace_bytes: int


class Operator:
    """A compiled function, the one that plans it, and the arguments that follow the shared ones."""

    __slots__ = ("_names", "_native_plan", "_native_run")

    def __init__(self, run: Callable[..., Tensor], plan: Callable[..., None], own: TensorNames) -> None:
        self._native_run, self._native_plan, self._names = run, plan, _SHARED + own

    def run(
        self, arguments: Arguments, width: int | None, out_dtype: Any, stream: Any, may_be_direct: bool
    ) -> tuple[Tensor, Tensor]:
        """`width` is the output's, where that may not be the query's."""
        out, q_latent, q_rope, sink_logits, workspace, lse = arguments[:6]
        # Plain PyTorch tensors go straight to the library, which allocates lse and workspace on PyTorch's stream.
        if (
            may_be_direct
            and type(q_latent) is DIRECT_TYPE
            and out_dtype is None
            and (stream is None or not (out is None or lse is None or workspace is None))
            and not (q_latent.requires_grad or getattr(q_rope, "requires_grad", False))
            and (sink_logits is None or not getattr(sink_logits, "requires_grad", False))
            and (out is None or (type(out) is DIRECT_TYPE and not out.requires_grad))
            and (lse is None or (type(lse) is DIRECT_TYPE and not lse.requires_grad))
            and (workspace is None or type(workspace) is DIRECT_TYPE)
        ):
            if out is None:
                out = contiguous_like(q_latent, width)
                arguments = (out,) + arguments[1:]  # noqa: RUF005 (unpacking would build a list first)
            try:
                new_lse = self._native_run(*arguments)
                return out, new_lse if lse is None else lse
            except BufferError:
                pass  # an input of another framework needs converting; nothing has run yet
            except RuntimeError:
                self._converted(Call("q_latent", q_latent, None), arguments)  # names a tensor that PyTorch won't lend
                raise

        with Call("q_latent", q_latent, stream) as call:
            native = self._converted(call, arguments)
            dtype = result_dtype(native[_Q_LATENT], native[_OUT], out_dtype)
            if out is None or lse is None:
                self._native_plan(None, *native)  # check first, then allocate
                shape = _out_shape(native[_Q_LATENT], width)
                out, native[_OUT] = call.result("out", out, shape, dtype)
                lse, native[_LSE] = call.result("lse", lse, shape[:-1], "float32")
            self._native_run(*native)
        return out, lse

    def plan(self, arguments: Arguments, width: int | None, out_dtype: Any, stream: Any) -> MlaPlan:
        call = Call("q_latent", arguments[_Q_LATENT], stream)
        native = self._converted(call, arguments)
        dtype = result_dtype(native[_Q_LATENT], native[_OUT], out_dtype)
        if native[_OUT] is None and out_dtype is not None:
            _, native[_OUT] = call.result("out", None, _out_shape(native[_Q_LATENT], width), dtype)
        [(kernel, workspace_bytes)] = rows_from(self._native_plan, *native)
        return MlaPlan(kernel, workspace_bytes)

    def _converted(self, call: Call, arguments: Arguments) -> list[Any]:
        native = list(arguments)
        for index, (name, value) in enumerate(zip(self._names, arguments, strict=False)):
            if name is not None and not (type(value) is float and name.endswith("cache.scale")):
                native[index] = call.write(name, value) if name in _WRITTEN else call.read(name, value)
        native[_STREAM] = call.stream
        return native


def with_defaults(operator: Callable[..., Any], given: dict[str, Any]) -> dict[str, Any]:
    """Every option of an operator, from those that were given to plan it."""
    defaults = {"scale": None} | (operator.__kwdefaults__ or {})
    if unknown := given.keys() - defaults.keys():
        raise TypeError(f"plan_{operator.__name__}() got an unexpected keyword argument {unknown.pop()!r}")
    return defaults | given


def kernel_of(plan: MlaPlan) -> str:
    if not isinstance(plan, MlaPlan):
        raise TypeError(f"plan is of type {type(plan).__name__}; it must come from plan_mla or plan_sparse_mla")
    return plan.kernel


def _out_shape(query: Tensor, width: int | None) -> tuple[int, ...]:
    shape = tuple(query.shape)
    return shape if width is None else (*shape[:-1], width)

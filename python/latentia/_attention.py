"""What the attention operators share: the way from their arguments to a compiled function, and plans."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from latentia._call import Call, result_dtype, stream_handle
from latentia._frameworks import DIRECT_TYPE, Tensor, contiguous_like
from latentia._native import rows_from

# An operator's options and its tensors, each in the order of src/bindings/signatures.cpp.
Arguments: TypeAlias = tuple[tuple[Any, ...], tuple[Tensor, ...]]

# Every operator's tensors start with these.
_SHARED_TENSORS = ("q_latent", "q_rope", "sink_logits", "workspace", "lse", "q_offsets")
_LSE = _SHARED_TENSORS.index("lse")
_WRITTEN = frozenset(("workspace", "lse", "max_logits"))


@dataclass(frozen=True, slots=True)
class MlaPlan:
    """The host's choices for a call. They depend on shapes and options, never on lengths, pages or indices."""

    kernel: str
    workspace_bytes: int


class Operator:
    """A compiled function, the one that plans it, and the names of the tensors that are its own."""

    __slots__ = ("_native_plan", "_native_run", "_tensor_names")

    def __init__(self, run: Callable[..., Tensor], plan: Callable[..., None], own_tensors: tuple[str, ...]) -> None:
        self._native_run, self._native_plan = run, plan
        self._tensor_names = _SHARED_TENSORS + own_tensors

    def run(
        self, arguments: Arguments, width: int | None, out: Tensor, out_dtype: Any, plan: MlaPlan | None, stream: Any,
        may_be_direct: bool = True,
    ) -> tuple[Tensor, Tensor]:  # fmt: skip
        """`width` is the output's, where that may not be the query's."""
        options, tensors = arguments
        q_latent, q_rope, sink_logits, workspace, lse = tensors[:5]
        planned = None if plan is None else _kernel_of(plan)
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
            try:
                handle = None if stream is None else stream_handle(stream)
                new_lse = self._native_run(out, handle, planned, *options, *tensors)
                return out, new_lse if lse is None else lse
            except BufferError:
                pass  # an input of another framework needs converting; nothing has run yet
            except RuntimeError:
                self._converted(Call("q_latent", q_latent, None), tensors)  # names a tensor that PyTorch would not lend
                raise

        with Call("q_latent", q_latent, stream) as call:
            converted, native_out = self._converted(call, tensors), call.write("out", out)
            dtype = result_dtype(converted[0], native_out, out_dtype)
            if out is None or lse is None:
                self._native_plan(None, native_out, call.stream, planned, *options, *converted)  # check, then allocate
                shape = _out_shape(converted[0], width)
                out, native_out = call.result("out", out, shape, dtype)
                lse, converted[_LSE] = call.result("lse", lse, shape[:-1], "float32")
            self._native_run(native_out, call.stream, planned, *options, *converted)
        return out, lse

    def plan(
        self, arguments: Arguments, width: int | None, out: Tensor, out_dtype: Any, plan: MlaPlan | None, stream: Any
    ) -> MlaPlan:
        options, tensors = arguments
        planned = None if plan is None else _kernel_of(plan)
        call = Call("q_latent", tensors[0], stream)
        converted, out = self._converted(call, tensors), call.write("out", out)
        dtype = result_dtype(converted[0], out, out_dtype)
        if out is None and out_dtype is not None:
            _, out = call.result("out", None, _out_shape(converted[0], width), dtype)
        [(kernel, workspace_bytes)] = rows_from(self._native_plan, out, call.stream, planned, *options, *converted)
        return MlaPlan(kernel, workspace_bytes)

    def _converted(self, call: Call, tensors: tuple[Tensor, ...]) -> list[Tensor]:
        """A call leaves out the last tensors when they are absent, and a cache's scale may be a number."""
        return [
            tensor
            if type(tensor) is float and name.endswith("cache.scale")
            else (call.write if name in _WRITTEN else call.read)(name, tensor)
            for name, tensor in zip(self._tensor_names, tensors, strict=False)
        ]


def planned_options(operator: Callable[..., Any], given: dict[str, Any]) -> tuple[dict[str, Any], list[Any]]:
    """Fills in an operator's defaults, and sets apart the options that `Operator.plan` takes itself."""
    options = {"scale": None} | (operator.__kwdefaults__ or {})
    if unknown := given.keys() - options.keys():
        raise TypeError(f"plan_{operator.__name__}() got an unexpected keyword argument {unknown.pop()!r}")
    options |= given
    return options, [options.pop(name) for name in ("out", "out_dtype", "plan", "stream")]


def _kernel_of(plan: MlaPlan) -> str:
    if not isinstance(plan, MlaPlan):
        raise TypeError(f"plan is of type {type(plan).__name__}; it must come from plan_mla or plan_sparse_mla")
    return plan.kernel


def _out_shape(query: Tensor, width: int | None) -> tuple[int, ...]:
    shape = tuple(query.shape)
    return shape if width is None else (*shape[:-1], width)

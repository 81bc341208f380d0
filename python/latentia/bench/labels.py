"""The short names by which tables and `--case` know a case."""

import dataclasses
from collections.abc import Iterator

from latentia.bench.cases import Case
from latentia.bench.shapes import (
    AttentionShape,
    CopyShape,
    DualPathShape,
    MixedShape,
    MlaShape,
    Q8Shape,
    SparsePrefillShape,
)


def q8_label(shape: Q8Shape) -> str:
    """Such as "2048x8192 32t": rows x columns, tokens, then whatever is not the default."""
    words = [f"{shape.rows}x{shape.cols} {shape.tokens}t"]
    if shape.experts:
        words.append(f"{shape.slots} of {shape.experts} experts" + " own_inputs" * shape.own_inputs)
    return " ".join(words + [word for word in (shape.dtype, shape.activations) if word not in ("bf16", "float")])


def _attention_words(shape: AttentionShape) -> Iterator[str]:
    yield f"{shape.heads}/{shape.kv_heads}h d{shape.dim}" + f"/{shape.value_dim}" * (shape.value_dim != shape.dim)
    if isinstance(shape, MixedShape):
        yield "{}q 1x{} +".format(*shape.sizes()[0])
    yield f"{shape.q_len}q {shape.batch}x{shape.kv_len or shape.q_len}"
    if shape.page_size:
        yield f"page{shape.page_size}"
    for field in dataclasses.fields(AttentionShape):
        value = getattr(shape, field.name)
        if field.name in ("dim_v", "page_size") or field.default in (value, dataclasses.MISSING):
            continue
        if isinstance(value, bool):
            yield field.name if value else f"non{field.name}"
        else:
            yield value if isinstance(value, str) else f"{field.name}={value}"


def label(case: Case) -> str:
    """Such as "16h 1q 64x4096 skewed": heads, query tokens, batch x keys, then whatever is not the default."""
    shape = case.shape
    if shape is None:
        return case.op
    if isinstance(shape, Q8Shape):
        return q8_label(shape)
    if isinstance(shape, AttentionShape):
        return " ".join(_attention_words(shape))
    if isinstance(shape, CopyShape):
        given = (field.name for field in dataclasses.fields(shape) if getattr(shape, field.name) != field.default)
        return " ".join([case.op, *(f"{name}={getattr(shape, name)}" for name in given)])
    if isinstance(shape, MlaShape | DualPathShape):
        keys = str(shape.kv_len)
    else:
        keys = f"top{shape.topk}" + (f"+{shape.extra_topk}" if shape.extra_topk else "")
        keys += f" of {shape.kv_len}" if isinstance(shape, SparsePrefillShape) else ""
    words = [f"{shape.heads}h {shape.q_len}q {shape.batch}x{keys}"]
    for field in dataclasses.fields(MlaShape if isinstance(shape, MlaShape) else shape):
        value = getattr(shape, field.name)
        if field.name not in ("q_len", "extra_topk") and field.default not in (value, dataclasses.MISSING):
            words.append(value if isinstance(value, str) and field.name != "scales" else f"{field.name}={value}")
    return " ".join(words)

"""Parts for `lt.merge`, and a call with NaN in its outputs."""

import numpy as np
from cases import normal
from memory import BF16, FP32

import latentia as lt

ROWS = (2, 3, 5)


def random_parts(count, rows=ROWS, width=512, dtype=BF16):
    """About a fifth of the rows are empty."""
    generator = np.random.default_rng(count)
    parts = [(normal(generator, (*rows, width), dtype), 3 * normal(generator, rows, FP32)) for _ in range(count)]
    for out, lse in parts:
        empty = generator.random(rows) < 0.2
        out[empty], lse[empty] = 0, -np.inf
    return parts


def put_parts(memory, parts, layout="packed", shift=0):
    return [(memory.put(out, layout, shift), memory.put(lse, layout)) for out, lse in parts]


def merge(memory, parts, *, layout="packed", shift=0, out_dtype=None, sink_logits=None, **options):
    shape, dtype = parts[0][0].shape, parts[0][0].dtype if out_dtype is None else out_dtype
    outputs = {"out": memory.blank(shape, dtype, shift=shift), "lse": memory.blank(shape[:-1], FP32)}
    tensors = put_parts(memory, parts, layout, shift)
    return memory.get_all(lt.merge(tensors, sink_logits=memory.put(sink_logits), **outputs, **options))

"""What each kind of case computes, and the sizes that follow. A shape's fields are the keys of its line."""

from latentia.bench.shapes.attention import AttentionShape, DecodeShape, MixedShape, PrefillShape
from latentia.bench.shapes.base import DTYPES, TOKEN_BYTES, CaseError, LatentShape, OperatorShape, Shape
from latentia.bench.shapes.copies import AppendKvShape, AppendShape, CopyShape, GatherShape, MergeShape
from latentia.bench.shapes.dense import DenseShape, Fp8MlaShape, MlaShape, Run
from latentia.bench.shapes.dual_path import DualPathShape
from latentia.bench.shapes.q8 import Q8Shape
from latentia.bench.shapes.sparse import SparseDecodeShape, SparsePrefillShape, SparseShape

__all__ = [
    "DTYPES",
    "SHAPE_OF_OP",
    "TOKEN_BYTES",
    "AnyShape",
    "AppendKvShape",
    "AppendShape",
    "AttentionShape",
    "CaseError",
    "CaseShape",
    "CopyShape",
    "DecodeShape",
    "DenseShape",
    "DualPathShape",
    "Fp8MlaShape",
    "GatherShape",
    "LatentShape",
    "MergeShape",
    "MixedShape",
    "MlaShape",
    "OperatorShape",
    "PrefillShape",
    "Q8Shape",
    "Run",
    "Shape",
    "SparseDecodeShape",
    "SparsePrefillShape",
    "SparseShape",
]

CaseShape = MlaShape | DualPathShape | SparseShape | AttentionShape | Q8Shape  # those with a plan and kernels
AnyShape = CaseShape | CopyShape

SHAPE_OF_OP: dict[str, type[AnyShape]] = {
    "mla_decode": MlaShape,
    "mla_decode_fp8": Fp8MlaShape,
    "mla_sparse_decode": SparseDecodeShape,
    "mla_sparse_prefill": SparsePrefillShape,
    "mla_shared_prefix": DualPathShape,
    "mla_dual_path": DualPathShape,
    "attention_prefill": PrefillShape,
    "attention_decode": DecodeShape,
    "attention_mixed": MixedShape,
    "q8_matmul": Q8Shape,
    "append": AppendShape,
    "gather": GatherShape,
    "append_kv": AppendKvShape,
    "merge": MergeShape,
}

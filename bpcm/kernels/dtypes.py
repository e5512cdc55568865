"""The dtypes that BPCM knows, under the names that NumPy and torch share, and the ops on each."""

from typing import NamedTuple

from bpcm.errors import ArgumentError, suggest

OPS = ("sum", "avg", "min", "max", "prod", "band", "bor", "bxor")

_FLOAT_OPS = ("sum", "avg", "min", "max", "prod")
_COMPLEX_OPS = ("sum", "avg", "prod")
_BOOL_OPS = tuple(op for op in OPS if op != "avg")


class Dtype(NamedTuple):
    name: str
    itemsize: int
    ops: tuple[str, ...]


#: The dtype of each complex dtype's real and imaginary parts.
COMPLEX_PARTS = {"complex32": "float16", "complex64": "float32", "complex128": "float64"}
_FLOAT8 = ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")

#: A dtype's position is its code on the wire, so new ones go at the end.
DTYPES = {
    dtype.name: dtype
    for dtype in (
        Dtype("bool", 1, _BOOL_OPS),
        *(Dtype(f"{u}int{bits}", bits // 8, OPS) for u in ("", "u") for bits in (8, 16, 32, 64)),
        Dtype("bfloat16", 2, _FLOAT_OPS),
        *(Dtype(f"float{bits}", bits // 8, _FLOAT_OPS) for bits in (16, 32, 64)),
        *(Dtype(f"complex{bits}", bits // 8, _COMPLEX_OPS) for bits in (32, 64, 128)),
        *(Dtype(f"float8_{layout}", 1, ()) for layout in _FLOAT8),
    )
}


def require_op(op: str, dtype: str) -> None:
    if op not in OPS:
        raise ArgumentError(f"unknown op {op!r}; {suggest(str(op), OPS)}")
    if op not in DTYPES[dtype].ops:
        others = ", ".join(DTYPES[dtype].ops) or "none"
        raise ArgumentError(f"op {op!r} is not defined for dtype {dtype}; its ops are: {others}")

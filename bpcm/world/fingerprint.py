"""An operation's fingerprint: 64 bits that say what was called, and can be turned back to text."""

import zlib

from bpcm.engine.schedule import Signature
from bpcm.kernels.dtypes import DTYPES, OPS
from bpcm.plan.collectives import COLLECTIVES

#: Bits for the collective, the dtype, the op, the root, GPU memory, and a checksum of the method.
_WIDTHS = (5, 6, 4, 24, 1, 23)


def fingerprint(collective: str, dtype: str, op: str, root: int, on_gpu: bool, method: str) -> int:
    """`method` describes all else that ranks must agree on, such as the algorithm and segment."""
    codes = [*COLLECTIVES].index(collective), [*DTYPES].index(dtype), OPS.index(op), root, on_gpu
    word = 0
    for code, width in zip((*codes, zlib.crc32(method.encode())), _WIDTHS, strict=True):
        word = word << width | code % 2**width
    return word


def describe(signature: Signature) -> str:
    word = signature.fingerprint
    codes: list[int] = []
    for width in reversed(_WIDTHS):
        word, code = divmod(word, 2**width)
        codes.insert(0, code)
    collective, dtype = [*COLLECTIVES.values()][codes[0]], [*DTYPES.values()][codes[1]]
    if collective.name == "barrier":
        return collective.name
    text = (
        f"{collective.name} of {signature.nbytes // dtype.itemsize} {dtype.name}"
        + " on a GPU" * codes[4]
    )
    details = [OPS[codes[2]]] * collective.reduces + [f"root {codes[3]}"] * collective.rooted
    return f"{text} ({', '.join(details)})" if details else text

"""64-bit ids for sequences and tags, which every rank computes alike without any message."""

import hashlib
import operator

from bpcm.errors import ArgumentError

_WORD = 2**64


def sequence_id(*name: object) -> int:
    return int.from_bytes(hashlib.blake2b(repr(name).encode(), digest_size=8).digest(), signed=True)


def tag_word(tag: int) -> int:
    """A tag that does not fit 64 bits is hashed."""
    try:
        number = operator.index(tag)
    except TypeError:
        raise ArgumentError(f"tag={tag!r} is not a whole number") from None
    return number if number.bit_length() < 64 else sequence_id(number)


def tag_of(key: int, context: int) -> int:
    """An operation's key is its context plus its tag, modulo 2**64. This undoes that."""
    return (key - context + _WORD // 2) % _WORD - _WORD // 2

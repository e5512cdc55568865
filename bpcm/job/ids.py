"""The words by which ranks know their streams and tags, without telling each other."""

import hashlib
import operator

from bpcm.errors import ArgumentError

_WORD = 2**64


def stream_id(*name: object) -> int:
    """Every rank that names a stream alike gets the same id."""
    return int.from_bytes(hashlib.blake2b(repr(name).encode(), digest_size=8).digest(), signed=True)


def tag_word(tag: int) -> int:
    """A tag that does not fit a word is hashed."""
    try:
        number = operator.index(tag)
    except TypeError:
        raise ArgumentError(f"tag={tag!r} is not a whole number") from None
    return number if number.bit_length() < 64 else stream_id(number)


def tag_of(key: int, context: int) -> int:
    """The engine adds the two, and lets the sum wrap."""
    return (key - context + _WORD // 2) % _WORD - _WORD // 2

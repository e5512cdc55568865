"""What the commands' options share."""

from bpcm.config import parse_bytes
from bpcm.errors import ArgumentError


def size_option(text: str) -> int:
    try:
        return parse_bytes(text)
    except ValueError as error:
        raise ArgumentError(f"{text!r} is not a size: {error}") from None

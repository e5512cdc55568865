"""C-like structs that Python and compiled code share.

A `Struct` subclass declares its fields by annotation, and an instance is a pointer to one. Compiled
code passes that pointer as a bare word, with no reference counts. Every field is 8 bytes wide:

    count: int            # or float
    ready: Atomic         # read with acquire, written with release
    next: "Node"          # a pointer; false when null
    steps: Array[Step]    # a pointer to consecutive items

`Inline[Header]` embeds another struct, and assigning to it copies.
A subclass appends fields to its parent's.
"""

import ctypes
import functools
import sys
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Generic, Self, TypeVar, cast, get_args, get_origin

import numpy as np

from bpcm_transport.native.primitives import WORD

T = TypeVar("T")
S = TypeVar("S", bound="Struct")

Atomic = Annotated[int, "atomic"]
Inline = Annotated[T, "inline"]


@dataclass(frozen=True)
class Field:
    """One field of a struct; as a descriptor, it gives Python access to it."""

    owner: type
    offset: int
    declared: Any
    mode: str

    @property
    def kind(self) -> Any:
        if isinstance(self.declared, str):  # a pointer to a struct that is declared further down
            return getattr(sys.modules[self.owner.__module__], self.declared)
        return self.declared

    def __get__(self, struct: "Struct", _: type | None = None) -> Any:
        address, kind = struct.address + self.offset, self.kind
        if kind is float:
            return ctypes.c_double.from_address(address).value
        if self.mode == "inline":
            return kind(address)
        word = _word_at(address).value
        return Array(get_args(kind)[0], word) if get_origin(kind) is Array else kind(word)

    def __set__(self, struct: "Struct", value: Any) -> None:
        if isinstance(value, Pointer):
            struct.keep[self.offset] = value
            value = value.address
        if self.mode == "inline":
            ctypes.memmove(struct.address + self.offset, value, self.kind.SIZE)
            return
        scalar = ctypes.c_double if self.declared is float else ctypes.c_int64
        scalar.from_address(struct.address + self.offset).value = value


class WordField(Field):
    """An integer field. Python reads some on every call, and this is three times as fast."""

    def __get__(self, struct: "Struct", _: type | None = None) -> int:
        return _word_at(struct.address + self.offset).value


_word_at = ctypes.c_int64.from_address


class Pointer:
    """An address, and the Python objects that own the memory at it and behind its fields."""

    def __init__(self, address: int, memory: object = None) -> None:
        self.address = address
        self.keep: dict[int | None, object] = {None: memory}

    def __bool__(self) -> bool:
        return self.address != 0


class StructClass(type):
    """Lets compiled code take a struct class as an argument."""


class Struct(Pointer, metaclass=StructClass):
    FIELDS: ClassVar[dict[str, Field]] = {}
    SIZE: ClassVar[int] = 0

    def __init_subclass__(cls) -> None:
        cls.FIELDS = dict(cls.FIELDS)
        for name, declared in cls.__annotations__.items():
            kind, mode = get_args(declared) if hasattr(declared, "__metadata__") else (declared, "")
            cls.FIELDS[name] = (WordField if kind is int else Field)(cls, cls.SIZE, kind, mode)
            setattr(cls, name, cls.FIELDS[name])
            cls.SIZE += kind.SIZE if mode == "inline" else WORD

    @classmethod
    def new(cls, **values: Any) -> Self:
        """A zeroed struct that lives as long as the returned object."""
        memory = ctypes.create_string_buffer(cls.SIZE)
        struct = cls(ctypes.addressof(memory), memory)
        for name, value in values.items():
            cls.FIELDS[name].__set__(struct, value)
        return struct

    @classmethod
    def table(cls, rows: int) -> np.ndarray[Any, Any]:
        """A NumPy record array of zeroed structs, which Python can fill a column at a time."""
        return np.zeros(rows, cls._record())

    @classmethod
    @functools.cache
    def _record(cls) -> np.dtype[Any]:
        fields = cls.FIELDS.items()
        return np.dtype([(n, f.kind._record() if f.mode == "inline" else "i8") for n, f in fields])


class Array(Pointer, Generic[T]):
    """Consecutive words or structs. It does not know its length."""

    def __init__(self, item: type[T], address: int, memory: object = None) -> None:
        super().__init__(address, memory)
        self.item: Any = item

    @classmethod
    def over(cls, item: type[T], memory: np.ndarray[Any, Any]) -> "Array[T]":
        return cls(item, memory.ctypes.data, memory)

    @classmethod
    def new(cls, item: type[T], length: int) -> "Array[T]":
        return cls.over(item, np.zeros(length * getattr(item, "SIZE", WORD), np.uint8))

    def __getitem__(self, index: int) -> T:
        if issubclass(self.item, Struct):
            return cast(T, self.item(self.address + index * self.item.SIZE))
        return cast(T, _word_at(self.address + index * WORD).value)

    def __setitem__(self, index: int, value: int) -> None:
        _word_at(self.address + index * WORD).value = value


def view(cls: type[S], address: int) -> S:
    """The struct at an address."""
    return cls(address)


def items(cls: type[S], address: int) -> Array[S]:
    """The structs from an address on."""
    return Array(cls, address)


def words(address: int) -> Array[int]:
    return Array(int, address)


def null_like(struct: S) -> S:
    return type(struct)(0)


def size_of(cls: type[Struct]) -> int:
    return cls.SIZE

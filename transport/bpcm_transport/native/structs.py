"""C-like structs that Python and compiled code share.

A `Struct` subclass declares its fields by annotation, and an instance is a pointer to one. Compiled
code passes that pointer as a bare word, with no reference counts. Every field is 8 bytes wide:

    count: int            # or float
    ready: Atomic         # read with acquire, written with release
    next: "Node"          # a pointer; false when null
    steps: Array[Step]    # a pointer to consecutive items

`Inline[Header]` embeds another struct, and a subclass appends fields to its parent's.
"""

import ctypes
import functools
import operator
import sys
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Generic, Self, TypeVar, cast, get_args, get_origin

import numpy as np
from llvmlite import ir
from numba import types
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, infer_global
from numba.core.typing.typeof import typeof_impl
from numba.extending import (
    infer_getattr,
    lower_getattr_generic,
    lower_setattr_generic,
    models,
    register_model,
    type_callable,
)

from bpcm_transport.native.primitives import I64, WORD, Emit, lower, pointer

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
        scalar = ctypes.c_double if self.declared is float else ctypes.c_int64
        scalar.from_address(struct.address + self.offset).value = value


class WordField(Field):
    """An integer. Python reads some on every call's path, and this way takes a third as long."""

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
        """Zeroed consecutive structs of integers and addresses, to fill a column at a time."""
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


# The rest teaches Numba the above.


class PointerType(types.Type):  # type: ignore[misc]
    def __init__(self, target: Any, many: bool = False) -> None:
        self.target, self.many = target, many
        super().__init__(f"{target.__module__}.{target.__name__}{'[]' if many else '*'}")

    def field(self, name: str) -> Field | None:
        return None if self.many else self.target.FIELDS.get(name)


@register_model(PointerType)
class PointerModel(models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: PointerType) -> None:
        super().__init__(manager, kind, I64)


def _numba_type(kind: Any) -> Any:
    if get_origin(kind) is Array:
        return PointerType(get_args(kind)[0], many=True)
    return {int: types.int64, float: types.float64}.get(kind) or PointerType(kind)


@typeof_impl.register(StructClass)
def _typeof_class(cls: StructClass, _: Any) -> Any:
    return types.TypeRef(PointerType(cls))


@infer_getattr
class _FieldTypes(AttributeTemplate):  # type: ignore[misc]
    key = PointerType

    def generic_resolve(self, struct: PointerType, name: str) -> Any:
        field = struct.field(name)
        return _numba_type(field.kind) if field else types.int64 if name == "address" else None


@lower_getattr_generic(PointerType)
def _get_field(context: Any, builder: Any, struct: PointerType, value: Any, name: str) -> Any:
    field = struct.field(name)
    if field is None:
        return value
    address = builder.add(value, I64(field.offset))
    if field.mode == "inline":
        return address
    place = pointer(builder, address, ir.DoubleType() if field.kind is float else I64)
    if field.mode == "atomic":
        return builder.load_atomic(place, "acquire", WORD)
    return builder.load(place, align=1)  # headers may lie anywhere in a receive buffer


@lower_setattr_generic(PointerType)
def _set_field(context: Any, builder: Any, signature: Any, args: Any, name: str) -> None:
    field = signature.args[0].field(name)
    value = context.cast(builder, args[1], signature.args[1], _numba_type(field.kind))
    place = pointer(builder, builder.add(args[0], I64(field.offset)), value.type)
    if field.mode == "atomic":
        builder.store_atomic(value, place, "release", WORD)
    else:
        builder.store(value, place)


def _operator(function: Any, arguments: tuple[Any, ...], result: Any, emit: Emit) -> None:
    """Define `function(pointer, *arguments)`, whose type is `result(pointer)`."""

    class Typing(AbstractTemplate):  # type: ignore[misc]
        def generic(self, args: Any, _: Any) -> Any:
            ours = args and isinstance(args[0], PointerType)
            return result(args[0])(args[0], *arguments) if ours else None

    infer_global(function)(Typing)
    lower(function, emit, PointerType, *arguments)


def _item(builder: Any, kinds: Any, args: list[Any]) -> Any:
    if kinds[0].target is int:  # with arithmetic on the address, a loop would gather its words
        return builder.load(builder.gep(pointer(builder, args[0], I64), [args[1]]), align=1)
    return builder.add(args[0], builder.mul(args[1], I64(kinds[0].target.SIZE)))


def _set_word(builder: Any, _: Any, args: list[Any]) -> None:
    builder.store(args[2], builder.gep(pointer(builder, args[0], I64), [args[1]]))


def _compare_with_null(how: str) -> Emit:
    return lambda builder, _, args: builder.icmp_signed(how, args[0], I64(0))


_operator(operator.getitem, (types.int64,), lambda array: _numba_type(array.target), _item)
_operator(operator.setitem, (types.int64, types.int64), lambda _: types.none, _set_word)
_operator(bool, (), lambda _: types.boolean, _compare_with_null("!="))
_operator(operator.not_, (), lambda _: types.boolean, _compare_with_null("=="))
type_callable(view)(lambda _: lambda cls, address: cls.instance_type)
type_callable(items)(lambda _: lambda cls, address: PointerType(cls.instance_type.target, True))
type_callable(words)(lambda _: lambda address: PointerType(int, True))
type_callable(null_like)(lambda _: lambda struct: struct)
lower(null_like, lambda builder, kinds, args: I64(0))
type_callable(size_of)(lambda _: lambda cls: types.int64)
for _cast in (view, items, words):
    lower(_cast, lambda builder, kinds, args: args[-1])
lower(size_of, lambda builder, kinds, args: I64(kinds[0].instance_type.target.SIZE))

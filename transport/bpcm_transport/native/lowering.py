"""Importing this module teaches Numba to compile `Struct` and `Array` as bare addresses."""

import operator
from typing import Any, get_args, get_origin

from llvmlite import ir
from numba import extending, types
from numba.core.typing.templates import AbstractTemplate, AttributeTemplate, infer_global
from numba.core.typing.typeof import typeof_impl

from bpcm_transport.native import structs
from bpcm_transport.native.primitives import I64, WORD, Emit, lower, move, pointer
from bpcm_transport.native.structs import Array, Field, StructClass, items, view, words


class PointerType(types.Type):  # type: ignore[misc]
    def __init__(self, target: Any, many: bool = False) -> None:
        self.target, self.many = target, many
        super().__init__(f"{target.__module__}.{target.__name__}{'[]' if many else '*'}")

    def field(self, name: str) -> Field | None:
        return None if self.many else self.target.FIELDS.get(name)


@extending.register_model(PointerType)
class PointerModel(extending.models.PrimitiveModel):  # type: ignore[misc]
    def __init__(self, manager: Any, kind: PointerType) -> None:
        super().__init__(manager, kind, I64)


def _numba_type(kind: Any) -> Any:
    if get_origin(kind) is Array:
        return PointerType(get_args(kind)[0], many=True)
    return {int: types.int64, float: types.float64}.get(kind) or PointerType(kind)


@typeof_impl.register(StructClass)
def _typeof_class(cls: StructClass, _: Any) -> Any:
    return types.TypeRef(PointerType(cls))


@extending.infer_getattr
class _FieldTypes(AttributeTemplate):  # type: ignore[misc]
    key = PointerType

    def generic_resolve(self, struct: PointerType, name: str) -> Any:
        field = struct.field(name)
        return _numba_type(field.kind) if field else types.int64 if name == "address" else None


@extending.lower_getattr_generic(PointerType)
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


@extending.lower_setattr_generic(PointerType)
def _set_field(context: Any, builder: Any, signature: Any, args: Any, name: str) -> None:
    field = signature.args[0].field(name)
    value = context.cast(builder, args[1], signature.args[1], _numba_type(field.kind))
    if field.mode == "inline":
        move(builder, None, [builder.add(args[0], I64(field.offset)), value, I64(field.kind.SIZE)])
        return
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
extending.type_callable(view)(lambda _: lambda cls, address: cls.instance_type)
extending.type_callable(items)(
    lambda _: lambda cls, address: PointerType(cls.instance_type.target, True)
)
extending.type_callable(words)(lambda _: lambda address: PointerType(int, True))
extending.type_callable(structs.null_like)(lambda _: lambda struct: struct)
lower(structs.null_like, lambda builder, kinds, args: I64(0))
extending.type_callable(structs.size_of)(lambda _: lambda cls: types.int64)
for _cast in (view, items, words):
    lower(_cast, lambda builder, kinds, args: args[-1])
lower(structs.size_of, lambda builder, kinds, args: I64(kinds[0].instance_type.target.SIZE))

"""Machine operations for compiled code. An address is a plain integer."""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.typing.templates import AbstractTemplate, infer_global, signature
from numba.extending import lower_builtin

WORD, CACHE_LINE = 8, 64
I8, I32, I64 = ir.IntType(8), ir.IntType(32), ir.IntType(64)

Emit = Callable[[Any, Any, list[Any]], Any]  # (builder, Numba types, LLVM values) -> LLVM value


def pointer(builder: Any, address: Any, to: Any) -> Any:
    return builder.inttoptr(address, to.as_pointer())


def lower(function: Callable[..., Any], emit: Emit, *arguments: Any) -> None:
    """Define the code that a call of `function` compiles to. Integers arrive as 64-bit words."""

    @lower_builtin(function, *arguments or [types.VarArg(types.Any)])
    def _(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        values = [
            context.cast(builder, value, kind, types.int64)
            if isinstance(kind, types.Integer | types.Boolean)
            else value
            for kind, value in zip(signature.args, args, strict=True)
        ]
        result = emit(builder, signature.args, values)
        return context.get_dummy_value() if signature.return_type == types.none else result


def primitive(returns: Any, emit: Emit) -> Callable[..., Any]:
    """Define a function that only compiled code can call, and whose code `emit` generates."""

    def stub(*_: Any) -> Any:
        raise NotImplementedError("only compiled code can call this")

    class Typing(AbstractTemplate):  # type: ignore[misc]
        key = stub

        def generic(self, args: Any, _: Any) -> Any:
            return signature(returns, *args)

    infer_global(stub, types.Function(Typing))
    lower(stub, emit)
    vars(stub).update(returns=returns, emit=emit)  # for the cache key to tell primitives apart
    return stub


def emit_call(builder: Any, name: str, returns: Any, *args: Any) -> Any:
    kind = ir.FunctionType(returns, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), args)


def external(name: str, returns: Any = I64) -> Callable[..., int]:
    """A C function whose arguments are all integers or pointers."""

    def emit(builder: Any, _: Any, args: list[Any]) -> Any:
        return builder.sext(emit_call(builder, name, returns, *args), I64)

    function = primitive(types.int64, emit)
    vars(function)["symbol"] = name
    return function


def _invoke(builder: Any, _: Any, args: list[Any]) -> Any:
    kind = ir.FunctionType(I64, [I64] * (len(args) - 1))
    return builder.call(pointer(builder, args[0], kind), args[1:])


def _compare_and_swap(builder: Any, _: Any, args: list[Any]) -> Any:
    outcome = builder.cmpxchg(pointer(builder, args[0], I64), args[1], args[2], "seq_cst")
    return builder.extract_value(outcome, 1)


def _atomic_add(builder: Any, _: Any, args: list[Any]) -> Any:
    return builder.atomic_rmw("add", pointer(builder, args[0], I64), args[1], "seq_cst")


def move(builder: Any, _: Any, args: list[Any]) -> None:
    to, source = pointer(builder, args[0], I8), pointer(builder, args[1], I8)
    cgutils.raw_memmove(builder, to, source, args[2], 1)


def _copy_line_non_temporal(builder: Any, _: Any, args: list[Any]) -> None:
    line = ir.VectorType(I64, CACHE_LINE // WORD)
    value = builder.load(pointer(builder, args[1], line), align=1)
    store = builder.store(value, pointer(builder, args[0], line), align=CACHE_LINE)
    store.set_metadata("nontemporal", builder.module.add_metadata([I32(1)]))


def _zero(builder: Any, _: Any, args: list[Any]) -> None:
    cgutils.memset(builder, pointer(builder, args[0], I8), args[1], 0)


def _stack(count: int) -> Emit:
    def emit(builder: Any, kinds: Any, _: list[Any]) -> Any:
        return builder.ptrtoint(cgutils.alloca_once(builder, ir.ArrayType(I64, count)), I64)

    return emit


#: invoke(function, *words): call a `callback` by its address.
invoke: Callable[..., int] = primitive(types.int64, _invoke)
#: compare_and_swap(address, expected, new): whether it swapped.
compare_and_swap: Callable[[int, int, int], bool] = primitive(types.boolean, _compare_and_swap)
#: atomic_add(address, amount): the value before.
atomic_add: Callable[[int, int], int] = primitive(types.int64, _atomic_add)
#: Orders earlier stores before later loads, as "I am going to sleep" flags need.
fence: Callable[[], None] = primitive(types.none, lambda builder, *_: builder.fence("seq_cst"))
#: move_bytes(to, source, nbytes); the two may overlap.
move_bytes: Callable[[int, int, int], None] = primitive(types.none, move)
#: (to, source): copies a cache line to an aligned address, bypassing the cache. Needs a `fence`.
copy_line_non_temporal: Callable[[int, int], None] = primitive(types.none, _copy_line_non_temporal)
#: zero_bytes(address, nbytes)
zero_bytes: Callable[[int, int], None] = primitive(types.none, _zero)
#: The address of 32 words of uninitialized stack. Each call site has its own.
stack_words: Callable[[], int] = primitive(types.int64, _stack(32))
#: Likewise, of 4 KiB.
stack_page: Callable[[], int] = primitive(types.int64, _stack(512))

"""A digest of everything that a function's machine code depends on.

Numba compiles in the callees, constants and struct layouts that a function names, from whichever
module they come. So the digest follows names as Numba does, through globals, closures and module
attributes, and takes in each function's bytecode and source file and each constant's value. It
stops at the standard library and at the compiler's own packages, whose versions stand for them.
"""

import functools
import hashlib
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from enum import Enum
from pathlib import Path
from types import CodeType, FunctionType, ModuleType
from typing import Any

import llvmlite
import numba
import numpy as np
from numba.core.dispatcher import Dispatcher
from numba.core.registry import cpu_target

from bpcm_transport.native.structs import StructClass

_COMPILER = (numba, llvmlite, np)
_LITERALS = {type(None), bool, int, float, complex, str, bytes, range}
_LIBRARIES = sys.stdlib_module_names | {package.__name__ for package in _COMPILER}


def cache_key(function: Callable[..., Any], kind: str) -> bytes:
    digest = hashlib.sha256(_toolchain() + kind.encode())
    nodes: list[Any] = [function]
    numbers: dict[Any, int] = {function: 0}
    for node in nodes:
        own, references = _summary(node)
        for reference in references:
            if numbers.setdefault(reference, len(nodes)) == len(nodes):
                nodes.append(reference)
        digest.update(own + repr([numbers[reference] for reference in references]).encode())
    return digest.digest()


@functools.cache
def _toolchain() -> bytes:
    """Includes this package's files, which hold the compiler's options and lowering rules."""
    versions = [sys.version, *(package.__version__ for package in _COMPILER)]
    processor = cpu_target.target_context.codegen().magic_tuple()
    files = [_file_digest(str(path)) for path in sorted(Path(__file__).parent.glob("*.py"))]
    return repr((versions, processor, files)).encode()


@functools.cache
def _file_digest(path: str) -> str:
    with suppress(OSError), open(path, "rb") as file:  # code that was typed in has no file
        return hashlib.sha256(file.read()).hexdigest()
    return ""


@functools.cache
def _summary(node: Any) -> tuple[bytes, list[Any]]:
    """The digest of a function or struct by itself, and the others that it refers to."""
    parts: Any
    if isinstance(node, FunctionType):
        code, names = node.__code__, sorted(set(_names(node.__code__)))
        used = {name: node.__globals__[name] for name in names if name in node.__globals__}
        cells = [cell.cell_contents for cell in node.__closure__ or ()]
        parts = _file_digest(code.co_filename), code, used, cells, node.__defaults__, vars(node)
    else:
        names = []
        fields = node.FIELDS.items()
        layout = repr([(name, field.offset, field.mode) for name, field in fields])
        parts = node.SIZE, layout, {name: f.kind for name, f in fields if f.declared is not int}
    describer = _Describer(names)
    text = describer.describe((node.__module__, node.__qualname__, parts))
    return hashlib.sha256(text.encode()).digest(), describer.references


def _names(code: CodeType) -> Iterator[str]:
    """The names of the globals and attributes that the code uses."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


class _Describer:
    """Turns values into text that is the same in every process."""

    def __init__(self, attributes: list[str]) -> None:
        self.references: list[Any] = []
        self._attributes = attributes
        self._opened: dict[int, Any] = {}

    def describe(self, value: Any) -> str:
        if type(value) in _LITERALS:
            return repr(value)
        match value:
            case FunctionType() | StructClass() if _is_ours(value.__module__):
                self.references.append(value)
                return "reference"
            case Dispatcher():
                return self.describe(value.py_func) + repr(value.targetoptions)
            case tuple() | list():
                fields = getattr(value, "_fields", "")
                return f"{fields}({','.join(map(self.describe, value))})"
            case dict():
                return f"{self.describe(list(value))}:{self.describe(list(value.values()))}"
            case set() | frozenset():
                return repr(sorted(map(self.describe, value)))
            case np.ndarray() | np.generic():
                return repr((value.dtype, value.shape, value.tobytes()))
            case CodeType():
                variables = value.co_argcount, value.co_varnames, value.co_freevars
                return repr(
                    (value.co_code, value.co_names, variables, self.describe(value.co_consts))
                )
            case Enum():
                return self.describe((value.name, value.value))
            case int() | float() | str() | np.dtype():
                return repr(value)
            case ModuleType():
                return self._namespace(value, value.__name__, value.__name__)
            case type():
                return self._namespace(value, value.__module__, value.__qualname__)
        if hasattr(value, "__wrapped__"):  # such as an intrinsic
            return self.describe(value.__wrapped__)
        if hasattr(value, "__origin__"):  # such as Array[int]
            return self.describe((value.__origin__, value.__args__))
        if isinstance(value, numba.types.Type | llvmlite.ir.Type):
            return str(value)
        kind, name = type(value), getattr(value, "__name__", "")
        owner = getattr(value, "__module__", "")
        return self._namespace(value, kind.__module__, f"{kind.__qualname__} {owner} {name}")

    def _namespace(self, value: Any, module: str, name: str) -> str:
        """Describe a module, class or object by those attributes that the function names."""
        if not _is_ours(module) or id(value) in self._opened:
            return f"{module}.{name}"
        self._opened[id(value)] = value
        keys = [key for key in (*self._attributes, "_fields") if hasattr(value, key)]
        return name + self.describe({key: getattr(value, key) for key in keys})


def _is_ours(module: str | None) -> bool:
    return (module or "").partition(".")[0] not in _LIBRARIES

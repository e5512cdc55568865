"""Every private name of torch that BPCM uses, so that a new release is checked in one place."""

from collections.abc import Callable
from types import FunctionType
from typing import Any, TypeVar

import torch

_Code = TypeVar("_Code", bound=Callable[..., Any])


def untraced(code: _Code) -> _Code:
    """Keeps `torch.compile` out of a function, or a class's methods, and out of all that they call.

    `torch.compiler.disable` does the same with a wrapper, which would slow every collective down.
    This marks the code object instead.
    """
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    for function in vars(code).values() if isinstance(code, type) else [code]:
        if isinstance(function, FunctionType):
            # The first stops Dynamo from compiling its frames, the second from inlining it.
            frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
            vars(function)["_torchdynamo_disable"] = True
    return code

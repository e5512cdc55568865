"""The operations of torch's process group, and the ways in which each can be called.

Most have a full form, such as `reduce([x], opts)`, and a short one, such as `reduce(x, root, op)`.
`bind` turns any call into the full form.
"""

from typing import Any, NamedTuple

from torch import Tensor

from bpcm.torch.internals import c10d


class Operation(NamedTuple):
    #: The value in torch's enum `OpType`.
    op_type: int
    #: The name in torch's enum `HookOpName`.
    hook_name: str
    #: The class of `opts`. Sends and receives have none.
    options: Any
    #: The full form's parameters before `opts`. A key holds one parameter's accepted keywords; its
    #: value is 1 for a list of tensors, 2 for a list of such lists, and otherwise 0.
    parameters: dict[str, int]
    #: The parameters that the short form has instead of `opts`.
    short: str = ""


_TENSORS = {"tensors tensor": 1}
_LISTS = {"outputs": 1, "inputs": 1}
_BUFFERS = {"output outputTensor": 0, "input inputTensor": 0}
_TO_BLOCKS = {"output_tensors": 2, "input_tensors input_tensor": 1}
_FROM_BLOCKS = {"output_tensors output_tensor output": 1, "input_tensors input": 2}
_SPLITS = {"output_split_sizes": 0, "input_split_sizes": 0}
_ALLGATHER, _REDUCE_SCATTER = c10d.AllgatherOptions, c10d.ReduceScatterOptions

OPERATIONS = {
    "broadcast": Operation(0, "BROADCAST", c10d.BroadcastOptions, _TENSORS, "root timeout"),
    "allreduce": Operation(1, "ALLREDUCE", c10d.AllreduceOptions, _TENSORS, "op timeout"),
    "allreduce_coalesced": Operation(2, "ALLREDUCE", c10d.AllreduceCoalescedOptions, _TENSORS),
    "reduce": Operation(3, "REDUCE", c10d.ReduceOptions, _TENSORS, "root op timeout"),
    "allgather": Operation(4, "ALLGATHER", _ALLGATHER, _TO_BLOCKS, "timeout"),
    "all_gather_single": Operation(5, "ALLGATHER", _ALLGATHER, _BUFFERS),
    "allgather_coalesced": Operation(
        6, "ALLGATHER", _ALLGATHER, {"output_lists": 2, "input_list": 1}
    ),
    "all_gather_single_coalesced": Operation(6, "ALLGATHER", _ALLGATHER, _LISTS),
    "gather": Operation(7, "GATHER", c10d.GatherOptions, _TO_BLOCKS, "root timeout"),
    "gather_single": Operation(7, "GATHER", c10d.GatherOptions, _BUFFERS),
    "scatter": Operation(8, "SCATTER", c10d.ScatterOptions, _FROM_BLOCKS, "root timeout"),
    "reduce_scatter": Operation(9, "REDUCE_SCATTER", _REDUCE_SCATTER, _FROM_BLOCKS, "op timeout"),
    "reduce_scatter_single": Operation(16, "REDUCE_SCATTER", _REDUCE_SCATTER, _BUFFERS),
    "reduce_scatter_single_coalesced": Operation(19, "REDUCE_SCATTER", _REDUCE_SCATTER, _LISTS),
    "all_to_all_single": Operation(
        10, "ALLTOALL", c10d.AllToAllOptions, _BUFFERS | _SPLITS, "timeout"
    ),
    "alltoall": Operation(
        11, "ALLTOALL", c10d.AllToAllOptions, {"output_tensors": 1, "input_tensors": 1}
    ),
    "send": Operation(12, "SEND", None, _TENSORS | {"dstRank": 0, "tag": 0}),
    "recv": Operation(13, "RECV", None, _TENSORS | {"srcRank": 0, "tag": 0}),
    "recv_anysource": Operation(14, "RECV", None, _TENSORS | {"tag": 0}),
    "barrier": Operation(15, "BARRIER", c10d.BarrierOptions, {}, "timeout"),
    "end_coalescing": Operation(17, "UNKNOWN", None, {"device_type": 0}),
}

_FULL_FORMS = {name: (each.options, len(each.parameters)) for name, each in OPERATIONS.items()}
_FIELDS = {"op": "reduceOp", "root": "rootRank", "timeout": "timeout"}


def bind(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    """Returns the full form's arguments, in order. Calls that are in that form take a fast path."""
    options, count = _FULL_FORMS[name]
    if not kwargs:
        if (args and type(args[-1]) is options) if options else len(args) == count:
            return args
    elif len(kwargs) == 1 and len(args) == count and "opts" in kwargs:
        return *args, kwargs["opts"]
    return _bind_slowly(name, list(args), dict(kwargs))


def _bind_slowly(name: str, args: list[Any], kwargs: dict[str, Any]) -> tuple[Any, ...]:
    operation, bound = OPERATIONS[name], []
    for keywords, depth in operation.parameters.items():
        keyword = next((each for each in keywords.split() if each in kwargs), None)
        if not args and not keyword:
            raise TypeError(f"{name}() needs the argument {keywords.split()[0]!r}")
        bound.append(_nested(args.pop(0) if args else kwargs.pop(keyword or ""), depth))
    if operation.options and "opts" in kwargs:
        bound.append(kwargs.pop("opts"))
    elif operation.options:
        bound.append(opts := operation.options())
        for keyword in operation.short.split():
            value = args.pop(0) if args else kwargs.pop(keyword, None)
            if value is not None:
                setattr(opts, _FIELDS[keyword], value)
    if args or kwargs:
        raise TypeError(f"{name}() got unexpected arguments: {[*args, *kwargs]}")
    return tuple(bound)


def _nested(value: Any, depth: int) -> Any:
    """Wraps a short-form argument in the list that the full form expects."""
    if depth and isinstance(value, Tensor):
        return [value]
    return [value] if depth == 2 and value and isinstance(value[0], Tensor) else value


def tensors_in(value: object) -> list[Tensor]:
    if isinstance(value, list | tuple):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []

"""The rail interface on UCX's active messages.

A `_nbx` call returns null (done), a negative status, or a request. Requests are freed at once and
finish in the background: it is the peer's acknowledgement that tells whether a packet arrived.
"""

from bpcm_transport.native.jit import compiled
from bpcm_transport.native.primitives import I8, I32, external, invoke, stack_words, zero_bytes
from bpcm_transport.native.structs import Struct, size_of, view, words
from bpcm_transport.network.layout import Rail

_ep_create = external("ucp_ep_create", I8)
_ep_close = external("ucp_ep_close_nbx")
_am_send = external("ucp_am_send_nbx")
_request_free = external("ucp_request_free")
_worker_progress = external("ucp_worker_progress", I32)
_worker_arm = external("ucp_worker_arm", I8)
UCP_FUNCTIONS = (
    "ucp_ep_create",
    "ucp_ep_close_nbx",
    "ucp_am_send_nbx",
    "ucp_request_free",
    "ucp_worker_progress",
    "ucp_worker_arm",
)

MESSAGE_ID = 7  # UCXX itself uses 0
# From ucp.h.
_OP_ATTR_FIELD_FLAGS = 16
_AM_SEND_FLAG_EAGER, _AM_SEND_FLAG_COPY_HEADER = 2, 8
_EP_CLOSE_FLAG_FORCE = 1
_EP_PARAM_ADDRESS_AND_ERROR_HANDLING = 1 | 2 | 4
_ERR_HANDLING_MODE_PEER = 1
_ERR_BUSY = -15


class UcxRail(Rail):
    worker: int
    on_error: int


class RequestParams(Struct):
    """ucp_request_param_t"""

    mask_and_flags: int
    request: int
    callback: int
    datatype: int
    user_data: int
    reply_buffer: int
    memory_type: int
    receive_info: int
    memory_handle: int


class EndpointParams(Struct):
    """The first fields of ucp_ep_params_t."""

    mask: int
    remote: int
    error_mode: int
    error_callback: int
    error_argument: int


def connect(address: int, remote: int) -> int:
    rail, params = view(UcxRail, address), view(EndpointParams, stack_words())
    params.mask, params.remote = _EP_PARAM_ADDRESS_AND_ERROR_HANDLING, remote
    params.error_mode, params.error_callback = _ERR_HANDLING_MODE_PEER, rail.on_error
    params.error_argument = address
    endpoint = words(stack_words())
    return 0 if _ep_create(rail.worker, params.address, endpoint.address) else endpoint[0]


def disconnect(address: int, endpoint: int) -> int:
    return _let_go(_ep_close(endpoint, _flags(stack_words(), _EP_CLOSE_FLAG_FORCE)))


def send(address: int, endpoint: int, head: int, head_bytes: int, payload: int, nbytes: int) -> int:
    params = _flags(stack_words(), _AM_SEND_FLAG_EAGER | _AM_SEND_FLAG_COPY_HEADER)
    return _let_go(_am_send(endpoint, MESSAGE_ID, head, head_bytes, payload, nbytes, params))


def poll(address: int) -> int:
    return _worker_progress(view(UcxRail, address).worker)


def arm(address: int) -> int:
    return _worker_arm(view(UcxRail, address).worker) != _ERR_BUSY


def on_message(address: int, head: int, head_bytes: int, payload: int, nbytes: int, _: int) -> int:
    rail = view(UcxRail, address)
    invoke(rail.arrive, rail.network, head, head_bytes, payload, nbytes)
    return 0


def on_error(address: int, endpoint: int, status: int) -> int:
    """Without a handler UCX logs the error. The lane notices when it next sends."""
    return 0


@compiled
def _flags(memory: int, flags: int) -> int:
    zero_bytes(memory, size_of(RequestParams))
    view(RequestParams, memory).mask_and_flags = _OP_ATTR_FIELD_FLAGS | flags << 32
    return memory


@compiled
def _let_go(outcome: int) -> bool:
    if outcome > 0:
        _request_free(outcome)
    return outcome >= 0

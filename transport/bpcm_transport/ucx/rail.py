"""Opens a UCX context and worker on one network interface."""

import ctypes
import time

from bpcm_transport.lane import TransportError
from bpcm_transport.native.jit import callback
from bpcm_transport.network.layout import LARGEST_FRAGMENT
from bpcm_transport.ucx import messages
from bpcm_transport.ucx.library import libucp, ucxx

# A whole fragment fits one TCP segment, so it is reduced straight from UCX's receive buffer.
_SEGMENT = str(LARGEST_FRAGMENT + 1024)
_TCP_SETTINGS = {
    "TLS": "tcp",
    "TCP_TX_SEG_SIZE": _SEGMENT,
    "TCP_RX_SEG_SIZE": _SEGMENT,
    "TCP_TX_BUFS_GROW": "2",
    "TCP_RX_BUFS_GROW": "2",
    "TCP_ALLOC": "mmap",  # huge pages would make each rail's few buffers cost megabytes
    "TCP_CONN_NB": "y",  # or connecting to a dead rail blocks the engine
    "TCP_MAX_NUM_EPS": "inf",
    "ZCOPY_THRESH": "4096",
}
#: An interface that has just come up can be missing from UCX's list for a moment.
_SETTLING_SECONDS = 2.0


class _HandlerParams(ctypes.Structure):
    """ucp_am_handler_param_t"""

    _fields_ = (
        ("mask", ctypes.c_uint64),
        ("id", ctypes.c_uint),
        ("flags", ctypes.c_uint32),
        ("callback", ctypes.c_void_p),
        ("argument", ctypes.c_void_p),
    )


_ALL_HANDLER_FIELDS, _AM_FLAG_WHOLE_MSG = 15, 1


class UcxRailDriver:
    def __init__(self, interface: str) -> None:
        self.transport = "tcp"
        self._context = _open_context(interface, {**_TCP_SETTINGS, "NET_DEVICES": interface})
        self._worker = ucxx().UCXWorker(self._context)
        self.address = bytes(self._worker.address)
        self.state = messages.UcxRail.new(
            connect=callback(messages.connect),
            disconnect=callback(messages.disconnect),
            send=callback(messages.send),
            poll=callback(messages.poll),
            arm=callback(messages.arm),
            on_error=callback(messages.on_error),
            worker=self._worker.handle,
        )
        handler = _HandlerParams(
            _ALL_HANDLER_FIELDS,
            messages.MESSAGE_ID,
            _AM_FLAG_WHOLE_MSG,
            callback(messages.on_message),
            self.state.address,
        )
        self._call("ucp_worker_set_am_recv_handler", handler)
        descriptor = ctypes.c_int()
        self._call("ucp_worker_get_efd", descriptor)
        self.descriptor = descriptor.value

    def close(self) -> None:
        self._worker = self._context = None

    def _call(self, name: str, argument: ctypes.Structure | ctypes.c_int) -> None:
        function = getattr(libucp(), name)
        function.restype = ctypes.c_int8
        if status := function(ctypes.c_void_p(self._worker.handle), ctypes.byref(argument)):
            raise TransportError(f"{name} failed with UCX status {status}")


def _open_context(interface: str, settings: dict[str, str]) -> object:
    binding = ucxx()
    deadline = time.monotonic() + _SETTLING_SECONDS
    while True:
        try:
            return binding.UCXContext(settings, (binding.Feature.AM, binding.Feature.WAKEUP))
        except binding.UCXError as error:
            if time.monotonic() > deadline:
                raise TransportError(f"UCX cannot use rail {interface}: {error}") from error
            time.sleep(0.5)

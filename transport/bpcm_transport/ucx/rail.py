"""Opens a rail over UCX: a context and workers on one network interface."""

import ctypes
import os
import struct
import time
from typing import Any, NamedTuple

from bpcm_transport.lane import TransportError
from bpcm_transport.native.jit import callback, entry_point
from bpcm_transport.native.structs import Array
from bpcm_transport.network.layout import LARGEST_FRAGMENT
from bpcm_transport.network.transport import RailBinding
from bpcm_transport.ucx import messages, sockets
from bpcm_transport.ucx.library import libucp, ucxx

#: Over TCP each fragment costs system calls, which a fast rail notices.
_LARGEST_TCP_FRAGMENT = 1024 * 1024
# A whole fragment fits one TCP segment, so it is reduced straight from UCX's receive buffer.
_SEGMENT = str(_LARGEST_TCP_FRAGMENT + 1024)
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
    "KEEPALIVE_INTERVAL": "inf",  # it closes endpoints at the receiving end; see `UcxRailDriver`
}
_RDMA_SETTINGS = {
    # Connections are set up over TCP. UD, the default, aborts the process if a port goes down.
    "TLS": r"\rc_verbs,\rc_mlx5,tcp:aux",
    "TCP_CONN_NB": "y",
    "TCP_MAX_NUM_EPS": "inf",
    "RNDV_SCHEME": "get_zcopy",
    # By default a cut cable gives no error for a minute, and holds on to its queues meanwhile.
    "RC_RETRY_COUNT": "3",
    "RC_TIMEOUT": "250ms",
}
#: A new worker rates each protocol that it may use, and reads sysfs dozens of times for each.
_EAGER_PROTOCOLS = "am/egr/single/?copy,am/egr/multi/bcopy"
#: Below this, a copy costs less than the round trip of a fetch.
_FETCH_FROM = 32 * 1024
#: An interface that has just come up can be missing from UCX's list for a moment.
_SETTLING_SECONDS = 2.0
_FIXED = ("TLS", "NET_DEVICES", "TCP_PORT_RANGE", "TCP_TX_SEG_SIZE", "TCP_RX_SEG_SIZE")
#: ucp_am_handler_param_t (mask, id, flags, callback, argument), and the start of
#: ucp_mem_map_params_t (mask, address, length).
_HANDLER_PARAMS, _MAP_PARAMS = struct.Struct("QIIPP"), struct.Struct("QPN")
_ALL_HANDLER_FIELDS, _AM_FLAG_WHOLE_MSG, _MAP_ADDRESS_AND_LENGTH = 15, 1, 3


class RailSpec(NamedTuple):
    interface: str
    ports: tuple[int, int]
    verbs_device: str | None
    #: Some rail has RDMA, so after a failover this one may have to send payloads from GPU memory.
    for_devices: bool
    #: A peer may be on this machine, and UCX's TCP reaches a local address only by loopback.
    for_local_peers: bool

    def settings(self) -> dict[str, str]:
        """A context has one transport for data, so it cannot fall back to another unnoticed."""
        settings, devices = dict(_TCP_SETTINGS), [self.interface]
        if self.verbs_device:
            settings, devices = dict(_RDMA_SETTINGS), [self.verbs_device, *devices]
            devices += ["lo"] * self.for_local_peers
        if self.for_devices:  # cuda_copy exists only where there is a GPU
            settings |= {"TLS": f"{settings['TLS']},cuda_copy", "WARN_INVALID_CONFIG": "n"}
        elif not self.verbs_device:
            settings["PROTOS"] = _EAGER_PROTOCOLS
        ports = "{}-{}".format(*self.ports)
        return settings | {"NET_DEVICES": ",".join(devices), "TCP_PORT_RANGE": ports}


class UcxContexts:
    """Keeps the UCX contexts of closed rails for later ones. Any thread may use it.

    UCXX creates contexts without `mt_workers_shared`, so UCX does not lock them. Opening a worker
    would race with the thread that polls another, so a context serves one rail at a time.
    """

    def __init__(self, is_inherited: bool = False) -> None:
        """`is_inherited`: this process was forked while its parent had a context open."""
        # By a rail's settings. No lock is needed, as `setdefault`, `pop` and `append` are atomic.
        self._idle: dict[object, list[Any]] = {}
        self._busy: list[Any] = []
        self._is_inherited = is_inherited

    def acquire(self, spec: RailSpec) -> Any:
        if self._is_inherited:  # UCX's own thread is gone, so no connection would ever be accepted
            raise TransportError(
                "this process was forked while its parent was in a job on several nodes, which "
                "leaves UCX unusable; close that job first, or use the spawn start method"
            )
        try:
            context = self._idle[frozenset(spec.settings().items())].pop()
        except (KeyError, IndexError):
            context = _open_context(spec)
        self._busy.append(context)
        return context

    def release(self, spec: RailSpec, context: Any) -> None:
        self._busy.remove(context)
        self._idle.setdefault(frozenset(spec.settings().items()), []).append(context)

    def close_idle(self) -> None:
        self._idle.clear()

    def for_child(self) -> "UcxContexts":
        return UcxContexts(self._is_inherited or bool(self._busy))


class UcxRailDriver:
    def __init__(self, spec: RailSpec, contexts: UcxContexts, binding: RailBinding) -> None:
        is_rdma = bool(spec.verbs_device)
        self.transport = "rdma" if is_rdma else "tcp"
        self._spec, self._contexts, self._context = spec, contexts, contexts.acquire(spec)
        others = sockets.listeners()
        self._worker = _open_worker(self._context, spec)
        # UCX 1.21 crashes if both ends close a TCP connection while one has data queued. Endpoints
        # therefore belong to a worker of their own, and only the sending end ever closes one.
        self._send_worker = self._worker if is_rdma else _open_worker(self._context, spec)
        self.address = bytes(self._worker.address)
        low, high = spec.ports
        self.listeners = sockets.adopt_listeners(lambda a: a not in others and low <= a[1] <= high)
        self.state = messages.UcxRail.new(
            **binding._asdict(),
            connect=callback(messages.connect),
            disconnect=callback(messages.disconnect),
            send=callback(messages.send),
            poll=callback(messages.poll),
            arm=callback(messages.arm),
            on_error=callback(messages.on_error),
            on_fetched=callback(messages.on_fetched),
            fetch_from=_FETCH_FROM if is_rdma else _LARGEST_TCP_FRAGMENT + 1,
            on_sent=callback(messages.on_sent),
            largest_fragment=LARGEST_FRAGMENT if is_rdma else _LARGEST_TCP_FRAGMENT,
            kernel_copies=not is_rdma,
            worker=self._worker.handle,
            send_worker=self._send_worker.handle,
        )
        self._free_buffers = entry_point(messages.free_buffers)
        for message_id, function in (
            (messages.FROM_HOST, messages.on_host_message),
            (messages.FROM_DEVICE, messages.on_gpu_message),
        ):
            how = _ALL_HANDLER_FIELDS, message_id, _AM_FLAG_WHOLE_MSG
            handler = _HANDLER_PARAMS.pack(*how, callback(function), self.state.address)
            _call("ucp_worker_set_am_recv_handler", self._worker.handle, handler)
        self.descriptors = {_descriptor(worker) for worker in (self._worker, self._send_worker)}
        self._registered: list[ctypes.c_void_p] = []

    def register(self, address: int, nbytes: int) -> None:
        """UCX's registration cache then covers any part of this memory."""
        params = _MAP_PARAMS.pack(_MAP_ADDRESS_AND_LENGTH, address, nbytes)
        handle = ctypes.c_void_p()
        _call("ucp_mem_map", self._context.handle, params, ctypes.byref(handle))
        self._registered.append(handle)

    @property
    def reaches_devices(self) -> bool:
        return self.transport == "rdma" and bool(self._context.cuda_support)

    def receive_into_device(self, address: int, nbytes: int) -> None:
        count, stride = nbytes // LARGEST_FRAGMENT, messages.BUFFER_STRUCT_BYTES
        self._device_buffers = Array.new(int, count * stride // 8)
        first = messages.ReceiveBuffer(0)
        for index in range(count):
            buffer = messages.ReceiveBuffer(self._device_buffers.address + index * stride)
            buffer.start, buffer.on_device = address + index * LARGEST_FRAGMENT, True
            buffer.next, first = first, buffer
        self.state.device_buffers = first.address

    def close(self) -> None:
        del self._worker, self._send_worker
        while self._registered:
            _call("ucp_mem_unmap", self._context.handle, self._registered.pop())
        self._contexts.release(self._spec, self._context)
        del self._context
        self._free_buffers(self.state.address)


def _call(name: str, handle: int, *arguments: object) -> None:
    function = getattr(libucp(), name)
    function.restype = ctypes.c_int8
    if status := function(ctypes.c_void_p(handle), *arguments):
        raise TransportError(f"{name} failed with UCX status {status}")


def _descriptor(worker: Any) -> int:
    descriptor = ctypes.c_int()
    _call("ucp_worker_get_efd", worker.handle, ctypes.byref(descriptor))
    return descriptor.value


def _open_context(spec: RailSpec) -> Any:
    binding = ucxx()
    # UCX's own variables may tune a rail, but not move it to another transport or device.
    settings = {
        k: v for k, v in spec.settings().items() if k in _FIXED or f"UCX_{k}" not in os.environ
    }
    deadline = time.monotonic() + _SETTLING_SECONDS
    while True:
        try:
            return binding.UCXContext(settings, (binding.Feature.AM, binding.Feature.WAKEUP))
        except binding.UCXError as error:
            if time.monotonic() > deadline:
                raise _unusable(spec, error) from error
            time.sleep(0.5)


def _open_worker(context: Any, spec: RailSpec) -> Any:
    try:
        return ucxx().UCXWorker(context)
    except ucxx().UCXError as error:
        raise _unusable(spec, error) from error


def _unusable(spec: RailSpec, error: Exception) -> TransportError:
    return TransportError(
        f"UCX cannot use rail {spec.interface}, with ports {spec.ports[0]} to {spec.ports[1]}: "
        f"{error}. UCX_LOG_LEVEL=info shows why."
    )

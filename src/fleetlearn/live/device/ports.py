"""Where a device listens: on loopback, unless its config says otherwise."""

import socket
from contextlib import ExitStack

from fleetlearn.errors import InputError
from fleetlearn.live.settings import NONE, PORT, NetworkSettings
from fleetlearn.live.sockets import address, bound


def listeners(settings: NetworkSettings, stack: ExitStack) -> tuple[socket.socket | None, socket.socket | None]:
    """For peers, and for metrics."""
    names = [name for _, name in socket.if_nameindex()]
    if settings.interface and settings.interface not in names:
        raise InputError(f"network.interface: there is no {settings.interface}. Choose from: {', '.join(names)}.")
    usual = "0.0.0.0" if settings.interface else "127.0.0.1", PORT
    for_peers = for_metrics = None
    if settings.listen != NONE:
        where, interface = (address(settings.listen), None) if settings.listen else (usual, settings.interface)
        for_peers = stack.enter_context(bound(where, "network.listen", interface))
    if settings.metrics != NONE:
        for_metrics = stack.enter_context(bound(address(settings.metrics), "network.metrics"))
    return for_peers, for_metrics

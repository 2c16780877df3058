"""Sockets that outlive their network interface. The kernel binds a socket to an index, which a reset changes."""

import asyncio
import logging
import socket
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

from fleetlearn.errors import InputError
from fleetlearn.live.sockets import Address, bound

_POLL_INTERVAL_S, _MAX_NAME_BYTES = 0.5, 16

log = logging.getLogger(__name__)


def has_interface(name: str) -> bool:
    with suppress(OSError):
        return bool(socket.if_nametoindex(name))
    return False


async def serve_on_interface(
    server: socket.socket, interface: str, serve: Callable[[socket.socket], Coroutine[Any, Any, None]]
) -> None:
    """Run `serve(server)`, and run it again on a new socket each time that `interface` is recreated."""
    address, socket_type = server.getsockname(), server.type
    while True:
        with server:
            async with asyncio.TaskGroup() as group:
                task = group.create_task(serve(server))
                while _is_bound_to(server, interface):
                    await asyncio.sleep(_POLL_INTERVAL_S)
                task.cancel()
        log.warning("Interface %s was removed. Port %d reopens when it exists again.", interface, address[1])
        server = await _reopen_socket(address, interface, socket_type)
        log.info("Reopened port %d on %s.", address[1], interface)


def _is_bound_to(server: socket.socket, interface: str) -> bool:
    with suppress(OSError):  # ENODEV, if the socket's interface index no longer exists
        name = server.getsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, _MAX_NAME_BYTES)
        return name.rstrip(b"\0") == interface.encode()
    return False


async def _reopen_socket(address: Address, interface: str, socket_type: int) -> socket.socket:
    while True:
        with suppress(InputError):
            return bound(address, "network.interface", interface, socket_type)
        await asyncio.sleep(_POLL_INTERVAL_S)

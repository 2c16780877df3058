"""Addresses, and sockets that keep to one interface where the user names one."""

import asyncio
import socket

from fleetlearn.errors import InputError

type Address = tuple[str, int]

_MOST_UNSENT_BYTES = 512 * 1024
_TCP_NOTSENT_LOWAT = 25  # Linux's number, which portable builds of Python don't name


def address(text: str) -> Address:
    host, _, port = text.rpartition(":")
    if not (host and port.isascii() and port.isdigit() and int(port) < 65_536):
        raise ValueError('Write it as "host:port", such as "10.0.0.2:7420" or "[::1]:7420"')
    host.encode("idna")
    return host.strip("[]"), int(port)


def bound(where: Address, key: str, interface: str | None = None, kind: int = socket.SOCK_STREAM) -> socket.socket:
    """Listening, if it is TCP. `key` is the setting to blame."""
    made = socket.socket(socket.AF_INET6 if ":" in where[0] else socket.AF_INET, kind)
    try:
        _prepare(made, interface)
        made.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        made.bind(where)
        if kind == socket.SOCK_STREAM:
            made.listen()
    except OSError as error:
        made.close()
        raise InputError(
            f"{key}: cannot listen on {where[0]}:{where[1]} ({error.strerror}). "
            "Give an address of this machine, and a port that is free."
        ) from error
    return made


async def connect(where: Address, interface: str | None) -> socket.socket:
    loop = asyncio.get_running_loop()
    failure = OSError()
    for family, *_, found in await loop.getaddrinfo(*where, type=socket.SOCK_STREAM):
        made = socket.socket(family)
        try:
            _prepare(made, interface)
            await loop.sock_connect(made, found)
        except BaseException as error:
            made.close()
            if not isinstance(error, OSError):
                raise
            failure = error
        else:
            return made
    raise failure


def tune(connected: socket.socket) -> None:
    """Small frames leave at once, and wait behind little of a long transfer."""
    connected.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    connected.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, _MOST_UNSENT_BYTES)


def _prepare(made: socket.socket, interface: str | None) -> None:
    made.setblocking(False)
    if interface:
        made.setsockopt(socket.SOL_SOCKET, socket.SO_BINDTODEVICE, interface.encode())

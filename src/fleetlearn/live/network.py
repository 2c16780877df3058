"""A node's connections: at most one to each peer, whichever side made it, and none before both have said hello."""

import asyncio
import logging
import math
import os
import socket
import ssl
from collections.abc import Awaitable, Callable, Coroutine
from contextlib import suppress
from typing import Any

from fleetlearn.live.connection import Connection, Traffic
from fleetlearn.live.credentials import Credentials
from fleetlearn.live.sockets import Address, connect, tune
from fleetlearn.protocol.frames import Hello, Refusal, Refused

type Attend = Callable[[Connection, Hello], Awaitable[None]]
"""Reads a peer's frames until its connection ends."""

MAX_PEERS = 128
MAX_HANDSHAKES = 64
"""In each direction. Past this, the oldest that came in is dropped: strangers who say nothing cannot block the door."""
_RETRY_S, _LONGEST_RETRY_S, _WARN_EVERY_S = 1.0, 30.0, 60.0
_X509_V_ERR_CERT_NOT_YET_VALID = 9
_MOST_ADDRESSES, _UNKNOWN = 4096, (None, 0.0, _RETRY_S)

log = logging.getLogger(__name__)


class Network:
    attend: Attend

    def __init__(self, credentials: Credentials, hello: Hello, max_letter_bytes: int, patience_s: float) -> None:
        self.credentials, self.hello = credentials, hello
        self.max_letter_bytes, self.patience_s = max_letter_bytes, patience_s
        self.peers: dict[int, Connection] = {}
        self.dialling: set[Address] = set()
        self.traffic = Traffic()
        self._loop = asyncio.get_running_loop()
        self._callers: dict[int, int] = {}
        self._known: dict[Address, tuple[int | None, float, float]] = {}
        """Who last answered at each address, when it may be tried again, and how long that wait is."""
        self._entering: dict[asyncio.Task[Any], None] = {}
        self._tasks: set[asyncio.Task[None]] = set()
        self._warned_s: dict[str, float] = {}
        self._clock_error_s = -math.inf

    async def serve(self, listener: socket.socket) -> None:
        while True:
            try:
                accepted, address = await self._loop.sock_accept(listener)
            except OSError as error:
                self._warn("accept", "Cannot accept a connection: %s", error)
                await asyncio.sleep(_RETRY_S)
                continue
            if len(self._entering) >= MAX_HANDSHAKES:
                del self._entering[oldest := next(iter(self._entering))]
                oldest.cancel()
            self._entering[self._start(self._answer(accepted, address[:2]))] = None
            await asyncio.sleep(0)

    def dial(self, address: Address, interface: str | None = None, at_once: bool = False) -> None:
        """Unless its node is connected, or it was tried just now."""
        number, retry_s, _ = self._known.get(address, _UNKNOWN)
        is_due = at_once or self._loop.time() >= retry_s
        if is_due and number not in self.peers and address not in self.dialling and len(self.dialling) < MAX_HANDSHAKES:
            self.dialling.add(address)
            self._start(self._call(address, interface))

    def check(self) -> None:
        """Drop the peers that have fallen silent, or whose certificates no longer hold."""
        self.credentials.refresh()
        if error := self.get_error():
            self._warn("credentials", "Cannot connect to peers: %s.", error)
        for connection in list(self.peers.values()):
            connection.check_pulse()
            if not self.credentials.trusts(connection.peer):
                connection.refuse(Refused("certificate", "the certificate has expired or is revoked"))

    def get_error(self) -> str | None:
        """Return why certificates prevent all connections, or None."""
        if error := self.credentials.get_error():
            return error
        if not self.peers and self._loop.time() < self._clock_error_s + 2 * _LONGEST_RETRY_S:
            return "a peer's certificate is not yet valid by the system clock; set the clock"
        return None

    def count(self, fault: Refused, whose: object) -> None:
        self.traffic.refused[fault.reason] += 1
        self._warn(fault.reason, "Refused %s (%s): %s.", whose, fault.reason, fault)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)

    async def _answer(self, accepted: socket.socket, address: Address) -> None:
        try:
            met = await self._meet(accepted, address, is_caller=False)
        finally:
            self._entering.pop(asyncio.current_task(), None)  # type: ignore[arg-type]
        if met:
            await self._keep(*met, caller=met[0].peer.number)

    async def _call(self, address: Address, interface: str | None) -> None:
        met, wait_s = None, _RETRY_S
        try:
            async with asyncio.timeout(self.patience_s):
                opened = await connect(address, interface)
            met = await self._meet(opened, address, is_caller=True)
            wait_s = _RETRY_S if met else min(_LONGEST_RETRY_S, 2 * self._known.get(address, _UNKNOWN)[2])
        except OSError as error:
            self._warn(
                "dial",
                "Cannot reach %s:%d: %s. It will be tried again.",
                *address,
                os.strerror(error.errno) if error.errno and error.errno > 0 else error.strerror or "no answer",
            )
        finally:
            self.dialling.discard(address)
        if len(self._known) >= _MOST_ADDRESSES:
            del self._known[next(iter(self._known))]
        self._known[address] = met[0].peer.number if met else None, self._loop.time() + wait_s, wait_s
        if met:
            await self._keep(*met, caller=self.credentials.own.number)

    async def _meet(self, opened: socket.socket, address: Address, is_caller: bool) -> tuple[Connection, Hello] | None:
        connection = Connection(self.max_letter_bytes, self.patience_s, self.traffic)
        options: dict[str, Any] = {"sock": opened, "ssl_handshake_timeout": self.patience_s, "ssl_shutdown_timeout": 1}
        whose, hello = "{}:{}".format(*address), None
        try:
            with suppress(OSError):
                tune(opened)
            if is_caller:
                context = self.credentials.client
                await self._loop.create_connection(lambda: connection, ssl=context, server_hostname="", **options)
            else:
                await self._loop.connect_accepted_socket(lambda: connection, ssl=self.credentials.server, **options)
            connection.tell(self.hello)
            async with asyncio.timeout(self.patience_s):
                first = await connection.next()
            if first is not None:
                hello = self._welcome(connection, first)
            elif connection.fault:
                self.count(connection.fault, connection.peer.name)
            else:
                self._warn("shut", "%s hung up at once. It may not accept this node's certificate.", whose)
        except Refused as fault:
            connection.refuse(fault)
            self.count(fault, connection.peer.name)
        except ssl.SSLError as error:
            if getattr(error, "verify_code", None) == _X509_V_ERR_CERT_NOT_YET_VALID:
                self._clock_error_s = self._loop.time()
            self.count(Refused("certificate", str(getattr(error, "verify_message", error.reason))), whose)
        except OSError:
            self.count(Refused("handshake", "it did not finish the handshake"), whose)
        finally:
            if not hello:
                connection.close()
        return (connection, hello) if hello else None

    def _welcome(self, connection: Connection, first: object) -> Hello:
        peer, own = connection.peer, self.hello
        if not isinstance(first, Hello):
            raise Refused("malformed", "it did not begin with a hello")
        if not self.credentials.trusts(peer):  # OpenSSL checks only one CRL
            raise Refused("certificate", "the certificate has expired or is revoked")
        if peer.number == self.credentials.own.number:
            raise Refused("itself", "both ends are one node; enrol each node under its own name")
        if first.model != own.model:
            raise Refused(
                "model", "the models differ; give both nodes the same [task], model code and starting weights"
            )
        if first.projection and own.projection and first.projection != own.projection:
            raise Refused("origin", "the origins differ; give both nodes the same position.origin")
        if len(self.peers) >= MAX_PEERS and peer.number not in self.peers:
            raise Refused("crowd", f"a node keeps at most {MAX_PEERS} peers")
        return first

    async def _keep(self, connection: Connection, hello: Hello, caller: int) -> None:
        number = connection.peer.number
        try:
            if number in self.peers:
                if caller > self._callers[number]:  # of two that crossed, both ends keep the lower number's
                    return
                self.peers[number].close()
            else:
                log.info("Connected to %s, node %d.", connection.peer.name, number)
            self.peers[number], self._callers[number] = connection, caller
            await self.attend(connection, hello)
        finally:
            connection.close()
            if connection.fault:
                self.count(connection.fault, connection.peer.name)
            if self.peers.get(number) is connection:
                del self.peers[number], self._callers[number]
                log.info("Disconnected from %s.", connection.peer.name)

    def heed(self, connection: Connection, refusal: Refusal) -> None:
        self._warn("refusal", "%s refused this node: %r.", connection.peer.name, refusal.detail)
        connection.close()

    def _start(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        return task

    def _warn(self, subject: str, text: str, *values: object) -> None:
        """Once a minute on each subject, so that no stranger can flood the log."""
        if self._loop.time() >= self._warned_s.get(subject, -math.inf) + _WARN_EVERY_S:
            self._warned_s[subject] = self._loop.time()
            log.warning(text, *values)

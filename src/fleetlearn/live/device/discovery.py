"""Finding peers by UDP broadcasts on one interface. A broadcast holds a TCP port and nothing else."""

import asyncio
import socket
import struct
from contextlib import suppress

from fleetlearn.live.device.interfaces import serve_on_interface
from fleetlearn.live.network import Network
from fleetlearn.live.sockets import bound
from fleetlearn.protocol.frames import MAGIC
from fleetlearn.radio.beacon import BEACON_PERIOD_S

OPEN_BEACON = struct.Struct("!2sH")


class Discovery(asyncio.DatagramProtocol):
    def __init__(self, network: Network, interface: str, udp_port: int, tcp_port: int | None) -> None:
        """A node without a `tcp_port` takes no connections, so it only listens for others."""
        self._network, self._interface, self._udp_port, self._tcp_port = network, interface, udp_port, tcp_port
        self._socket = bound(("0.0.0.0", udp_port), "network.beacon_port", interface, socket.SOCK_DGRAM)

    async def run(self) -> None:
        await serve_on_interface(self._socket, self._interface, self._exchange_beacons)

    async def _exchange_beacons(self, udp_socket: socket.socket) -> None:
        self._socket = udp_socket
        self._socket.setsockopt(socket.SOL_SOCKET, socket.SO_BROADCAST, 1)
        transport, _ = await asyncio.get_running_loop().create_datagram_endpoint(lambda: self, sock=self._socket)
        try:
            while True:
                if self._tcp_port:
                    with suppress(OSError):  # the interface may be down for now
                        self._socket.sendto(OPEN_BEACON.pack(MAGIC, self._tcp_port), ("<broadcast>", self._udp_port))
                await asyncio.sleep(BEACON_PERIOD_S)
        finally:
            transport.close()

    def datagram_received(self, data: bytes, addr: tuple[str, int]) -> None:
        if len(data) == OPEN_BEACON.size and data.startswith(MAGIC):
            port = OPEN_BEACON.unpack(data)[1]
            if not (port == self._tcp_port and _is_own(addr[0])):
                self._network.dial((addr[0], port), self._interface)


def _is_own(host: str) -> bool:
    """The route to one of this machine's addresses starts at that address. Nothing is sent."""
    with suppress(OSError), socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 1))
        return bool(probe.getsockname()[0] == host)
    return False

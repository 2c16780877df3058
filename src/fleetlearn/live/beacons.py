"""A live node's own beacon and those that it has heard. They travel inside TLS."""

import asyncio
import logging
import math

import numpy as np

from fleetlearn.live.connection import Connection
from fleetlearn.live.credentials import CLOUD, ROADSIDE, Identity
from fleetlearn.live.network import Network
from fleetlearn.live.surroundings import Surroundings
from fleetlearn.protocol.frames import Whereabouts
from fleetlearn.radio.beacon import BEACON_PERIOD_S, PLAN_OFFSETS_S, Beacon

_FRESH_S = 3 * BEACON_PERIOD_S
_MOST_SKEW_S = 3.0

log = logging.getLogger(__name__)


class Beacons:
    own: Beacon
    told: Whereabouts

    def __init__(self, network: Network, surroundings: Surroundings, bandwidth_bps: float) -> None:
        self.busy = True
        self._network, self._surroundings, self._bandwidth_bps = network, surroundings, bandwidth_bps
        self._clock = asyncio.get_running_loop().time
        self._heard: dict[int, tuple[float, Beacon]] = {}
        self.send(math.floor(self._clock()))

    def send(self, second: int) -> None:
        plan = self._surroundings.position.plan(second)
        known = plan.ravel().tolist() if np.isfinite(plan).all() else None
        self.told = Whereabouts(time_s=second, bandwidth_bps=self._bandwidth_bps, busy=self.busy, plan=known)
        self.own = beacon_of(self._network.credentials.own, self.told)
        for connection in self._network.peers.values():
            connection.tell(self.told)

    def hear(self, connection: Connection, told: Whereabouts) -> None:
        peer, skew_s = connection.peer, told.time_s - self._clock()
        if peer.number not in self._heard and abs(skew_s) > _MOST_SKEW_S:
            log.warning("The clock of %s is %.0f s from this one. Set both by NTP or GPS.", peer.name, skew_s)
        self._heard[peer.number] = self._clock(), beacon_of(peer, told)

    def forget(self, peer: int) -> None:
        self._heard.pop(peer, None)

    def in_reach(self) -> list[int]:
        """The cloud is nobody's neighbour, and has none."""
        if self._network.credentials.own.role == CLOUD:
            return []
        peers, since_s = self._network.peers, self._clock() - _FRESH_S
        fresh = (peer for peer, (heard_s, _) in self._heard.items() if heard_s >= since_s)
        return sorted(peer for peer in fresh if peer in peers and peers[peer].peer.role != CLOUD)

    def neighbours(self) -> list[Beacon]:
        return [self._heard[peer][1] for peer in self._surroundings.heard(self.in_reach())]


def beacon_of(sender: Identity, told: Whereabouts) -> Beacon:
    plan = np.full((len(PLAN_OFFSETS_S), 2), np.nan) if told.plan is None else np.reshape(told.plan, (-1, 2))
    plan.flags.writeable = False
    return Beacon(sender.number, told.time_s, told.bandwidth_bps, sender.role == ROADSIDE, told.busy, plan)

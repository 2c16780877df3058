"""Transfers by radio, on the virtual clock."""

import math
from dataclasses import dataclass, replace
from functools import partial
from statistics import median_low

import numpy as np

from fleetlearn.arrays import Array
from fleetlearn.protocol.messages import Parcel
from fleetlearn.radio.airtime import SLICE_S, slice_middles
from fleetlearn.radio.model import Radio, distance_m
from fleetlearn.runtime.ledger import Ledger, Outcome
from fleetlearn.runtime.node import Power
from fleetlearn.sim.channel import Channel, Use
from fleetlearn.sim.clock import VirtualLoop
from fleetlearn.sim.neighbours import Neighbourhood
from fleetlearn.streams import stream
from fleetlearn.world.movement import Movement

_INSTANT_S = 2e-9  # the clock counts nanoseconds


@dataclass
class _Transfer:
    sender: int
    receiver: int
    packets: int
    packet_bytes: float
    hazard_left: float
    """It fails when it has met this much hazard: an exponential draw, made as it begins."""
    delivered: float = 0
    attempts: float = 0
    outcome: Outcome = "cut"


class Air:
    def __init__(
        self,
        loop: VirtualLoop,
        movement: Movement,
        radio: Radio,
        neighbourhood: Neighbourhood,
        bandwidths_bps: list[float],
        ledger: Ledger,
        seed: int,
    ) -> None:
        self._loop, self._movement, self._radio, self._ledger = loop, movement, radio, ledger
        self._bandwidths_bps = bandwidths_bps
        self._channel = Channel(loop, neighbourhood, radio.settings.shared_channel)
        self._random = [stream(seed, "radio", node) for node in range(len(bandwidths_bps))]

    async def transfer(
        self, sender: int, receiver: int, parcel: Parcel, content: str | None = None, power: Power | None = None
    ) -> float:
        """Wait for both radios and send. The answer is the share of the parcel that arrived: 1 if delivered."""
        async with self._channel.use(sender, receiver) as use:
            start_s = self._loop.time()
            packets = self._radio.packets(parcel.size_bytes)
            transfer = _Transfer(
                sender, receiver, packets, parcel.size_bytes / packets, self._random[sender].exponential()
            )
            limits_bps = (
                self._bandwidths_bps[sender],
                self._bandwidths_bps[receiver],
                power.rate_bps if power else math.inf,
            )
            fraction = 0.0
            try:
                await self._carry(transfer, use, min(limits_bps))
                packet_count = min(math.floor(transfer.delivered), packets - 1)
                fraction = 1.0 if transfer.outcome == "delivered" else packet_count / packets
            finally:
                sent_bytes = transfer.attempts * transfer.packet_bytes
                span_s = start_s, self._loop.time()
                if transfer.outcome == "cut" and self._has_left(sender):
                    transfer.outcome = "left"
                energy_j = power.watts * 8 * sent_bytes / min(limits_bps) if power else None
                self._ledger.enter(
                    span_s,
                    sender,
                    receiver,
                    "radio",
                    parcel,
                    sent_bytes,
                    transfer.outcome,
                    content=content,
                    energy_j=energy_j,
                    delivered_fraction=fraction if parcel.is_divisible else None,
                )
        return fraction

    async def call(self, sender: int, receiver: int, parcel: Parcel, content: str) -> bool:
        """Like `transfer`, but without waiting for the receiver: a radio that is in use hears nothing."""
        if self._channel.is_free(receiver) or not self._channel.is_free(sender):
            return await self.transfer(sender, receiver, parcel, content) == 1
        async with self._channel.use(sender) as use:
            await self._emit(use, receiver, parcel, content, self._bandwidths_bps[sender])
        return False

    async def silence(self, node: int) -> None:
        await self._channel.until_free(node)

    async def broadcast(self, sender: int, parcel: Parcel, blocks: int) -> dict[int, Array]:
        """Send once, as so many equal blocks. For each node that heard any, the answer says which."""
        async with self._channel.use(sender, is_broadcast=True) as use:
            bandwidth_bps = self._broadcast_bps(sender, use.listeners)
            span_s = await self._emit(use, None, parcel, None, bandwidth_bps)
        # Each block takes its part of the packets that were sent in each slice of time.
        times_s = slice_middles(span_s[0], max(span_s[1] - span_s[0], _INSTANT_S))
        packets_each = max(blocks, self._radio.packets(parcel.size_bytes)) / len(times_s)
        edges = np.arange(len(times_s) + 1)
        block_edges = np.linspace(0, len(times_s), blocks + 1)
        own, heard_by = self._movement.path(sender, times_s), {}
        for node in use.listeners:
            rate_bps, loss = self._radio.quality(own, self._movement.path(node, times_s), times_s, bandwidth_bps)
            hazard = -packets_each * np.log1p(-np.where(rate_bps >= bandwidth_bps, loss, 1).clip(max=1 - 1e-15))
            hazard_each = np.diff(np.interp(block_edges, edges, np.append(0, hazard.cumsum())))
            heard = self._random[sender].standard_exponential(blocks) >= hazard_each
            if self._has_left(node):
                heard[:] = False
            got = replace(parcel, samples=(parcel.samples[0][heard],)) if parcel.samples and blocks > 1 else parcel
            if fraction := float(heard.mean()):
                heard_by[node], got = heard, replace(got, size_bytes=round(fraction * parcel.size_bytes))
            outcome: Outcome = "delivered" if fraction else "lost"
            self._ledger.enter(span_s, sender, node, "broadcast", got, 0, outcome, delivered_fraction=fraction)
        return heard_by

    def _broadcast_bps(self, sender: int, listeners: list[int]) -> float:
        """What the slowest of their radios takes, and the links to at least half of them carry."""
        bandwidth_bps = min(self._bandwidths_bps[node] for node in (sender, *listeners))
        if not listeners or not self._radio.settings.link_model:
            return bandwidth_bps
        now_s = np.full(len(listeners), self._loop.time())
        theirs = np.concatenate([self._movement.path(node, now_s[:1]) for node in listeners])
        rate_bps, loss = self._radio.quality(self._movement.path(sender, now_s), theirs, now_s, bandwidth_bps)
        return float(median_low(rate_bps[loss < 1])) if (loss < 1).any() else bandwidth_bps

    async def _emit(
        self, use: Use, receiver: int | None, parcel: Parcel, content: str | None, bandwidth_bps: float
    ) -> tuple[float, float]:
        """Send what nobody acknowledges: a broadcast once, or a call to a deaf receiver with all its retries."""
        sender, link = use.nodes[0], "broadcast" if use.is_broadcast else "radio"
        total_bytes = parcel.size_bytes * (1 if use.is_broadcast else 1 + self._radio.settings.retries)
        start_s, sent_bytes = self._loop.time(), 0.0
        outcome: Outcome = "cut"
        try:
            while outcome == "cut":
                share, stretch_s = self._channel.share(use)
                now_s, byte_rate = self._loop.time(), share * bandwidth_bps / 8
                end_s = now_s + (total_bytes - sent_bytes) / byte_rate
                try:
                    await self._channel.wait(use, min(end_s, now_s + stretch_s))
                finally:
                    sent_bytes += (self._loop.time() - now_s) * byte_rate
                if self._loop.time() >= end_s - _INSTANT_S:
                    sent_bytes, outcome = total_bytes, "delivered" if use.is_broadcast else "unheard"
        finally:
            span_s = start_s, self._loop.time()
            self._ledger.enter(
                span_s, sender, receiver, link, parcel, sent_bytes, outcome, content=content, counted=False
            )
            if outcome == "cut":
                for listener in use.listeners:
                    self._ledger.enter(span_s, sender, listener, link, parcel, 0, outcome)
        return span_s

    async def _carry(self, transfer: _Transfer, use: Use, full_bps: float) -> None:
        tries = 1 + self._radio.settings.retries
        a, b = partial(self._movement.path, transfer.sender), partial(self._movement.path, transfer.receiver)
        while transfer.outcome == "cut":
            share, stretch_s = self._channel.share(use)
            now_s, remaining = self._loop.time(), transfer.packets - transfer.delivered
            attempt_s = 8 * transfer.packet_bytes / (full_bps * share)
            stretch_s = min(stretch_s, max(remaining, 1) * tries * attempt_s * 1.01 + 1e-6)
            course = self._radio.course(a, b, now_s, stretch_s, full_bps, transfer.packet_bytes, share)
            done_s, failed_s = course.time_of_packets(remaining), course.time_of_hazard(transfer.hazard_left)
            try:
                await self._channel.wait(use, min(done_s, failed_s, now_s + stretch_s))
            finally:
                packets, attempts, hazard = course.at(min(self._loop.time(), done_s, failed_s))
                transfer.delivered += packets
                transfer.attempts += attempts
                transfer.hazard_left = max(0.0, transfer.hazard_left - hazard)
            if self._loop.time() >= done_s - _INSTANT_S and done_s <= failed_s:
                transfer.outcome = "left" if self._has_left(transfer.receiver) else "delivered"
            elif self._loop.time() >= failed_s - _INSTANT_S:
                # The packet under way uses up all its tries.
                spent = transfer.delivered % 1 * (transfer.attempts / transfer.delivered if transfer.delivered else 0)
                transfer.outcome, since_s = self._cause(transfer), self._loop.time()
                try:
                    await self._loop.sleep_until(since_s + (tries - spent) * attempt_s)
                finally:
                    transfer.attempts += (self._loop.time() - since_s) / attempt_s

    def _cause(self, transfer: _Transfer) -> Outcome:
        times_s = self._loop.time() + np.array([0, SLICE_S])
        if self._has_left(transfer.sender, SLICE_S) or self._has_left(transfer.receiver, SLICE_S):
            return "left"
        apart_m = distance_m(*(self._movement.path(node, times_s) for node in (transfer.sender, transfer.receiver)))
        return "out_of_range" if any(apart_m > self._radio.settings.range_m) else "lost"

    def _has_left(self, node: int, within_s: float = 0) -> bool:
        return self._movement.leaves_s(node, self._loop.time()) <= self._loop.time() + within_s

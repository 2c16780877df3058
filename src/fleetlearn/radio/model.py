"""What a link can carry between two moving points."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from numba import njit

from fleetlearn import plugins
from fleetlearn.arrays import Array
from fleetlearn.errors import InputError
from fleetlearn.radio.airtime import Course, between, integrate, slice_middles
from fleetlearn.radio.loss import LossTable, loss_table
from fleetlearn.radio.settings import RadioSettings

type Path = Callable[[Array], Array]
"""Positions (n x 2) at the given times, and NaN where the node is absent."""

type LinkModel = Callable[[Array, Array, Array], tuple[Array, Array]]
"""The highest bit rate and the packet loss, given the sender's and receiver's positions and the times."""


def distance_m(a: Array, b: Array) -> Array:
    apart = a - b
    return np.asarray(np.hypot(apart[..., 0], apart[..., 1]))


@njit(cache=True)
def _by_distance(a: Array, b: Array, distances_m: Array, losses: Array) -> tuple[Array, Array]:
    loss = np.empty(len(a))
    for n in range(len(a)):
        loss[n] = between(math.hypot(a[n, 0] - b[n, 0], a[n, 1] - b[n, 1]), distances_m, losses)
    return np.full(len(a), math.inf), loss


@njit(cache=True)
def _within_range(
    a: Array, b: Array, rate_bps: Array, loss: Array, range_m: float, bandwidth_bps: float
) -> tuple[Array, Array]:
    limited_bps, lost = np.full(len(a), bandwidth_bps), np.ones(len(a))
    for n in range(len(a)):
        if math.hypot(a[n, 0] - b[n, 0], a[n, 1] - b[n, 1]) <= range_m and rate_bps[n] > 0:
            limited_bps[n], lost[n] = min(rate_bps[n], bandwidth_bps), loss[n]
    return limited_bps, lost


def _users(reference: str) -> LinkModel:
    """It is asked only about nodes that are present, and its answers are checked."""
    function = plugins.load(reference, "radio.link_model")

    def checked(a: Array, b: Array, times_s: Array) -> tuple[Array, Array]:
        present = np.isfinite(a + b).all(1)
        rate_bps, loss = np.zeros(len(a)), np.ones(len(a))
        if present.any():
            with plugins.blamed("radio.link_model must return (rate_bps, loss), and failed", reference):
                rate_bps[present], loss[present] = function(a[present], b[present], times_s[present])
        if not ((rate_bps >= 0) & (loss >= 0) & (loss <= 1)).all():
            raise InputError("radio.link_model must return rates from 0 up, and losses from 0 to 1.")
        return rate_bps, loss

    return checked


@dataclass(frozen=True)
class Radio:
    settings: RadioSettings
    table: LossTable
    link_model: LinkModel

    @classmethod
    def of(cls, settings: RadioSettings) -> Radio:
        table = loss_table(settings.loss)
        if settings.link_model:
            return cls(settings, table, _users(settings.link_model))
        return cls(settings, table, lambda a, b, _times: _by_distance(a, b, table.distance_m, table.loss))

    def quality(self, a: Array, b: Array, times_s: Array, bandwidth_bps: float) -> tuple[Array, Array]:
        """Bit rate and packet loss from `a` to `b`. Out of range, or with one absent, all is lost."""
        rate_bps, loss = self.link_model(a, b, times_s)
        return _within_range(a, b, rate_bps, loss, float(self.settings.range_m), float(bandwidth_bps))

    def packets(self, size_bytes: float) -> int:
        return max(1, math.ceil(size_bytes / self.settings.packet_bytes))

    def course(
        self,
        a: Path,
        b: Path,
        start_s: float,
        length_s: float,
        bandwidth_bps: float,
        packet_bytes: float,
        share: float = 1,
    ) -> Course:
        """The course of a transfer from `a` to `b` that has this share of the airtime."""
        span_s = float(start_s), float(length_s)
        middles = slice_middles(*span_s)
        rate_bps, loss = self.quality(a(middles), b(middles), middles, bandwidth_bps)
        return Course(integrate(*span_s, share * rate_bps, loss, float(packet_bytes), self.settings.retries))

    def draw_transfer(self, size_bytes: float, random: np.random.Generator) -> tuple[bool, float]:
        """Whether a transfer arrives and the bytes that it sends, at a loss drawn from the table's rows."""
        packets, tries = self.packets(size_bytes), 1 + self.settings.retries
        course = Course(integrate(0.0, 1.0, np.array([8.0]), random.choice(self.table.loss, 1), 1.0, tries - 1))
        delivered, attempts, hazard = course.at(1)
        until_failure = random.exponential() * delivered / hazard if hazard else math.inf
        arrived = until_failure >= packets
        attempts_made = attempts / delivered * math.floor(min(until_failure, packets)) + tries * (not arrived)
        return arrived, attempts_made * size_bytes / packets

    def capacity_bytes(self, a: Path, b: Path, start_s: float, length_s: float, bandwidth_bps: float) -> float:
        """What can be delivered in that time, after retransmissions, if the two keep to these paths."""
        packet_bytes = self.settings.packet_bytes
        return self.course(a, b, start_s, length_s, bandwidth_bps, packet_bytes).packets * packet_bytes

    def completion_chance(
        self, a: Path, b: Path, start_s: float, within_s: float, bandwidth_bps: float, size_bytes: float
    ) -> float:
        """The chance that so many bytes get through in time, if the two keep to these paths."""
        packets = self.packets(size_bytes)
        course = self.course(a, b, start_s, within_s, bandwidth_bps, size_bytes / packets)
        end_s = course.time_of_packets(packets)
        return math.exp(-course.at(end_s)[2]) if math.isfinite(end_s) else 0.0

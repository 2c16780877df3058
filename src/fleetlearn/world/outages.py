"""Roadside units and wires that fail and return."""

import math
from collections.abc import Iterable

from pydantic import Field, model_validator

from fleetlearn.settings import Settings


class Outage(Settings):
    units: list[int] = Field([], description="Roadside units that are down, numbered from 0")
    links: list[list[int]] = Field([], description="Wires that are down, each as its two units")
    start_s: float = Field(0, ge=0, description="When they fail")
    end_s: float | None = Field(None, description="When they return. Unset, they never do")

    @model_validator(mode="after")
    def _is_something(self) -> Outage:
        if not (self.units or self.links) or any(len(link) != 2 for link in self.links):
            raise ValueError("Give it units = [0, 1], links = [[0, 1]] or both")
        if self.until_s <= self.start_s:
            raise ValueError("Its end_s must be after its start_s")
        return self

    @property
    def until_s(self) -> float:
        return math.inf if self.end_s is None else self.end_s


def up_spans(outages: Iterable[Outage]) -> list[tuple[float, float]]:
    """The stretches of time, from 0 on, that none of these covers."""
    spans, since_s = [], 0.0
    for outage in sorted(outages, key=lambda outage: outage.start_s):
        if since_s < outage.start_s:
            spans.append((since_s, outage.start_s))
        since_s = max(since_s, outage.until_s)
    return spans + [(since_s, math.inf)] * (since_s < math.inf)

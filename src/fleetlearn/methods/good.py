"""GOOD: gossip among roadside units that know, by fDBD, which peers are like them."""

import math
from typing import Any, Literal

import numpy as np
from pydantic import Field, field_validator
from scipy.special import expit
from torch import Tensor

from fleetlearn.learning.grouping import find_groups
from fleetlearn.methods.exchange import Exchange
from fleetlearn.node import Method, Node, next_round

_THRESHOLD_PERCENTILE = 5
# The shares of a round by which each step of a regrouping is given up on.
_MERGED_BY, _REFERENCE_BY, _MEANS_BY, _SCORES_BY = 0.5, 0.8, 0.9, 0.99


class Good(Method):
    """Roadside units average models within groups, and regroup by how alike their data scores under fDBD."""

    groups: int | str = Field("auto", description='How many groups to form, or "auto" to find that out')
    round_s: float = Field(10, ge=0.001, description="Time of a round's local training")
    regroup_every: int = Field(5, ge=1, description="Rounds between scorings; the paper's M")
    alpha: float = Field(5, ge=0, description="How sharply a model's weight falls with its unit's score")
    overlay: Literal["backhaul", "ring", "full"] = Field(
        "backhaul", description="Whom in its group a unit sends to; by default, a ring on a ring and otherwise all"
    )
    most_distance: float = Field(
        0.07, gt=0, description="auto: groups are joined while they score each other at most this share below their own"
    )
    validation_samples: int = Field(256, ge=1, description="How many of its samples a unit scores the others on")
    one_reference: bool = Field(
        True, description="Whether all score under one unit's model. False is the paper's: each under its own"
    )
    regroup: bool = Field(True, description="Whether scores change the groups")
    weighted_merge: bool = Field(True, description="Whether scores weigh the models; otherwise they are averaged")
    first_groups: list[list[int]] = Field([], description="The groups to start in, in place of random ones")

    @field_validator("groups")
    @classmethod
    def _is_a_count(cls, groups: int | str) -> int | str:
        if groups < 1 if isinstance(groups, int) else groups.lower() != "auto":
            raise ValueError('Give a number from 1 up, or "auto"')
        return groups

    @field_validator("first_groups")
    @classmethod
    def _are_apart(cls, groups: list[list[int]]) -> list[list[int]]:
        if len({unit for group in groups for unit in group}) < sum(map(len, groups)):
            raise ValueError("Put each unit in one group")
        return groups

    async def run(self, node: Node) -> None:
        if len(node.data):
            await node.features(node.data[:2])  # a model that fDBD cannot read is refused before any training
        if "group" not in node.state:
            await self.join(node, self.first_group(node), trust={})
        exchange, is_overdue = Exchange(node), False
        while True:
            await next_round(node, self.round_s)
            number = round(node.time_s / self.round_s)
            is_scored = is_overdue or number % self.regroup_every == 0
            await self.merge(node, exchange, number, _MERGED_BY if is_scored else _SCORES_BY)
            if is_scored:
                strangers = set(node.state.get("strangers", ())) - exchange.heard
                leader = self.leader(node, number, strangers)
                await self.rescore(node, exchange, number, leader)
                # A leader that is still there, and has never said a word, runs another method. The next takes over.
                if is_overdue := leader in set(_with_peers(node)) - exchange.heard - {node.number}:
                    await node.remember(strangers=list({*strangers, leader}))

    def first_group(self, node: Node) -> list[int]:
        """All who know the same units deal the same groups."""
        if self.first_groups:
            return next((group for group in self.first_groups if node.number in group), [node.number])
        units, count = _with_peers(node), self.groups if isinstance(self.groups, int) else 1
        labels = np.random.default_rng(node.fleet_seed).permutation(len(units)) % count
        return [unit for unit, label in zip(units, labels, strict=True) if label == labels[units.index(node.number)]]

    async def join(self, node: Node, group: list[int], trust: dict[int, float]) -> None:
        await node.remember(group=group, trust=trust)
        node.log(group=group)

    async def merge(self, node: Node, exchange: Exchange, number: int, by: float) -> None:
        """`(own + sum of a_j * model_j) / (1 + sum of a_j)`, one model at a time."""
        members = sorted(set(_with_peers(node)) & set(node.state["group"]))
        if (node.radio.settings.backhaul if self.overlay == "backhaul" else self.overlay) == "ring":
            place = members.index(node.number)
            members = sorted({members[place - 1], members[(place + 1) % len(members)]})
        partners = [unit for unit in members if unit != node.number]
        models = await exchange.swap(number, "model", await node.weights(), partners, partners, self._by(number, by))
        total = 1.0
        for unit, model in models.items():
            weight = node.state["trust"].get(unit, 1.0) if self.weighted_merge else 1.0
            if await node.merge(model, weight / (total + weight)):
                total += weight

    def leader(self, node: Node, number: int, strangers: set[int]) -> int | None:
        """Whose model is the reference. Units take turns, so that none is needed for long."""
        units = _with_peers(node)
        turn = number // self.regroup_every % len(units)
        return next(unit for unit in units[turn:] + units if unit not in strangers) if self.one_reference else None

    async def rescore(self, node: Node, exchange: Exchange, number: int, leader: int | None) -> None:
        """Each unit sends every other its mean feature, and then its scores, so that all find the same groups."""
        peers, reference = [unit for unit in _with_peers(node) if unit != node.number], None
        if leader is not None:
            reference = await node.weights()
            ways: tuple[list[int], list[int]] = (peers, []) if leader == node.number else ([], [leader])
            got = await exchange.swap(number, "reference", reference, *ways, self._by(number, _REFERENCE_BY))
            if leader != node.number and (reference := got.get(leader)) is None:
                return

        async def share(subject: str, own: Any, by: float) -> dict[int, Any]:
            theirs = await exchange.swap(number, f"{subject} {leader}", own, peers, peers, self._by(number, by))
            return {unit: value for unit, value in (theirs | {node.number: own}).items() if value is not None}

        if not len(node.data):
            await share("mean", None, _MEANS_BY)
            await share("scores", None, _SCORES_BY)
            return
        found = await node.features(node.data[node.random.permutation(len(node.data))], reference)
        count = math.ceil(min(self.validation_samples, len(node.data) / 2))
        validation, training = found.first(count), found.values[min(count, len(node.data) - 1) :]
        means: dict[int, Tensor] = await share("mean", training.mean(0), _MEANS_BY)
        scores = {unit: float(np.median(validation.scores(mean))) for unit, mean in means.items()}
        scores = {unit: score for unit, score in scores.items() if math.isfinite(score)}
        is_sound = scores.get(node.number, 0) > 0
        rows = await share("scores", list(scores.items()) if is_sound else None, _SCORES_BY)
        if not is_sound:
            return
        node.log(scores=scores)
        threshold = np.percentile(validation.scores(means[node.number]), _THRESHOLD_PERCENTILE)
        trust = {unit: float(expit(self.alpha * (score - threshold))) for unit, score in scores.items()}
        group = node.state["group"]
        if self.regroup:
            count_given = self.groups if isinstance(self.groups, int) else None
            groups = find_groups({unit: dict(row) for unit, row in rows.items()}, count_given, self.most_distance)
            group = next(group for group in groups if node.number in group)
        await self.join(node, group, trust)

    def _by(self, number: int, share: float) -> float:
        return (number + share) * self.round_s


def _with_peers(node: Node) -> list[int]:
    """Itself and the units that it reaches over wires or, without any, the neighbours that it hears."""
    return sorted({node.number, *(node.wired or [beacon.node for beacon in node.neighbours()])})

"""The `[groups.NAME]` tables of a scenario: nodes that differ from the rest."""

from collections.abc import Mapping

from pydantic import Field, model_validator

from fleetlearn.errors import InputError
from fleetlearn.settings import Settings
from fleetlearn.streams import stream

OTHERS = "others"


class GroupSettings(Settings):
    share: float | None = Field(None, ge=0, le=1, description="Share of the learning nodes in it, drawn by the seed")
    nodes: list[int] | None = Field(None, description="Its nodes by number, in place of a share")
    steps_per_second: float | None = Field(None, gt=0, le=1000, description="In place of the scenario's")
    bandwidth_mbps: float | None = Field(None, ge=0.001, le=100_000, description="In place of the scenario's")
    data_share: float = Field(1, ge=0, le=1, description="Share of the samples dealt to it that each node keeps")
    label_noise: float = Field(0, ge=0, le=1, description="Share of those that get another class's label")
    method: str | None = Field(None, description="What its nodes run, in place of the run's method")

    @model_validator(mode="after")
    def _says_who(self) -> GroupSettings:
        if (self.share is None) == (self.nodes is None):
            raise ValueError("Give it either a share, such as 0.25, or nodes, such as [0, 1]")
        return self


def membership(groups: Mapping[str, GroupSettings], nodes: int, seed: int) -> list[str]:
    """The name of each node's group."""
    group_of: dict[int, str] = {}
    for name, group in groups.items():
        for node in group.nodes or ():
            if node not in range(nodes) or group_of.setdefault(node, name) != name:
                raise InputError(f"groups.{name}.nodes: {node} is in another group, or not from 0 to {nodes - 1}.")
    free = [node for node in stream(seed, "groups").permutation(nodes).tolist() if node not in group_of]
    share, taken = 0.0, 0
    for name, group in groups.items():
        share += group.share or 0
        if (wanted := round(share * nodes)) > len(free):
            raise InputError(f"groups.{name}.share: the groups need more than the {nodes} nodes. Lower the shares.")
        group_of |= dict.fromkeys(free[taken:wanted], name)
        taken = wanted
    return [group_of.get(node, OTHERS) for node in range(nodes)]

"""The waypoint model: a small stand-in for the privileged agent of Learning by Cheating (Chen et al., 2019)."""

import torch
from torch import Tensor, nn

from fleetlearn.tasks.driving.frames import WAYPOINTS
from fleetlearn.tasks.driving.patches import OUTPUTS, Patches
from fleetlearn.world.scene import COMMANDS

_SCENE, _PLAN = 64, 128


class WaypointModel(nn.Module):
    """From a packed view, the speed and a command to the next waypoints, in metres ahead and to the left."""

    def __init__(self) -> None:
        super().__init__()
        self.patches = Patches()
        self.scene = nn.Linear(OUTPUTS, _SCENE)
        self.plan = nn.Linear(_SCENE + 1 + len(COMMANDS), _PLAN)
        self.heads = nn.Linear(_PLAN, len(COMMANDS) * WAYPOINTS * 2)

    def forward(self, view: Tensor, speed_mps: Tensor, command: Tensor) -> Tensor:
        asked = 2.0 * (command[:, None] == torch.arange(len(COMMANDS), device=command.device))
        known = torch.cat([self.scene(self.patches(view)).relu(), speed_mps[:, None], asked], dim=1)
        return own_head(self.heads(self.plan(known).relu()), command).cumsum(1)


def own_head(outputs: Tensor, command: Tensor) -> Tensor:
    """Of the waypoints for every command, those for the one given."""
    chosen = command.view(-1, 1, 1, 1).expand(-1, 1, WAYPOINTS, 2)
    return outputs.view(len(outputs), len(COMMANDS), WAYPOINTS, 2).gather(1, chosen).squeeze(1)


def waypoint_error_m(predicted: Tensor, driven: Tensor) -> Tensor:
    return (predicted - driven).abs().mean((1, 2))

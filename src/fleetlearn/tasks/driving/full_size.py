"""The privileged agent of Learning by Cheating (Chen et al., 2019), at the size that the LbChat paper trains."""

import torch
from torch import Tensor, nn

from fleetlearn.tasks.driving.frames import WAYPOINTS
from fleetlearn.tasks.driving.model import own_head
from fleetlearn.tasks.driving.view import CHANNELS, FULL_SIZE
from fleetlearn.world.scene import COMMANDS

_SPEED_PLANES = 128


def _normalised(inputs: int, outputs: int, kernel: int, stride: int = 1) -> nn.Sequential:
    return nn.Sequential(nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False), nn.BatchNorm2d(outputs))


class _Residual(nn.Module):
    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        stride = outputs // inputs
        self.change = nn.Sequential(
            _normalised(inputs, outputs, 3, stride), nn.ReLU(), _normalised(outputs, outputs, 3)
        )
        self.skip = nn.Identity() if stride == 1 else _normalised(inputs, outputs, 1, stride)

    def forward(self, planes: Tensor) -> Tensor:
        return torch.relu(self.change(planes) + self.skip(planes))


class FullSizeModel(nn.Module):
    """A ResNet-18, whose output is enlarged to a heat map for each waypoint. The waypoint is that map's mean."""

    ahead_m: Tensor
    left_m: Tensor

    def __init__(self) -> None:
        super().__init__()
        widths = (64, 64, 64, 128, 128, 256, 256, 512, 512)
        stem = _normalised(len(CHANNELS), 64, 7, 2), nn.ReLU(), nn.MaxPool2d(3, 2, 1)
        self.resnet = nn.Sequential(*stem, *map(_Residual, widths, widths[1:], strict=False))
        self.enlarge = nn.Sequential()
        for inputs, outputs in ((512 + _SPEED_PLANES, 256), (256, 128), (128, 64)):
            self.enlarge.extend([nn.BatchNorm2d(inputs), nn.ConvTranspose2d(inputs, outputs, 3, 2, 1, 1), nn.ReLU()])
        self.heads = nn.Sequential(nn.BatchNorm2d(64), nn.Conv2d(64, len(COMMANDS) * WAYPOINTS, 1))
        # A cell of a heat map covers four pixels each way.
        from_corner_m = (torch.arange(0, FULL_SIZE.side, 4) + 1.5) * FULL_SIZE.pixel_m
        for name, corner_m in zip(("ahead_m", "left_m"), FULL_SIZE.corner_m, strict=True):
            self.register_buffer(name, corner_m - from_corner_m, persistent=False)

    def forward(self, view: Tensor, speed_mps: Tensor, command: Tensor) -> Tensor:
        scene = self.resnet(view)
        speed = speed_mps[:, None, None, None].expand(-1, _SPEED_PLANES, *scene.shape[2:])
        logits = self.heads(self.enlarge(torch.cat([scene, speed], dim=1)))
        heat = logits.flatten(2).softmax(2).view_as(logits)
        return own_head(torch.stack([heat.sum(3) @ self.ahead_m, heat.sum(2) @ self.left_m], dim=2), command)

"""The models and the method of the stored checkpoints. Their identity depends on this file's content."""

import torch
from torch import nn

import fleetlearn


class Scaled(nn.Sequential):
    """It has a constant buffer, which the release kept in the vector, before BatchNorm's statistics."""

    def __init__(self, input_shape, class_count):
        super().__init__(
            nn.Linear(*input_shape, 8, bias=False), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, class_count)
        )
        self.register_buffer("scale", torch.linspace(1, 2, *input_shape))

    def forward(self, inputs):
        return super().forward(inputs * self.scale)


class Contiguous(Scaled):
    """It needs contiguous weights, so the release stored them in the other memory order."""

    def forward(self, inputs):
        assert self[0].weight.is_contiguous()
        return super().forward(inputs)


class Anchored(fleetlearn.Method):
    """It remembers a copy of the weights, on which its training depends."""

    async def run(self, node):
        if "anchor" not in node.state:
            await node.remember(anchor=await node.weights())

    def loss(self, batch):
        return batch.mean() + (batch.weights - batch.state["anchor"][..., : batch.weights.shape[-1]]).square().sum(-1)

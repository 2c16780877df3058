"""The benchmark's models: ordinary modules, which fleetlearn gets as it would any user's."""

from itertools import pairwise

import torch
from torch import Tensor, nn


def mlp(input_shape: tuple[int, ...], classes: int) -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 64), nn.ReLU(), nn.Linear(64, classes))


def cnn(input_shape: tuple[int, ...], classes: int) -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(1, 16, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Conv2d(16, 32, 3, padding=1),
        nn.ReLU(),
        nn.MaxPool2d(2),
        nn.Flatten(),
        nn.Linear(32 * 7 * 7, classes),
    )


class _Block(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False),
            nn.BatchNorm2d(outputs),
            nn.ReLU(),
            nn.Conv2d(outputs, outputs, 3, 1, 1, bias=False),
            nn.BatchNorm2d(outputs),
        )
        self.shortcut = nn.Conv2d(inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

    def forward(self, x: Tensor) -> Tensor:
        return (self.layers(x) + self.shortcut(x)).relu()


def resnet(input_shape: tuple[int, ...], classes: int) -> nn.Module:
    stem = nn.Conv2d(1, 16, 3, 2, 1, bias=False), nn.BatchNorm2d(16), nn.ReLU()
    blocks = _Block(16, 16, 1), _Block(16, 32, 2)
    return nn.Sequential(*stem, *blocks, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(128, classes))


def resnet18(input_shape: tuple[int, ...], classes: int) -> nn.Module:
    """torchvision's ResNet-18, with the stem for small images: a 3 x 3 convolution and no max pooling."""
    layers = [nn.Conv2d(1, 64, 3, 1, 1, bias=False), nn.BatchNorm2d(64), nn.ReLU()]
    for inputs, outputs in pairwise((64, 64, 64, 128, 128, 256, 256, 512, 512)):
        block = _Block(inputs, outputs, stride=outputs // inputs)
        if outputs != inputs:
            block.shortcut = nn.Sequential(nn.Conv2d(inputs, outputs, 1, 2, bias=False), nn.BatchNorm2d(outputs))
        layers.append(block)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(512, classes))


class Gru(nn.Module):
    """It reads an image row by row."""

    def __init__(self, input_shape: tuple[int, ...], classes: int) -> None:
        super().__init__()
        self.gru, self.head = nn.GRU(28, 64, batch_first=True), nn.Linear(64, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.gru(4 * x[:, 0] - 1)[0].mean(1))


class Transformer(nn.Module):
    """Each row of an image is a token. It has PyTorch's usual dropout."""

    def __init__(self, input_shape: tuple[int, ...], classes: int) -> None:
        super().__init__()
        self.tokens, self.places = nn.Linear(28, 32), nn.Parameter(torch.randn(28, 32))
        self.layers = nn.Sequential(*(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True) for _ in range(2)))
        self.head = nn.Linear(28 * 32, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.layers(self.tokens(4 * x[:, 0]) + self.places).flatten(1) / 2)


class _MixerBlock(nn.Module):
    def __init__(self, token_count: int, width: int) -> None:
        super().__init__()
        self.token_norm, self.channel_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.tokens, self.channels = (
            nn.Sequential(nn.Linear(size, 2 * size), nn.GELU(), nn.Dropout(0.1), nn.Linear(2 * size, size))
            for size in (token_count, width)
        )

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.tokens(self.token_norm(x).mT).mT
        return x + self.channels(self.channel_norm(x))


class Mixer(nn.Module):
    """An MLP-Mixer on 7 x 7 patches. The backends were not tuned on it."""

    def __init__(self, input_shape: tuple[int, ...], classes: int) -> None:
        super().__init__()
        self.patches, self.head = nn.Conv2d(1, 48, 7, 7), nn.Linear(16 * 48, classes)
        self.blocks = nn.Sequential(_MixerBlock(16, 48), _MixerBlock(16, 48), nn.LayerNorm(48))

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.blocks(self.patches(4 * x - 1).flatten(2).mT).flatten(1) / 2)


class Crnn(nn.Module):
    """Convolutions with BatchNorm, and a bidirectional LSTM over their rows. The backends were not tuned on it."""

    def __init__(self, input_shape: tuple[int, ...], classes: int) -> None:
        super().__init__()
        self.features = nn.Sequential()
        for inputs, outputs in ((1, 8), (8, 16)):
            convolution = nn.Conv2d(inputs, outputs, 3, padding=1, bias=False)
            self.features.extend([convolution, nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)])
        self.lstm, self.head = nn.LSTM(16 * 7, 32, batch_first=True, bidirectional=True), nn.Linear(7 * 64, classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.head(self.lstm(self.features(x).transpose(1, 2).flatten(2))[0].flatten(1))


class Waypoints(nn.Module):
    """fleetlearn's driving model in ordinary layers, for the peers: the same function of the unpacked view."""

    def __init__(self, input_shape: tuple[int, ...], classes: int) -> None:
        super().__init__()
        self.patches, self.scene = nn.Conv2d(8, 16, 4, 4), nn.Linear(1024, 64)
        self.plan, self.heads = nn.Linear(69, 128), nn.Linear(128, 40)

    def forward(self, view: Tensor, speed_mps: Tensor, command: Tensor) -> Tensor:
        scene = self.scene(self.patches(view).relu().permute(0, 2, 3, 1).flatten(1)).relu()
        known = torch.cat([scene, speed_mps[:, None], 2.0 * nn.functional.one_hot(command, 4)], 1)
        rows = torch.arange(len(view), device=view.device)
        return self.heads(self.plan(known).relu()).view(-1, 4, 5, 2)[rows, command].cumsum(1)

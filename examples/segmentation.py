"""Segmentation, with a data set that makes its samples on demand, augmentation, and mIoU as the score.

fleetlearn run demo --set task.name=examples/segmentation.py:task --set task.options.side=24
"""

import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

from fleetlearn import Fleet, Metric, Task

CLASSES = 3


class Boxes(Dataset[tuple[Tensor, Tensor]]):
    """Noisy images of two boxes, and each pixel's class."""

    def __init__(self, numbers: range, side: int) -> None:
        self.numbers, self.side = numbers, side

    def __len__(self) -> int:
        return len(self.numbers)

    def __getitem__(self, index: int) -> tuple[Tensor, Tensor]:
        random, half = torch.Generator().manual_seed(self.numbers[index]), self.side // 2
        mask = torch.zeros(self.side, self.side, dtype=torch.long)
        for label, (top, left) in enumerate(torch.randint(half, (CLASSES - 1, 2), generator=random).tolist(), 1):
            mask[top : top + half, left : left + half] = label
        return (mask - 1 + 0.5 * torch.randn(mask.shape, generator=random))[None], mask


def confusion(logits: Tensor, mask: Tensor) -> Tensor:
    return (mask * CLASSES + logits.argmax(1)).flatten().bincount(minlength=CLASSES**2).view(CLASSES, CLASSES)


def mean_iou(counts: Tensor) -> Tensor:
    return (counts.diag() / (counts.sum(0) + counts.sum(1) - counts.diag())).nanmean()


def mirror(images: Tensor, masks: Tensor) -> tuple[Tensor, Tensor]:
    return (images.flip(-1), masks.flip(-1)) if torch.rand(()) < 0.5 else (images, masks)


def task(fleet: Fleet) -> Task:
    side = fleet.options.get("side", 16)
    model = nn.Sequential(nn.Conv2d(1, 8, 3, padding=1), nn.ReLU(), nn.Conv2d(8, CLASSES, 1))
    train, test = Boxes(range(100, 100 + 50 * fleet.nodes), side), Boxes(range(100), side)
    return Task(model, train, test, metrics={"mIoU": Metric(confusion, mean_iou)}, augment=mirror)

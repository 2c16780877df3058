"""What happens to training images: motion blur, and augmentation."""

import math
from collections.abc import Collection

import numpy as np
import torch
from torch import Tensor


def motion_blur(images: Tensor, length_px: float) -> Tensor:
    """The mean of N x C x H x W images as they slide sideways by so many pixels. Their edges are repeated."""
    width = images.shape[-1]
    length_px = min(length_px, 2 * width)
    if length_px <= 1:
        return images
    reach = math.ceil((length_px - 1) / 2)
    padded = torch.nn.functional.pad(images, (reach, reach, 0, 0), mode="replicate")
    blurred = torch.zeros_like(images)
    for shift in range(2 * reach + 1):
        covered = min(1, (length_px + 1) / 2 - abs(shift - reach))
        blurred.add_(padded[..., shift : shift + width], alpha=covered / length_px)
    return blurred


def augmented(images: Tensor, kinds: Collection[str], seed: int) -> Tensor:
    """Each image mirrored by chance ("flip"), or moved by up to an eighth of its size ("shift")."""
    (count, _, height, width), random = images.shape, np.random.default_rng(seed)
    rows, columns = (np.tile(np.arange(side), (count, 1)) for side in (height, width))
    if "flip" in kinds:
        columns = np.where(random.random((count, 1)) < 0.5, columns[:, ::-1], columns)
    if "shift" in kinds:
        rows, columns = (
            (places + random.integers(-(side // 8), side // 8 + 1, (count, 1))).clip(0, side - 1)
            for places, side in ((rows, height), (columns, width))
        )
    sources = (np.arange(count)[:, None, None] * height + rows[:, :, None]) * width + columns[:, None]
    pixels = images.permute(0, 2, 3, 1).flatten(0, 2)
    moved = pixels.index_select(0, torch.from_numpy(sources.ravel()).to(images.device, non_blocking=True))
    return moved.view(count, height, width, -1).permute(0, 3, 1, 2)

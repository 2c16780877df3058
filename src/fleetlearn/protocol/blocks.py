"""Messages that can arrive in part."""

import math
from typing import Any

import torch
from torch import Tensor

from fleetlearn.arrays import Array
from fleetlearn.learning.compression import Sparse
from fleetlearn.learning.quantisation import Quantised
from fleetlearn.learning.samples import Samples


def first_part(vector: Tensor, share: float) -> Sparse | None:
    """What arrives, if anything, of a vector whose transfer ends after this share."""
    entries = math.floor(share * len(vector))
    return Sparse.of(vector, torch.arange(len(vector)) < entries) if entries else None


def block_count(message: Any, block: int | None) -> int:
    if block is None:
        return 1
    match message:
        case Quantised() if block > 0:
            return math.ceil(message.entries / block)
        case Tensor(ndim=1) if block > 0:
            return math.ceil(len(message) / block)
        case Samples() if block == 1:
            return max(1, len(message))
        case (None | int() | float() | str(), body):
            return block_count(body, block)
    raise TypeError("Only a vector, a Quantised or samples, one to a block, can be broadcast in blocks.")


def heard_blocks(message: Any, block: int, heard: Array) -> Any:
    """What arrives of a broadcast, given for each block whether it was heard."""
    match message:
        case Quantised():
            return message if heard.all() else message._replace(kept=_entries(heard, block, message.entries))
        case Samples():
            return message[heard[: len(message)]]
        case (label, body):
            return label, heard_blocks(body, block, heard)
    return Sparse.of(message, _entries(heard, block, len(message)))


def _entries(heard: Array, block: int, entries: int) -> Tensor:
    return torch.from_numpy(heard.repeat(block)[:entries])

"""Images are stored channels-last, and users' code may expect them to be contiguous."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from fleetlearn.learning.pytree import map_tensors


def make_contiguous(inputs: Any) -> Any:
    """Unlike `contiguous`, this also resets the strides of a channels-last image with one channel."""

    def convert(tensor: Tensor) -> Tensor:
        is_image = tensor.layout == torch.strided and not tensor.is_nested and tensor.ndim == 4
        return tensor.clone(memory_format=torch.contiguous_format) if is_image else tensor

    return map_tensors(convert, inputs)


class ViewAsReshape(TorchFunctionMode):
    """Lets a call such as `x.view(len(x), -1)` take a channels-last tensor."""

    is_used = False

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is Tensor.view and not kwargs and not isinstance(args[1], torch.dtype):
            self.is_used, func = True, Tensor.reshape
        return func(*args, **(kwargs or {}))

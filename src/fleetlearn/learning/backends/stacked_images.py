"""Convolution, normalisation and pooling for a stack of nodes.

Each is one kernel on channels-last images, with the nodes side by side as channels. Consecutive layers keep that
memory order, so nothing is copied between them.
"""

from collections.abc import Callable
from functools import lru_cache
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fleetlearn.learning.backends.node_stack import NodeStack, is_stacked, suspend_vmap

# oneDNN's grouped kernel takes twice as long as separate calls for groups with this many input channels.
_SLOW_GROUP_WIDTHS = (2, 3)


def apply_conv2d(
    stack: NodeStack,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    if not is_stacked(weight) or input.ndim != 4:
        return NotImplemented
    if input.is_cpu and weight.shape[2:] == (1, 1) and padding in (0, (0, 0)) and stride not in (1, (1, 1)):
        # A strided kernel's gradient is slow, and this one only skips pixels.
        input, stride = apply_pool2d(functional.avg_pool2d, stack, input, 1, stride), 1
    part_count = stack.size if input.is_cpu and weight.shape[1] in _SLOW_GROUP_WIDTHS else 1
    options = stride, padding, dilation, groups * stack.size // part_count

    def convolve(images: Tensor, kernels: Tensor, biases: Tensor | None) -> Tensor:
        kernels = kernels.permute(0, 3, 1, 2)
        if part_count == 1:
            return functional.conv2d(images, kernels, biases, *options)
        bias_parts = [None] * part_count if biases is None else biases.chunk(part_count)
        parts = zip(images.chunk(part_count, 1), kernels.chunk(part_count), bias_parts, strict=True)
        return torch.cat([functional.conv2d(_to_channels_last(x), w, b, *options) for x, w, b in parts], 1)

    return _apply_to_channels(stack, convolve, input, weight.permute(0, 2, 3, 1), bias)


def apply_conv1d(
    stack: NodeStack,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Any:
    """Only a two-dimensional convolution has channels-last kernels."""
    if not is_stacked(weight) or input.ndim != 3:
        return NotImplemented
    options = _add_height(1, stride), _add_height(0, padding), _add_height(1, dilation), groups
    return apply_conv2d(stack, input.unsqueeze(2), weight.unsqueeze(2), bias, *options).squeeze(2)


def apply_batch_norm(
    stack: NodeStack,
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    if not (training or any(map(is_stacked, (running_mean, weight, bias)))):
        return NotImplemented
    rows = [stack.unwrap(tensor).data for tensor in (running_mean, running_var) if tensor is not None]

    def normalise(images: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
        mean, variance = torch.stack(rows).flatten(1).unbind() if rows else (None, None)
        outputs = functional.batch_norm(images, mean, variance, scale, shift, training, momentum, eps)
        for statistic, merged in zip(rows, (mean, variance), strict=False):
            if training and merged is not None:
                statistic.copy_(merged.view_as(statistic))
        return outputs

    return _apply_to_channels(stack, normalise, input, weight, bias)


def apply_group_norm(
    stack: NodeStack,
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Any:
    def normalise(images: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
        return functional.group_norm(images, num_groups * stack.size, scale, shift, eps)

    return _apply_to_channels(stack, normalise, input, weight, bias)


def apply_pool2d(pool: Callable[..., Tensor], stack: NodeStack, input: Tensor, *arguments: Any, **options: Any) -> Any:
    if input.ndim != 4:
        return NotImplemented
    return _apply_to_channels(stack, lambda images: pool(images, *arguments, **options), input)


def apply_max_pool1d(stack: NodeStack, input: Tensor, kernel_size: Any, **options: Any) -> Any:
    if input.ndim != 3:
        return NotImplemented
    heights = {"stride": 1, "padding": 0, "dilation": 1}
    options |= {name: _add_height(heights[name], options[name]) for name in heights if options.get(name)}
    images = input.unsqueeze(2)
    return apply_pool2d(functional.max_pool2d, stack, images, _add_height(1, kernel_size), **options).squeeze(2)


def apply_adaptive_avg_pool2d(stack: NodeStack, input: Tensor, output_size: Any) -> Any:
    """On a GPU this is a matrix product, because PyTorch's gradient is not deterministic where windows overlap."""
    sides = (output_size, output_size) if isinstance(output_size, int) else tuple(output_size)
    if input.is_cpu or sides == (1, 1):
        return apply_pool2d(functional.adaptive_avg_pool2d, stack, input, sides)

    def pool(images: Tensor) -> Tensor:
        matrix = _create_pooling_matrix(images.shape[2:], sides, images.device)
        pixels = matrix.flatten(0, 1).to(images.dtype) @ images.flatten(2).mT
        return pixels.mT.view(*images.shape[:2], *matrix.shape[:2])

    return apply_pool2d(pool, stack, input)


@lru_cache(None)  # CUDA graphs keep the addresses of these matrices.
def _create_pooling_matrix(size: torch.Size, output_size: tuple[int | None, ...], device: torch.device) -> Tensor:
    """Return `output height x output width x pixels`."""
    rows, columns = (
        functional.adaptive_avg_pool1d(torch.eye(side), output_side or side)
        for side, output_side in zip(size, output_size, strict=True)
    )
    return torch.einsum("ia,jb->abij", rows, columns).flatten(2).to(device)


def _apply_to_channels(
    stack: NodeStack, function: Callable[..., Tensor], input: Tensor, *tensors: Tensor | None
) -> Tensor:
    """Call `function` with the nodes merged into the channels of `input`, and into the first dimension of `tensors`."""
    images, is_sequence = stack.unwrap(input, 1), input.ndim == 3
    arguments = list(map(stack.unwrap_optional, tensors))
    with suspend_vmap():
        images = images.flatten(1, 2).unsqueeze(2) if is_sequence else images.flatten(1, 2)
        outputs = function(
            _to_channels_last(images), *(each if each is None else each.flatten(0, 1) for each in arguments)
        )
        outputs = (outputs.squeeze(2) if is_sequence else outputs).unflatten(1, (stack.size, -1))
    return stack.wrap(outputs, 1)


def _to_channels_last(images: Tensor) -> Tensor:
    return images.contiguous(memory_format=torch.channels_last) if images.ndim == 4 else images


def _add_height(height: int, width: Any) -> Any:
    """Turn an option of a one-dimensional operator into that of a two-dimensional one."""
    return width if isinstance(width, str) else (height, width if isinstance(width, int) else width[0])

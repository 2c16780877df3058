"""Linear, embedding, dropout and loss operators for a stack of nodes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fleetlearn.learning.backends.node_stack import NodeStack, is_stacked, suspend_vmap

# A product with few columns and long rows, such as a CNN's head, is several times as fast on a CPU when transposed.
_MAX_TRANSPOSED_OUTPUTS, _MIN_TRANSPOSED_INPUTS = 15, 256


def multiply_weights(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`functional.linear` on unwrapped tensors."""
    rows = inputs if inputs.ndim == 3 else inputs.reshape(len(inputs), -1, inputs.shape[-1])
    if inputs.is_cpu and weight.shape[1] <= _MAX_TRANSPOSED_OUTPUTS and weight.shape[2] >= _MIN_TRANSPOSED_INPUTS:
        outputs = torch.bmm(weight, rows.mT) if bias is None else torch.baddbmm(bias.unsqueeze(2), weight, rows.mT)
        outputs = outputs.mT.contiguous()
    else:
        outputs = torch.bmm(rows, weight.mT) if bias is None else torch.baddbmm(bias.unsqueeze(1), rows, weight.mT)
    return outputs if inputs.ndim == 3 else outputs.view(*inputs.shape[:-1], weight.shape[1])


def drop_entries(stack: NodeStack, inputs: Tensor, probability: float) -> Tensor:
    """`functional.dropout` on an unwrapped tensor."""
    if probability in (0, 1):
        return inputs * 0 if probability else inputs
    return inputs * stack.draw_mask(inputs, 1 - probability, 1 / (1 - probability))


def apply_linear(stack: NodeStack, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Any:
    if not is_stacked(weight) or weight.ndim != 2:
        return NotImplemented
    return stack.wrap(multiply_weights(stack.unwrap(input), stack.unwrap(weight), stack.unwrap_optional(bias)))


def apply_layer_norm(
    stack: NodeStack,
    input: Tensor,
    shape: Any,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Any:
    """On a CPU, each node's own kernel beats `vmap`'s separate passes for the scale and the shift."""
    if not (input.is_cpu and weight is not None and bias is not None and is_stacked(weight)):
        return NotImplemented
    rows = zip(*(stack.unwrap(tensor).unbind() for tensor in (input, weight, bias)), strict=True)
    with suspend_vmap():
        outputs = torch.stack([torch.layer_norm(inputs, shape, scale, shift, eps) for inputs, scale, shift in rows])
    return stack.wrap(outputs)


def apply_embedding(stack: NodeStack, input: Tensor, weight: Tensor, **options: Any) -> Any:
    """`vmap` joins the nodes' tables, which would honour only the first node's `padding_idx` and no bounds."""
    if not is_stacked(weight):
        return NotImplemented
    options["sparse"] = False
    pairs = zip(stack.unwrap(input), stack.unwrap(weight).unbind(), strict=True)
    with suspend_vmap():
        outputs = torch.stack([functional.embedding(ids, table, **options) for ids, table in pairs])
    return stack.wrap(outputs)


def apply_dropout(stack: NodeStack, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    if not (training and p):
        return input
    outputs = stack.wrap(drop_entries(stack, stack.unwrap(input), p))
    return input.copy_(outputs) if inplace else outputs


def apply_channel_dropout(
    batched_ndim: int, stack: NodeStack, input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Any:
    if not (training and p):
        return input
    if input.ndim != batched_ndim:
        return NotImplemented
    ones = input.new_ones(*input.shape[:2], *[1] * (input.ndim - 2))
    mask = stack.wrap(drop_entries(stack, stack.unwrap(ones), p))
    return input.mul_(mask) if inplace else input * mask


def fill_bernoulli(stack: NodeStack, tensor: Tensor, p: Any = 0.5, *, generator: Any = None) -> Any:
    """This serves stochastic depth."""
    if isinstance(p, Tensor) or generator is not None or not is_stacked(tensor):
        return NotImplemented
    return tensor.copy_(stack.wrap(stack.draw_mask(stack.unwrap(tensor), p, 1)))


def compute_class_loss(
    function: Callable[..., Tensor], stack: NodeStack, input: Tensor, target: Tensor, **options: Any
) -> Any:
    """As in PyTorch, a batch whose labels are all `ignore_index` has a gradient of 0, where `vmap` would give NaN."""
    is_legacy = options.get("size_average") is not None or options.get("reduce") is not None
    if target.is_floating_point() or input.ndim < 2 or is_stacked(options.get("weight")) or is_legacy:
        return NotImplemented
    labels, reduction = stack.unwrap(target), options.get("reduction", "mean")
    losses = function(stack.unwrap(input).flatten(0, 1), labels.flatten(0, 1), **options | {"reduction": "none"})
    losses = losses.view(labels.shape)
    if reduction != "none":
        losses = losses.flatten(1).sum(1)
    if reduction == "mean":
        weights = labels != options.get("ignore_index", -100)
        if (class_weights := options.get("weight")) is not None:
            weights = class_weights[labels * weights] * weights
        total = weights.flatten(1).sum(1)
        losses = losses / total.where(total != 0, 1)
    return stack.wrap(losses)

"""Replacements for the operators that `vmap` runs slowly, wrongly or not at all.

Each takes the `NodeStack` and the operator's own arguments, and returns `NotImplemented` to leave a call to `vmap`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fleetlearn.learning.backends import stacked_attention, stacked_images, stacked_layers, stacked_recurrence
from fleetlearn.learning.backends.base import UnsupportedError
from fleetlearn.learning.backends.node_stack import NodeStack
from fleetlearn.learning.memory_order import ViewAsReshape


def _reject_call(reason: str, _stack: NodeStack, *_arguments: Any, **_options: Any) -> Any:
    raise UnsupportedError(reason)


def _prepare_reshape(stack: NodeStack, input: Tensor, *_arguments: Any, **_options: Any) -> Any:
    if input.is_cpu:
        stack.keep_gradient_order(input)
    return NotImplemented


_REPLACEMENTS: dict[Any, Callable[..., Any]] = {
    functional.linear: stacked_layers.apply_linear,
    functional.layer_norm: stacked_layers.apply_layer_norm,
    functional.embedding: stacked_layers.apply_embedding,
    functional.cross_entropy: partial(stacked_layers.compute_class_loss, functional.cross_entropy),
    functional.nll_loss: partial(stacked_layers.compute_class_loss, functional.nll_loss),
    functional.dropout: stacked_layers.apply_dropout,
    functional.dropout1d: partial(stacked_layers.apply_channel_dropout, 3),
    functional.dropout2d: partial(stacked_layers.apply_channel_dropout, 4),
    functional.dropout3d: partial(stacked_layers.apply_channel_dropout, 5),
    Tensor.bernoulli_: stacked_layers.fill_bernoulli,
    functional.conv1d: stacked_images.apply_conv1d,
    functional.conv2d: stacked_images.apply_conv2d,
    functional.batch_norm: stacked_images.apply_batch_norm,
    functional.group_norm: stacked_images.apply_group_norm,
    functional.max_pool2d: partial(stacked_images.apply_pool2d, functional.max_pool2d),
    functional.avg_pool2d: partial(stacked_images.apply_pool2d, functional.avg_pool2d),
    functional.max_pool1d: stacked_images.apply_max_pool1d,
    functional.adaptive_avg_pool2d: stacked_images.apply_adaptive_avg_pool2d,
    functional.scaled_dot_product_attention: stacked_attention.apply_attention,
    functional.multi_head_attention_forward: stacked_attention.apply_multi_head_attention,
    torch.gru: partial(stacked_recurrence.run_network, stacked_recurrence.GRU),
    torch.lstm: partial(stacked_recurrence.run_network, stacked_recurrence.LSTM),
    torch.rnn_tanh: partial(stacked_recurrence.run_network, stacked_recurrence.TANH),
    torch.rnn_relu: partial(stacked_recurrence.run_network, stacked_recurrence.RELU),
    torch.gru_cell: partial(stacked_recurrence.run_cell, stacked_recurrence.GRU),
    torch.lstm_cell: partial(stacked_recurrence.run_cell, stacked_recurrence.LSTM),
    **dict.fromkeys((Tensor.flatten, torch.flatten, Tensor.reshape, Tensor.view, Tensor.mean), _prepare_reshape),
    Tensor.register_hook: partial(_reject_call, "the forward pass registers a gradient hook"),
}


def register_replacement(function: Callable[..., Any], replacement: Callable[..., Any]) -> None:
    """`function` must take part in the `__torch_function__` protocol."""
    _REPLACEMENTS[function] = replacement


class StackedOperators(ViewAsReshape):
    def __init__(self, stack: NodeStack) -> None:
        super().__init__()
        self._stack = stack

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        replacement = _REPLACEMENTS.get(func)
        result = replacement(self._stack, *args, **kwargs) if replacement else NotImplemented
        return super().__torch_function__(func, types, args, kwargs) if result is NotImplemented else result

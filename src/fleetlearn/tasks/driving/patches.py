"""The small model's first layer: a convolution of 4 x 4 patches, computed straight from a view's packed bits.

A pixel has 256 possible values, so what it adds to its patch's features is looked up instead of multiplied out.
A GPU multiplies it out.
"""

from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba import float32, intp, njit, void
from numba.extending import intrinsic
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import handle_torch_function, has_torch_function

from fleetlearn.arrays import Array
from fleetlearn.learning.backends.node_stack import NodeStack, suspend_vmap
from fleetlearn.learning.backends.stacked_operators import register_replacement
from fleetlearn.tasks.driving.frames import unpack_bits
from fleetlearn.tasks.driving.view import SMALL

PATCH, FEATURES, BITS = 4, 16, 8
_PIXELS, _VALUES, _SIDE = PATCH * PATCH, 2**BITS, SMALL.side
_ACROSS = _SIDE // PATCH
OUTPUTS = _ACROSS * _ACROSS * FEATURES


class Patches(nn.Module):
    """Equal to `Conv2d(BITS, FEATURES, PATCH, stride=PATCH)` and a ReLU on the unpacked view, flattened by patch."""

    def __init__(self) -> None:
        super().__init__()
        bound = (_PIXELS * BITS) ** -0.5  # as for PyTorch's own layers
        self.weight = nn.Parameter(torch.empty(_PIXELS, BITS, FEATURES).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.empty(FEATURES).uniform_(-bound, bound))

    def forward(self, views: Tensor) -> Tensor:
        if views.is_cpu:
            return _look_up_features(views, self.weight, self.bias)
        patches = unpack_bits(views).view(-1, PATCH, _ACROSS, PATCH * BITS).transpose(1, 2).flatten(2)
        return functional.linear(patches, self.weight.flatten(0, 1).T, self.bias).relu().view(-1, OUTPUTS)


def _look_up_features(views: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """`weight` and `bias` may have a leading dimension over models."""
    is_overridden = has_torch_function(tensors := (views, weight, bias))
    features: Tensor = (
        handle_torch_function(_look_up_features, tensors, *tensors)
        if is_overridden
        else _LookUp.apply(views, weight.view(-1, _PIXELS * BITS * FEATURES), bias.view(-1, FEATURES))
    )
    return features


def _look_up_stacked(stack: NodeStack, *tensors: Tensor) -> Tensor:
    views, weight, bias = map(stack.unwrap, tensors)
    with suspend_vmap():
        features = _look_up_features(views.flatten(0, 1), weight, bias).view(stack.size, -1, OUTPUTS)
    return stack.wrap(features)


register_replacement(_look_up_features, _look_up_stacked)


class _LookUp(torch.autograd.Function):
    """Each model has a row of `weight` and `bias`, and its own equal part of `views`."""

    @staticmethod
    def forward(context: Any, views: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
        features = torch.empty(len(views), OUTPUTS)
        arrays = (tensor.detach().contiguous().numpy() for tensor in (views, weight, bias, features))
        _forward(*arrays)
        context.save_for_backward(views, features)
        context.shapes = weight.shape, bias.shape
        return features

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[None, Tensor, Tensor]:
        of_weight, of_bias = map(torch.zeros, context.shapes)
        views, features = context.saved_tensors
        tensors = views, torch.ops.aten.threshold_backward(gradient, features, 0), of_weight, of_bias
        _backward(*(tensor.detach().contiguous().numpy() for tensor in tensors))
        return None, of_weight, of_bias


def _vector_addition(_types: Any, target: Any, row: Any, source: Any, source_row: Any) -> Any:
    """`target[row] += source[source_row]` for rows of `FEATURES`. Numba doesn't vectorise so short a loop itself."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = ir.VectorType(ir.FloatType(), FEATURES).as_pointer()
        to, of = (
            builder.gep(
                builder.bitcast(context.make_array(signature.args[n])(context, builder, arguments[n]).data, pointer),
                [arguments[n + 1]],
            )
            for n in (0, 2)
        )
        builder.store(builder.fadd(builder.load(to, align=4), builder.load(of, align=4)), to, align=4)

    return void(float32[:, ::1], intp, float32[:, ::1], intp), generate


_add_row: Any = intrinsic(_vector_addition)


@njit(cache=True, nogil=True)
def _forward(views: Array, weights: Array, biases: Array, features: Array) -> None:
    """Each model has a row of `weights` and `biases`, and its own equal part of the views."""
    each, patches = len(views) // len(weights), features.reshape(-1, FEATURES)
    for model in range(len(weights)):
        weight, table = weights[model].reshape(-1, FEATURES), np.zeros((_PIXELS * _VALUES, FEATURES), np.float32)
        _add_row(table, 0, biases, model)
        for pixel in range(_PIXELS):
            for bit in range(BITS):
                for without in range(pixel * _VALUES, pixel * _VALUES + (1 << bit)):
                    _add_row(table, without + (1 << bit), table, without)
                    _add_row(table, without + (1 << bit), weight, pixel * BITS + bit)
        for sample in range(model * each, (model + 1) * each):
            own = features[sample]
            own[:] = 0
            for row in range(_SIDE):
                for column in range(_SIDE):
                    patch, entry = _places(views, sample, row, column)
                    _add_row(patches, patch, table, entry)
            for n in range(OUTPUTS):
                own[n] = 0 if own[n] < 0 else own[n]


@njit(cache=True, nogil=True)
def _backward(views: Array, gradient: Array, of_weights: Array, of_biases: Array) -> None:
    """`_forward` in reverse, given the gradient before the ReLU."""
    each, patches = len(views) // len(of_weights), gradient.reshape(-1, FEATURES)
    for model in range(len(of_weights)):
        of_weight, table = of_weights[model].reshape(-1, FEATURES), np.zeros((_PIXELS * _VALUES, FEATURES), np.float32)
        for sample in range(model * each, (model + 1) * each):
            for row in range(_SIDE):
                for column in range(_SIDE):
                    patch, entry = _places(views, sample, row, column)
                    _add_row(table, entry, patches, patch)
        for pixel in range(_PIXELS):
            for bit in range(BITS - 1, -1, -1):
                for without in range(pixel * _VALUES, pixel * _VALUES + (1 << bit)):
                    _add_row(table, without, table, without + (1 << bit))
                    _add_row(of_weight, pixel * BITS + bit, table, without + (1 << bit))
        _add_row(of_biases, model, table, 0)


@njit(cache=True, inline="always")
def _places(views: Array, sample: int, row: int, column: int) -> tuple[int, int]:
    """A pixel's patch, and its entry in the table."""
    patch = (sample * _ACROSS + row // PATCH) * _ACROSS + column // PATCH
    return patch, (row % PATCH * PATCH + column % PATCH) * _VALUES + views[sample, row, column]

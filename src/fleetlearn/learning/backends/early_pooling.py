"""Max pooling before the ReLU and the bias that precede it. Values and gradients stay, on a quarter of the data."""

from torch import Tensor, nn


class _EarlyPoolingSequential(nn.Sequential):
    def forward(self, input: Tensor) -> Tensor:
        layers = list(self)
        while layers:
            first = layers[0]
            if isinstance(first, nn.Conv2d) and _matches(layers, nn.Conv2d, nn.ReLU, nn.MaxPool2d):
                input = layers[2](first._conv_forward(input, first.weight, None))
                input = input if first.bias is None else input + first.bias[:, None, None]
                input, layers = layers[1](input), layers[3:]
            elif _matches(layers, nn.ReLU, nn.MaxPool2d):
                input, layers = first(layers[1](input)), layers[2:]
            else:
                input, layers = first(input), layers[1:]
        return input


def enable_early_pooling(module: nn.Module) -> None:
    for container in module.modules():
        layers = list(container) if type(container) is nn.Sequential else []
        if any(_matches(layers[start:], nn.ReLU, nn.MaxPool2d) for start in range(len(layers))):
            container.__class__ = _EarlyPoolingSequential


def _matches(layers: list[nn.Module], *types: type) -> bool:
    """Return True if `layers` starts with unmodified layers of exactly these types."""
    return tuple(map(type, layers[: len(types)])) == types and not any(map(_is_modified, layers[: len(types)]))


def _is_modified(layer: nn.Module) -> bool:
    hooks = layer._forward_hooks, layer._forward_pre_hooks, layer._backward_hooks, layer._backward_pre_hooks
    return any(hooks) or "forward" in vars(layer) or bool(vars(layer).get("return_indices"))

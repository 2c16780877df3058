"""Access to the node dimension that `vmap` hides. This is the only user of functorch's private interface."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor
from torch._C import _functorch
from torch._functorch.vmap import vmap_increment_nesting

from fleetlearn.learning.backends.dropout_masks import MaskSource


class NodeStack:
    def __init__(self, size: int, level: int, masks: MaskSource) -> None:
        self.size, self._level, self._masks = size, level, masks

    def wrap(self, tensor: Tensor, node_dimension: int = 0) -> Tensor:
        """Hide the node dimension."""
        return _functorch._add_batch_dim(tensor, node_dimension, self._level)

    def unwrap(self, tensor: Tensor, node_dimension: int = 0) -> Tensor:
        """Show the node dimension. A tensor that is the same for all nodes is expanded."""
        value, dimension = _functorch._unwrap_batched(tensor, self._level)
        if dimension is None:
            value, dimension = value.expand(self.size, *value.shape), 0
        return value if dimension == node_dimension else value.movedim(dimension, node_dimension)

    def unwrap_optional(self, tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else self.unwrap(tensor)

    def draw_mask(self, like: Tensor, keep_probability: float, scale: float) -> Tensor:
        """Return a mask with the shape of the unwrapped tensor `like`, whose entries are 0 or `scale`."""
        order = list(range(1, like.ndim))
        if self._masks.is_order_free:  # A product of tensors in different memory orders is several times as slow.
            order.sort(key=like.stride, reverse=True)
        with suspend_vmap():
            mask = self._masks.draw_mask([like.shape[axis] for axis in order], keep_probability, scale)
            return mask.movedim(list(range(1, like.ndim)), order).to(like)

    def keep_gradient_order(self, tensor: Tensor) -> None:
        """Convert the gradient of a channels-last `tensor` to that order once, before the layers that made it."""
        value = _functorch._unwrap_batched(tensor, self._level)[0]
        if value.requires_grad and value.ndim > 3 and not value.is_contiguous():
            order = sorted(range(value.ndim), key=value.stride, reverse=True)
            value.register_hook(lambda gradient: gradient.permute(order).contiguous().movedim(sorted(order), order))


def is_stacked(tensor: Any) -> bool:
    return isinstance(tensor, Tensor) and _functorch.is_batchedtensor(tensor)


@contextmanager
def suspend_vmap() -> Iterator[None]:
    """Within this context, operations and autograd functions on unwrapped tensors bypass `vmap`. It is reentrant."""
    if _functorch.peek_interpreter_stack() is None:
        yield
        return
    layer = _functorch.pop_dynamic_layer_stack()
    try:
        yield
    finally:
        _functorch.push_dynamic_layer_stack(layer)


@contextmanager
def open_stack(size: int, masks: MaskSource) -> Iterator[NodeStack]:
    """Enter `vmap` over `size` nodes. Random operations other than `NodeStack.draw_mask` raise."""
    # Users can do nothing about an operator that `vmap` runs as a loop.
    _functorch._set_vmap_fallback_warning_enabled(False)  # type: ignore[attr-defined]
    with vmap_increment_nesting(size, "error") as level:
        yield NodeStack(size, level, masks)

"""PyTorch's SGD, Adam and AdamW over rows of a `FleetState`. A parameter whose gradient is None is skipped."""

from collections.abc import Sequence
from itertools import groupby

from torch import Tensor
from torch.optim.adam import adam

from fleetlearn.learning.fleet_state import FleetState
from fleetlearn.learning.schema import Schema
from fleetlearn.learning.settings import TrainingSettings

type Gradients = Sequence[Tensor | None]
"""For each trainable slot, `nodes x shape`."""

type Rate = float | Tensor
"""A tensor inside a CUDA graph, where a number would be fixed at capture."""


def flatten_gradients(schema: Schema, gradients: Gradients, like: Tensor) -> Tensor:
    """Return `nodes x trainable entries`, with zeros for missing gradients. `like` gives the rows and the device."""
    flat = like.new_empty(len(like), schema.trainable.stop)
    for slot, gradient in zip(schema.trainable_slots, gradients, strict=True):
        slot.view(flat).zero_() if gradient is None else slot.view(flat).copy_(gradient)
    return flat


def add_scaled(target: Tensor, direction: Tensor, rate: Rate, sign: int) -> None:
    if isinstance(rate, Tensor):
        target.addcmul_(direction, rate, value=sign)
    else:
        target.add_(direction, alpha=sign * rate)


class Optimizer:
    """Updates the rows of `state` in place."""

    def __init__(self, schema: Schema, settings: TrainingSettings, state: FleetState) -> None:
        self._schema, self._settings, self._state = schema, settings, state
        if settings.optimizer == "sgd":
            self._weights = [slot.view(state.weights) for slot in schema.trainable_slots]

    def take_step(self, gradients: Gradients, rate: Rate) -> None:
        (self._take_sgd_step if self._settings.optimizer == "sgd" else self._take_adam_step)(gradients, rate)

    def _take_sgd_step(self, gradients: Gradients, rate: Rate) -> None:
        for slot, weights, gradient in zip(self._schema.trainable_slots, self._weights, gradients, strict=True):
            if gradient is None:
                continue
            if weight_decay := self._settings.weight_decay:
                gradient = gradient.add(weights, alpha=weight_decay)
            if momentum := self._settings.momentum:
                gradient = slot.view(self._state.optimizer["velocities"]).mul_(momentum).add_(gradient)
            add_scaled(weights, gradient, rate, -1)

    def _take_adam_step(self, gradients: Gradients, rate: Rate) -> None:
        state, slots, settings = self._state, self._schema.trainable_slots, self._settings
        flat, steps = flatten_gradients(self._schema, gradients, state.weights), state.optimizer["steps"]
        # Adjacent parameters with equal step counts are updated as one tensor. A graph cannot read the counts.
        counts = range(len(slots)) if isinstance(rate, Tensor) else steps.T.tolist()
        keys = [None if gradient is None else count for gradient, count in zip(gradients, counts, strict=True)]
        spans = [list(span) for key, span in groupby(range(len(slots)), keys.__getitem__) if key is not None]
        if not spans:
            return
        weights, flat_gradients, means, squares = (
            [row for span in spans for row in matrix[:, slots[span[0]].start : slots[span[-1]].stop].unbind()]
            for matrix in (state.weights, flat, state.optimizer["means"], state.optimizer["squares"])
        )
        adam(
            weights,
            flat_gradients,
            means,
            squares,
            [],
            [count for span in spans for count in steps[:, span[0]].unbind()],
            fused=True,
            capturable=isinstance(rate, Tensor),
            amsgrad=False,
            beta1=0.9 if settings.momentum is None else settings.momentum,
            beta2=0.999,
            lr=rate,
            weight_decay=settings.weight_decay,
            decoupled_weight_decay=settings.optimizer == "adamw",
            eps=1e-8,
            maximize=False,
        )
        for span in spans:
            if len(span) > 1:
                steps[:, span[1] : span[-1] + 1] += 1

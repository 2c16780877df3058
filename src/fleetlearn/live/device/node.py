"""A node on a device, which validates what its peers send."""

from collections.abc import Callable
from typing import Any

from torch import Tensor

from fleetlearn.learning.compression import Sparse
from fleetlearn.live.node import LiveNode

_MAX_WEIGHT_RATIO = 1000


class DeviceNode(LiveNode):
    _accepts_other_methods = False

    def __init__(self, *arguments: Any, validate_merge: Callable[[], bool]) -> None:
        """`arguments` are `LiveNode`'s. `validate_merge` checks the current weights, on the model's thread."""
        super().__init__(*arguments)
        self._validate_merge = validate_merge
        initial_weights = self._schema.initial_vector()[self._schema.shared]
        self._max_magnitude = _MAX_WEIGHT_RATIO * max(1, self._compute_magnitude(initial_weights))

    def _merge(self, theirs: Tensor | Sparse, share: float) -> bool:
        """Undo a merge that ruins the model. Otherwise peers would pass it back after each one's rollback."""
        previous = self._shared.clone()
        if not super()._merge(theirs, share):
            return False
        is_valid = False
        try:
            max_magnitude = max(self._max_magnitude, self._compute_magnitude(previous))
            is_valid = self._compute_magnitude(self._shared) <= max_magnitude and self._validate_merge()
        finally:
            if not is_valid:
                self._shared.copy_(previous)
                self._host.measurements.updates_refused += 1
        return is_valid

    def _compute_magnitude(self, shared: Tensor) -> float:
        """Return the largest absolute trainable weight. Statistics have the data's scale, so they are excluded."""
        return float(shared[: self.trainable_entries].abs().max()) if self.trainable_entries else 0.0

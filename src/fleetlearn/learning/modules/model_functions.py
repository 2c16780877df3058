"""Losses and metrics that read the model or keep state, such as a penalty on `model.parameters()`.

They are stored in the module, so that each copy of the module has its own, bound to that copy.
"""

import threading
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

FUNCTIONS_ATTRIBUTE = "_fleetlearn_functions"
_active = threading.local()


def activate_functions(model: object) -> None:
    """Make each `ModelFunction` in this thread call the version that `model` holds."""
    _active.functions = getattr(model, "__dict__", {}).get(FUNCTIONS_ATTRIBUTE)


@dataclass(frozen=True)
class ModelFunction:
    """Stands for the function stored under `name` in the module that was called last."""

    name: str

    def __call__(self, outputs: Any, targets: Any) -> Any:
        function: Callable[[Any, Any], Any] = _active.functions[self.name]
        return function(outputs, targets)

"""How a collated batch becomes the model's arguments and the targets.

`(inputs..., targets)` gives positional arguments. A dict gives keyword arguments if it has all that `forward` requires,
and is otherwise the only argument. Targets that the model gets go to its parameter with a name in `TARGET_NAMES`.
"""

import inspect
from annotationlib import Format
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from fleetlearn.errors import InputError
from fleetlearn.learning.problem import ModelBatch
from fleetlearn.learning.pytree import KeywordInputs, map_tensors

TARGET_NAMES = ("labels", "label", "targets", "target", "y")


@dataclass(frozen=True)
class BatchFormat:
    parameters: Mapping[str, bool]
    """Whether each named parameter of the model's `forward` is required."""
    takes_any_keyword: bool = False
    passes_targets: bool = False
    """Whether the model gets the targets of an `(inputs..., targets)` batch too."""
    is_float32: bool = True
    """Whether floating-point tensors are converted to float32."""
    unpacks_dict: bool = False
    """Whether a dict is read as the tuple `(its one other entry, targets)`."""

    @classmethod
    def from_model(cls, model: nn.Module, passes_targets: bool) -> BatchFormat:
        parameters = inspect.signature(model.forward, annotation_format=Format.STRING).parameters.values()
        named = [item for item in parameters if item.kind not in (item.VAR_POSITIONAL, item.VAR_KEYWORD)]
        takes_any_keyword = any(item.kind is item.VAR_KEYWORD for item in parameters)
        return cls({item.name: item.default is item.empty for item in named}, takes_any_keyword, passes_targets)

    def get_fallback(self, batch: Any) -> BatchFormat | None:
        """Return the other reading of `batch`, if it has one, for a model that fails on this format."""
        if isinstance(batch, Mapping):
            is_pair = len(batch) == 2 and any(name in batch for name in TARGET_NAMES)
            is_keywords = isinstance(self.split_batch(batch)[0][0], KeywordInputs)
            return replace(self, unpacks_dict=True) if is_pair and not (is_keywords and self.parameters) else None
        return replace(self, passes_targets=True) if self._get_target_parameter() and not self.passes_targets else None

    def convert_types(self, batch: Any) -> Any:
        return map_tensors(_convert_to_float32, batch) if self.is_float32 else batch

    def split_batch(self, batch: Any) -> ModelBatch:
        if isinstance(batch, Mapping):
            return self._split_dict(dict(batch))
        if not isinstance(batch, list | tuple) or len(batch) < 2:
            raise InputError(
                f"task.name: a batch is a {type(batch).__name__}. Have the data set give (inputs, target) or a dict, "
                "or give the task a collate function that returns one of those."
            )
        *inputs, targets = batch
        if not self.passes_targets:
            return tuple(inputs), targets
        if (name := self._get_target_parameter()) is None:
            return (*inputs, targets), targets
        if len(inputs) == 1 and isinstance(inputs[0], Mapping) and (keywords := self._bind(inputs[0], name, targets)):
            return (keywords,), targets
        return (KeywordInputs(zip(self.parameters, inputs, strict=False), **{name: targets}),), targets

    def remove_targets(self, inputs: tuple[Any, ...]) -> tuple[Any, ...]:
        """Return the arguments of a model that gets the targets, without them."""
        if isinstance(inputs[0], KeywordInputs) or (len(inputs) == 1 and isinstance(inputs[0], dict)):
            return (type(inputs[0])({name: value for name, value in inputs[0].items() if name not in TARGET_NAMES}),)
        return inputs[:-1]

    def _split_dict(self, batch: dict[str, Any]) -> ModelBatch:
        """The targets are the entry with a name in `TARGET_NAMES`, or the whole batch if there is none."""
        key = next((name for name in TARGET_NAMES if name in batch), None)
        if key is None:
            return (self._bind(batch) or batch,), batch
        features = {name: value for name, value in batch.items() if name != key}
        if self.unpacks_dict:
            return self.split_batch((*features.values(), batch[key]))
        name = key if key in self.parameters else self._get_target_parameter() or key
        return (self._bind(features, name, batch[key]) or batch,), batch[key]

    def _get_target_parameter(self) -> str | None:
        return next((name for name in TARGET_NAMES if name in list(self.parameters)[1:]), None)

    def _bind(self, features: Mapping[str, Any], target_name: str = "", targets: Any = None) -> KeywordInputs | None:
        """Return the entries that `forward` takes, or None if they lack a required parameter or any feature."""
        keywords = {name: value for name, value in features.items() if self._takes_keyword(name)}
        if keywords and target_name and self._takes_keyword(target_name):
            keywords[target_name] = targets
        is_complete = all(name in keywords for name, is_required in self.parameters.items() if is_required)
        return KeywordInputs(keywords) if keywords and is_complete else None

    def _takes_keyword(self, name: str) -> bool:
        return self.takes_any_keyword or name in self.parameters


def _convert_to_float32(tensor: Tensor) -> Tensor:
    return tensor.float() if tensor.is_floating_point() and tensor.dtype != torch.float32 else tensor

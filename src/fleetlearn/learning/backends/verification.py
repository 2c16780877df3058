"""Checking a backend against the reference, parameter by parameter, on training samples and disposable rows."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode

from fleetlearn.learning.backends.base import Backend, BackendContext, UnsupportedError
from fleetlearn.learning.backends.dropout_masks import SeededMasks
from fleetlearn.learning.backends.job import TrainingJob
from fleetlearn.learning.backends.per_node import PerNodeBackend
from fleetlearn.learning.backends.stacked import StackedBackend
from fleetlearn.learning.fleet_state import FleetState, create_state
from fleetlearn.learning.global_generators import preserve_generators, seed_generators
from fleetlearn.learning.memory_order import make_contiguous
from fleetlearn.learning.modules.traits import get_probe_indices
from fleetlearn.learning.pytree import call_model, list_tensors

_NODE_COUNT = 2
# A gradient jumps where rounding moves an input of a ReLU across 0, so it cannot be held as closely as a value.
_GRADIENT_TOLERANCE, _VALUE_TOLERANCE = 1e-2, 1e-3
# Relative changes of the weights, each with the multiple of its effect that is accepted as rounding. The larger one
# moves more inputs across 0 than rounding does.
_PERTURBATIONS = {1e-6: 10, 3e-5: 2}

type Observations = dict[str, Tensor | None]


class Verifier:
    """Both sides compute in full float32, and draw their dropout masks from `SeededMasks`."""

    def __init__(self, context: BackendContext) -> None:
        self.context = replace(context, settings=context.settings.model_copy(update={"precision": "float32"}))
        self._indices = get_probe_indices(context.problem, _NODE_COUNT, context.settings.batch_size)

    def check_backend(self, backend: Backend) -> None:
        """Raise `UnsupportedError` naming the first tensor that differs. `backend` must use `self.context`."""
        actual = self._observe_step(backend, self.create_rows(0))
        for name, expected in self._expected.items():
            value = actual.get(name)
            if value is None or expected is None or value.shape != expected.shape:
                if value is not expected:
                    raise UnsupportedError(f"{name} is missing or has another shape in one of the two backends")
                continue
            tolerance = _GRADIENT_TOLERANCE if name.startswith("the gradient") else _VALUE_TOLERANCE
            error, norm = _compute_distance(value, expected), float(expected.nan_to_num(0, 0, 0).norm())
            if not (error <= tolerance * norm or error <= self._get_rounding_bound(name)):
                raise UnsupportedError(f"{name} differs from plain PyTorch's by {error:.2g}, at a norm of {norm:.2g}")

    def create_rows(self, relative_noise: float, node_count: int = _NODE_COUNT) -> FleetState:
        """Return rows that differ from each other, and in which no weight is 0 and so hides another's gradient."""
        schema, generator = self.context.schema, torch.Generator().manual_seed(0)
        rows = create_state(schema, self.context.settings, node_count, self.context.device)
        for slot in schema.trainable_slots:
            weights = rows.weights[:, slot.start : slot.stop]
            noise = torch.randn(2, node_count, min(weights.shape[1], 4099), generator=generator).to(weights.device)
            offsets, errors = noise.tile(-(-weights.shape[1] // noise.shape[2]))[..., : weights.shape[1]]
            weights += offsets * (0.1 * weights.square().mean().sqrt()).clamp_min(0.002)
            weights *= 1 + relative_noise * errors
        return rows

    def create_job(self, nodes: slice, step_count: int = 1) -> TrainingJob:
        offsets = np.arange(nodes.start, nodes.stop) % _NODE_COUNT
        indices, seeds = np.tile(self._indices[offsets], (step_count, 1, 1)), np.tile(4 * offsets, (step_count, 1))
        return TrainingJob(nodes, indices, seeds, [0.0] * step_count, [0.0] * step_count, [{} for _ in offsets])

    @cached_property
    def _expected(self) -> Observations:
        return self._observe_step(PerNodeBackend(self.context, is_in_place=False), self.create_rows(0))

    @cached_property
    def _perturbed(self) -> dict[float, Observations]:
        return {
            noise: self._observe_step(PerNodeBackend(self.context, is_in_place=False), self.create_rows(noise))
            for noise in _PERTURBATIONS
        }

    def _get_rounding_bound(self, name: str) -> float:
        """Return the difference that rounding explains, from how far the reference's own result moves with it.

        That is all there is to a gradient which should be 0, such as that of a bias before BatchNorm.
        """
        expected, bound = self._expected[name], 0.0
        for noise, factor in _PERTURBATIONS.items():
            if expected is not None and (perturbed := self._perturbed[noise].get(name)) is not None:
                bound = max(bound, factor * _compute_distance(perturbed, expected))
        return bound

    def _observe_step(self, backend: Backend, rows: FleetState) -> Observations:
        schema, results = self.context.schema, []
        is_stacked = isinstance(backend, StackedBackend)
        if isinstance(backend, StackedBackend):
            backend.create_masks = partial(SeededMasks, is_order_free=False)
        with _use_full_precision(self.context.device), preserve_generators():
            for nodes in [slice(0, _NODE_COUNT)] if is_stacked else [slice(n, n + 1) for n in range(_NODE_COUNT)]:
                job = self.create_job(nodes)
                with ExitStack() as contexts:
                    if self.context.traits.uses_torch_generator and not is_stacked:
                        contexts.enter_context(sdpa_kernel(SDPBackend.MATH))
                        contexts.enter_context(_InjectedMasks(SeededMasks(job.seeds[0].tolist())))
                    results.append(backend.compute_gradients(rows[nodes], job, None))
            outputs = self._evaluate_model(backend, rows)
        observations: Observations = {"the loss": torch.cat([result.losses for result in results]).nan_to_num()}
        for index, slot in enumerate(schema.trainable_slots):
            gradients = [result.gradients[index] for result in results]
            present = [gradient for gradient in gradients if gradient is not None]
            observations[f"the gradient of {slot.names[0]}"] = torch.cat(present) if present else None
        observations |= {f"the value of {slot.names[0]}": slot.view(rows.weights) for slot in schema.slots}
        observations |= {f"the value of {name}": tensor.double() for name, tensor in rows.counters.items()}
        return observations | {f"output {index} in evaluation mode": tensor for index, tensor in enumerate(outputs)}

    def _evaluate_model(self, backend: Backend, rows: FleetState) -> list[Tensor]:
        inputs = self.context.loader.load_node(self.create_job(slice(0, 1)), 0).parts[0][0]
        with torch.no_grad(), backend.open_model(0, rows.weights[0], rows.get_counters(0)) as module:
            seed_generators(0, self.context.device)
            outputs = call_model(module, inputs if backend.takes_channels_last else make_contiguous(inputs))
        return [tensor for tensor in list_tensors(outputs) if tensor.is_floating_point()]


class _InjectedMasks(TorchDispatchMode):
    """Replaces only the random draw inside PyTorch's dropout, so that its own operators are the reference."""

    def __init__(self, masks: SeededMasks) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._masks = masks

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Skipping would import the compiler, which takes seconds.

    def __torch_dispatch__(
        self, func: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        if func is torch.ops.aten.bernoulli_.float:
            return args[0].copy_(self._masks.draw_mask(args[0].shape, args[1] if args[1:] else 0.5, 1)[0])
        if func is torch.ops.aten.native_dropout.default and args[2] is not False:
            mask = self._masks.draw_mask(args[0].shape, 1 - args[1], 1 / (1 - args[1]))[0].to(args[0])
            return args[0] * mask, mask != 0
        return func(*args, **(kwargs or {}))


def _compute_distance(actual: Tensor, expected: Tensor) -> float:
    is_same = (actual == expected) | (actual.isnan() & expected.isnan())
    return float((actual - expected).masked_fill(is_same, 0).norm())


@contextmanager
def _use_full_precision(device: str) -> Iterator[None]:
    if device != "cuda":
        yield
        return
    backends: list[Any] = [torch.backends.cuda.matmul, torch.backends.cudnn]
    saved = [backend.allow_tf32 for backend in backends]
    try:
        for backend in backends:
            backend.allow_tf32 = False
        yield
    finally:
        for backend, is_allowed in zip(backends, saved, strict=True):
            backend.allow_tf32 = is_allowed

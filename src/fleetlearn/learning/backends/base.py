"""The backend interface, and the training step that all backends share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn

from fleetlearn.learning.backends.job import BatchLoader, StepBatch, TrainingJob
from fleetlearn.learning.backends.module_factory import ModuleFactory
from fleetlearn.learning.batch import Batch, Objective, StackedState, list_overrides
from fleetlearn.learning.fleet_state import FleetState
from fleetlearn.learning.global_generators import preserve_generators, seed_generators
from fleetlearn.learning.loss import Loss, normalise_weights
from fleetlearn.learning.modules.traits import ModuleTraits
from fleetlearn.learning.optimizer import Gradients, Optimizer, Rate, add_scaled, flatten_gradients
from fleetlearn.learning.problem import Problem
from fleetlearn.learning.schema import Schema
from fleetlearn.learning.settings import TrainingSettings

type Measure = Callable[[Any, Any], tuple[Tensor, ...]]
"""Takes one node's outputs and targets."""


class UnsupportedError(Exception):
    """A backend cannot train this model as the reference does. The message is the reason."""


@dataclass(frozen=True)
class BackendContext:
    problem: Problem
    schema: Schema
    traits: ModuleTraits
    settings: TrainingSettings
    device: str
    loss: Loss
    """With its tensors on `device`."""
    loader: BatchLoader
    modules: ModuleFactory
    group_count: int | None

    def apply_precision(self) -> AbstractContextManager[Any]:
        if self.settings.precision == "float32":
            return nullcontext()
        return torch.autocast(self.device, torch.bfloat16, cache_enabled=False)


class BlockModel(Protocol):
    """The models of a block of nodes, working on their rows of a `FleetState`."""

    def run_forward(self, batch: StepBatch, measure: Measure) -> tuple[Tensor, ...]:
        """Return the results of `measure`, with a leading node dimension."""

    def get_shared_weights(self) -> Tensor:
        """Return `nodes x shared trainable entries`. Gradients that reach it count toward the parameters'."""

    def run_backward(self, loss: Tensor) -> Gradients:
        """Also store in the rows whatever the step has changed in the module's tensors."""


class StepResult(NamedTuple):
    losses: Tensor
    """Each node's, without the method's penalty terms."""
    gradients: Gradients
    shift: Tensor | None


class TrainingStep:
    def __init__(
        self,
        context: BackendContext,
        model: BlockModel,
        state: FleetState,
        objective: Objective | None,
        method_state: Mapping[str, Tensor],
    ) -> None:
        self._context, self._model, self._state = context, model, state
        self._objective, self._overrides, self._method_state = objective, list_overrides(objective), method_state
        self._optimizer = Optimizer(context.schema, context.settings, state)
        self._shared_weights = state.weights[:, context.schema.shared_trainable]

    def compute_gradients(self, batch: StepBatch) -> StepResult:
        with torch.enable_grad():
            if self._objective is not None and self._overrides:
                return self._apply_objective(self._objective, batch)
            (losses,) = self._model.run_forward(batch, self._compute_total)
            return StepResult(losses.detach(), self._model.run_backward(losses.sum()), None)

    def update_weights(self, batch: StepBatch, rate: Rate) -> StepResult:
        result = self.compute_gradients(batch)
        with torch.no_grad():
            self._optimizer.take_step(result.gradients, rate)
            if result.shift is not None:
                add_scaled(self._shared_weights, result.shift, rate, 1)
        return result

    def _apply_objective(self, objective: Objective, step_batch: StepBatch) -> StepResult:
        losses, fractions = self._model.run_forward(step_batch, self._compute_terms)
        weights = self._model.get_shared_weights() if "loss" in self._overrides else self._shared_weights
        batch = Batch(losses, step_batch.groups, fractions, weights, self._method_state, self._context.group_count)
        gradients = self._model.run_backward(objective.loss(batch).sum())
        with torch.no_grad():
            if "correct" in self._overrides:
                schema = self._context.schema
                flat = flatten_gradients(schema, gradients, self._state.weights)
                flat[:, schema.shared_trainable] = objective.correct(flat[:, schema.shared_trainable], batch)
                pairs = zip(schema.trainable_slots, gradients, strict=True)
                gradients = [None if gradient is None else slot.view(flat) for slot, gradient in pairs]
            shift = objective.shift(batch)
            return StepResult(batch.mean(), gradients, None if shift is None else shift.clone())

    def _compute_total(self, outputs: Any, targets: Any) -> tuple[Tensor, ...]:
        return (self._context.loss.compute_total(outputs, targets, self._context.settings.batch_size).float(),)

    def _compute_terms(self, outputs: Any, targets: Any) -> tuple[Tensor, ...]:
        """Return losses and fractions whose weighted sum is the user's loss."""
        loss, batch_size = self._context.loss, self._context.settings.batch_size
        terms = loss.compute_terms(outputs, targets, batch_size)
        return terms.values * batch_size if loss.reduction == "sum" else terms.values, normalise_weights(terms.weights)


class Backend(ABC):
    block_size = 1
    """The most nodes in one job."""
    has_node_modules = False
    """Whether nodes have state outside the `FleetState`, so that each must always run in the same process."""
    takes_channels_last = True
    """Whether the modules of `open_model` accept images in that memory order."""

    def __init__(self, context: BackendContext) -> None:
        self.context = context

    @abstractmethod
    def bind_block(self, state: FleetState, first_node: int) -> AbstractContextManager[BlockModel]:
        """`state` holds the rows of the block that starts at `first_node`."""

    @abstractmethod
    def load_batch(self, job: TrainingJob, step: int) -> StepBatch: ...

    @abstractmethod
    def open_model(
        self, node: int, vector: Tensor, counters: Mapping[str, Tensor]
    ) -> AbstractContextManager[nn.Module]:
        """Lend the node's module in evaluation mode, with these tensors. Nothing that it changes is kept."""

    def get_local_state(self, node: int) -> dict[str, Any]:
        """Return what the node's module holds outside the `FleetState`, where that differs from the initial model."""
        return {}

    def set_local_state(self, node: int, values: dict[str, Any]) -> None:
        """Apply the result of `get_local_state`."""
        return

    def train_block(self, state: FleetState, job: TrainingJob, objective: Objective | None) -> Tensor:
        """Take the job's steps on `state`, and return the sum of each node's losses."""
        with self._open_step(state, job, objective) as step:
            losses = [step.update_weights(self.load_batch(job, n), rate).losses for n, rate in enumerate(job.rates)]
        return torch.stack(losses).sum(0)

    def compute_gradients(self, state: FleetState, job: TrainingJob, objective: Objective | None) -> StepResult:
        """Run the job's first step without its update."""
        with self._open_step(state, job, objective) as step:
            return step.compute_gradients(self.load_batch(job, 0))

    @contextmanager
    def _open_step(self, state: FleetState, job: TrainingJob, objective: Objective | None) -> Iterator[TrainingStep]:
        with ExitStack() as contexts:
            if list_overrides(objective):  # It may draw random numbers, which must not depend on the worker.
                contexts.enter_context(preserve_generators())
                seed_generators(int(job.seeds[0, 0]), self.context.device)
            model = contexts.enter_context(self.bind_block(state, job.nodes.start))
            yield TrainingStep(self.context, model, state, objective, StackedState(job.method_states, state.weights))

    def finish_jobs(self) -> None:
        """Order the jobs given so far before any later work on the device."""
        return

"""The fleet's models: their state, the backend that runs them, and the worker processes that share the work."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from fleetlearn.learning.backends.base import Backend, BackendContext
from fleetlearn.learning.backends.cuda_graphs import CudaGraphBackend
from fleetlearn.learning.backends.job import BatchLoader, DeviceStore
from fleetlearn.learning.backends.module_factory import ModuleFactory
from fleetlearn.learning.backends.selection import REFERENCE, BackendPlan, estimate_step_bytes, select_backend
from fleetlearn.learning.batch import has_plain_attributes
from fleetlearn.learning.device import chosen_device, use_deterministic_kernels
from fleetlearn.learning.fleet_state import create_state
from fleetlearn.learning.learner import Learner
from fleetlearn.learning.modules.traits import inspect_module
from fleetlearn.learning.problem import Problem
from fleetlearn.learning.pytree import map_tensors
from fleetlearn.learning.schema import Schema
from fleetlearn.learning.settings import TrainingSettings
from fleetlearn.learning.worker_pool import Task
from fleetlearn.learning.workers import Workers

# What the interpreter and the dispatcher cost in one step, as the bytes that a core moves in that time.
_STEP_OVERHEAD_BYTES = 200_000
_COLUMNS_PER_TASK, _MIN_PARALLEL_ENTRIES = 16_384, 1_000_000


class FleetModels:
    """The workers are forked here, before any backward pass. The backend is selected when it is first needed."""

    uses_graphs = True
    """Whether whole steps go through `Backend.train_block`, which CUDA graphs speed up."""

    def __init__(
        self,
        problem: Problem,
        learners: list[Learner],
        settings: TrainingSettings,
        duration_s: float,
        workers: Workers,
        probe_problem: Problem | None = None,
    ) -> None:
        """If the stores of `problem` are filled later, `probe_problem` has samples on which to try the model."""
        self.problem, self.learners, self.settings = problem, learners, settings
        self.device = device = chosen_device(settings.device)
        if device == "cuda":
            workers.cleanup.enter_context(use_deterministic_kernels())
        traits = inspect_module(probe_problem or problem, settings.batch_size, device)
        self.schema = Schema(problem.model, problem.private, traits.statistics, traits.counters)
        is_constant = probe_problem is None
        self.train_store, self.test_store = (
            DeviceStore(store, device, is_constant) for store in (problem.train, problem.test)
        )
        self.context = BackendContext(
            problem,
            self.schema,
            traits,
            settings,
            device,
            problem.criterion.to_device(device),
            BatchLoader(self.train_store, problem.is_plain, [learner.distort for learner in learners]),
            ModuleFactory(problem.model, self.schema, traits, device),
            int(problem.train.groups.max(initial=0)) + 1 if is_constant else None,
        )
        probe_store = DeviceStore(probe_problem.train, device) if probe_problem else self.train_store
        self._probe_context = replace(
            self.context, problem=probe_problem or problem, loader=BatchLoader(probe_store, problem.is_plain)
        )
        step_count = duration_s * sum(learner.steps_per_second for learner in learners)
        is_parallel = device == "cpu" and settings.backend != REFERENCE
        is_parallel &= all(has_plain_attributes(learner.objective) for learner in learners)
        work_bytes = step_count * (estimate_step_bytes(self.context) + _STEP_OVERHEAD_BYTES)
        self.pool = workers.create_pool(self, len(learners) if is_parallel else 1, work_bytes)
        self.state = create_state(self.schema, settings, len(learners), device, self.pool.worker_count > 1)
        self.weights = self.state.weights
        self._exported: dict[int, dict[str, Any]] = {}
        self.pool.start()

    @cached_property
    def plan(self) -> BackendPlan:
        plan = select_backend(self._probe_context, len(self.learners), self.uses_graphs)
        self.pool.run_tasks([Task(_set_plan, (plan,), worker) for worker in range(1, self.pool.worker_count)])
        return plan

    @cached_property
    def backend(self) -> Backend:
        return self.plan.create_backend(self.context)

    def describe_backend(self) -> str:
        """Return the `backend` field of a result."""
        rejected = dict(self.plan.rejected)
        if isinstance(self.backend, CudaGraphBackend) and self.backend.failure:
            rejected["graphs for some steps"] = self.backend.failure
        reasons = "; ".join(f"rejected {name}: {reason.rstrip('.')}" for name, reason in rejected.items())
        return self.plan.name + f" on {self.device}" * (self.device != "cpu") + f" ({reasons})" * bool(reasons)

    def create_task(self, function: Callable[..., Any], node: int, *arguments: Any, cost: float = 1) -> Task:
        """Return a task that calls `function(self, node, *arguments)` in a process that has the node's module."""
        return Task(function, (node, *arguments), node if self.backend.has_node_modules else None, cost)

    def get_local_states(self, nodes: Sequence[int]) -> list[dict[str, Any]]:
        """Return, by name, each node's counters and whatever else its module has changed outside the vector."""
        changes: list[dict[str, Any]] = [{} for _ in nodes]
        if self.backend.has_node_modules:
            changes = self.pool.run_tasks([self.create_task(_get_local_state, node) for node in nodes])
        return [self.state.get_counters(node) | values for node, values in zip(nodes, changes, strict=True)]

    def set_local_states(self, states: Sequence[dict[str, Any]]) -> None:
        """Apply the result of `get_local_states` for every node."""
        tasks = []
        for node, values in enumerate(states):
            for name, counter in self.state.get_counters(node).items():
                counter.copy_(values.get(name, counter))
            if self.backend.has_node_modules:
                changes = {name: value for name, value in values.items() if name not in self.state.counters}
                tasks.append(self.create_task(_set_local_state, node, changes))
        self.pool.run_tasks(tasks)

    def are_models_equal(self, nodes: Sequence[int]) -> bool:
        """Return True if the nodes' models give the same outputs in evaluation mode."""
        tensors = [self.weights]
        tensors += [rows for name, rows in self.state.counters.items() if not name.endswith("num_batches_tracked")]
        if not all(torch.equal(rows[nodes[0]], rows[node]) for rows in tensors for node in nodes[1:]):
            return False
        if self.context.traits.has_python_state:
            return len(nodes) == 1 or not any(learner.steps_taken for learner in self.learners)
        return all(values.keys() <= self.state.counters.keys() for values in self.get_local_states(nodes))

    def compute_mean(self, nodes: Sequence[int], fractions: Tensor) -> Tensor:
        """Return the mean of the nodes' shared weights. `fractions` has one entry for each, and sums to 1."""
        width = _COLUMNS_PER_TASK if self.device == "cpu" else self.schema.shared_size
        rows, affinity = _select_rows(nodes), self._get_affinity(len(nodes))
        starts = range(0, self.schema.shared_size, width)
        tasks = [Task(_compute_mean, (rows, fractions, slice(start, start + width)), affinity) for start in starts]
        return torch.cat(self.pool.run_tasks(tasks))

    def set_shared_weights(self, nodes: Sequence[int], vector: Tensor) -> None:
        affinity = self._get_affinity(len(nodes))
        size = math.ceil(len(nodes) / (self.pool.worker_count if affinity is None else 1))
        parts = [_select_rows(nodes[start : start + size]) for start in range(0, len(nodes), size)]
        self.pool.run_tasks([Task(_set_shared_weights, (rows, vector), affinity) for rows in parts])

    def get_state_dict(self, node: int) -> dict[str, Any]:
        """Return the node's `state_dict` on the CPU. Entries that are in `schema.get_constants()` are not copies."""
        if node not in self._exported:
            return self._get_tensors(node) | self._export_changes([node])[0]
        return self._get_tensors(node) | self._exported[node]

    def stop_workers(self) -> None:
        """Keep what `get_state_dict` needs from the workers. Training cannot continue afterwards."""
        if self.pool.worker_count > 1:
            self._exported = dict(enumerate(self._export_changes(range(len(self.learners)))))
        self.pool.close()

    def _get_tensors(self, node: int) -> dict[str, Any]:
        return self.schema.state_dict(self.weights[node], self.state.get_counters(node))

    def _export_changes(self, nodes: Sequence[int]) -> list[dict[str, Any]]:
        if not (self.backend.has_node_modules or self.schema.has_derived_entries):
            return [{} for _ in nodes]
        return self.pool.run_tasks([self.create_task(_export_changes, node) for node in nodes])

    def _get_affinity(self, node_count: int) -> int | None:
        return None if node_count * self.schema.shared_size >= _MIN_PARALLEL_ENTRIES else 0


@dataclass(frozen=True)
class ModelWork[Result]:
    """A call of `function(models, node, *arguments)`, which may run here or as a worker's task."""

    models: FleetModels
    function: Callable[..., Result]
    node: int
    arguments: tuple[Any, ...]
    cost: float = 50
    """In samples evaluated."""

    def __call__(self) -> Result:
        return self.function(self.models, self.node, *self.arguments)

    def create_task(self) -> Task:
        return self.models.create_task(self.function, self.node, *self.arguments, cost=self.cost)


def _select_rows(nodes: Sequence[int]) -> slice | Tensor:
    """`nodes` must be sorted. A slice selects them without a copy."""
    return slice(nodes[0], nodes[-1] + 1) if nodes[-1] - nodes[0] + 1 == len(nodes) else torch.tensor(nodes)


def _set_plan(models: FleetModels, plan: BackendPlan) -> None:
    models.plan = plan


def _get_local_state(models: FleetModels, node: int) -> dict[str, Any]:
    return models.backend.get_local_state(node)


def _set_local_state(models: FleetModels, node: int, values: dict[str, Any]) -> None:
    models.backend.set_local_state(node, values)


def _compute_mean(models: FleetModels, rows: slice | Tensor, fractions: Tensor, columns: slice) -> Tensor:
    return fractions.to(models.device) @ models.weights[:, models.schema.shared][:, columns][rows]


def _set_shared_weights(models: FleetModels, rows: slice | Tensor, vector: Tensor) -> None:
    models.weights[rows, models.schema.shared] = vector


def _export_changes(models: FleetModels, node: int) -> dict[str, Any]:
    """Return the entries of the node's `state_dict` that neither its row nor the constants give."""
    changed_names = models.backend.get_local_state(node).keys()
    if not (changed_names or models.schema.has_derived_entries):
        return {}
    known = models.schema.get_tensor_names() - changed_names
    with models.backend.open_model(node, models.weights[node], models.state.get_counters(node)) as module:
        entries = {name: value for name, value in module.state_dict().items() if name not in known}
        return dict(map_tensors(lambda tensor: tensor.detach().cpu().clone(), entries))

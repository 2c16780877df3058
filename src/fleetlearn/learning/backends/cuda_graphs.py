"""Another backend's step as a CUDA graph, so that Python and kernel launches cost nothing.

A lane is a stream with its own copy of a block's rows. A job copies its rows in, replays the lane's graph for each
step, and copies them out. Lanes run concurrently, which fills the GPU where a model cannot be stacked.
"""

import gc
import itertools
import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from fleetlearn.learning.backends.base import Backend, BlockModel, StepResult, TrainingStep, UnsupportedError
from fleetlearn.learning.backends.job import StepBatch, TrainingJob
from fleetlearn.learning.backends.per_node import PerNodeBackend
from fleetlearn.learning.backends.stacked import StackedBackend, check_repeatable
from fleetlearn.learning.batch import Objective, StackedState, get_attributes, has_plain_attributes, list_overrides
from fleetlearn.learning.fleet_state import FleetState
from fleetlearn.learning.global_generators import (
    get_python_state,
    get_torch_state,
    preserve_generators,
    seed_generators,
)
from fleetlearn.learning.pytree import get_signature, iterate_leaves, list_tensors, map_tensors

_MAX_GRAPHS_PER_LANE = 64
# Each graph keeps the memory of its activations, and evaluation needs some too.
_MIN_FREE_MEMORY_FRACTION = 0.25
_TOLERANCE = 0.01


class CudaGraphBackend(Backend):
    def __init__(self, create_backend: Callable[[], PerNodeBackend | StackedBackend], lane_count: int) -> None:
        self._eager = create_backend()
        super().__init__(self._eager.context)
        check_repeatable(self.context)
        self.block_size, self.takes_channels_last = self._eager.block_size, self._eager.takes_channels_last
        self.failure: str | None = None
        """Why some steps ran without a graph."""
        self._lanes = [_Lane(create_backend()) for _ in range(lane_count)]
        self._next_lane: Iterator[_Lane] = itertools.cycle(self._lanes)
        self._busy_lanes: set[_Lane] = set()

    def bind_block(self, state: FleetState, first_node: int) -> AbstractContextManager[BlockModel]:
        return self._eager.bind_block(state, 0)

    def load_batch(self, job: TrainingJob, step: int) -> StepBatch:
        return self._eager.load_batch(job, step)

    def open_model(
        self, node: int, vector: Tensor, counters: Mapping[str, Tensor]
    ) -> AbstractContextManager[nn.Module]:
        return self._eager.open_model(0, vector, counters)

    def train_block(self, state: FleetState, job: TrainingJob, objective: Objective | None) -> Tensor:
        lane, totals = next(self._next_lane), state.weights.new_zeros(len(state))
        lane.stream.wait_stream(torch.cuda.current_stream())
        self._busy_lanes.add(lane)
        with torch.cuda.stream(lane.stream), preserve_generators():
            lane.train_block(state, job, objective, totals)
        if lane.uses_generator:  # Concurrent graphs would race for the one generator's seed and offset.
            self._next_lane = itertools.repeat(lane)
        self.failure = self.failure or lane.failure
        return totals

    def finish_jobs(self) -> None:
        while self._busy_lanes:
            torch.cuda.current_stream().wait_stream(self._busy_lanes.pop().stream)


class _Lane:
    def __init__(self, backend: PerNodeBackend | StackedBackend) -> None:
        backend.is_seeded = False
        self.backend, self.stream = backend, torch.cuda.Stream()
        self.failure: str | None = None
        self.uses_generator = False
        self._rows: dict[int, FleetState] = {}
        self._graphs: dict[Hashable, _StepGraph | None] = {}

    def train_block(self, state: FleetState, job: TrainingJob, objective: Objective | None, totals: Tensor) -> None:
        """Blocks are padded to a power of two, so that few graphs serve all sizes."""
        context, node_count = self.backend.context, len(state)
        size = min(self.backend.block_size, 1 << (node_count - 1).bit_length())
        if size not in self._rows:
            self._rows[size] = state.map_tensors(
                lambda rows: rows[:1].expand(size, *rows.shape[1:]).contiguous().clone()
            )
        rows, job = self._rows[size], _pad_job(job, size)
        torch._foreach_copy_(rows[:node_count].list_tensors(), state.list_tensors())
        method_state = StackedState(job.method_states, rows.weights)
        objective_key, loaded_graph = _get_objective_key(objective, job), None
        for step, rate in enumerate(job.rates):
            batch = self.backend.load_batch(job, step)
            graph = self._get_graph((size, objective_key, get_signature(batch.parts)), rows, batch, objective, job)
            if graph is None or self.uses_generator:
                seed_generators(batch.seeds[0], context.device)
            if graph is None:
                with self.backend.bind_block(rows, 0) as model:
                    losses = (
                        TrainingStep(context, model, rows, objective, method_state).update_weights(batch, rate).losses
                    )
            else:
                if graph is not loaded_graph:
                    (loaded_graph := graph).load_method_state(method_state)
                losses = graph.replay_step(batch, rate)
            totals += losses[:node_count]
        torch._foreach_copy_(state.list_tensors(), rows[:node_count].list_tensors())

    def _get_graph(
        self, key: Hashable, rows: FleetState, batch: StepBatch, objective: Objective | None, job: TrainingJob
    ) -> _StepGraph | None:
        if key not in self._graphs:
            if len(batch.parts) > 1 or len(self._graphs) >= _MAX_GRAPHS_PER_LANE or _is_memory_scarce():
                self.failure = "the batches or the method take too many forms to keep a graph of each"
                return None
            try:
                method_state = StackedState(job.method_states, rows.weights)
                self._graphs[key] = _StepGraph(self, rows, batch, objective, method_state)
            except (RuntimeError, UnsupportedError) as error:
                self._graphs[key], self.failure = None, str(error).strip().splitlines()[0]
        return self._graphs[key]


class _StepGraph:
    """One step on `rows`. Its replay is checked against the same step in eager mode, and `rows` is left unchanged."""

    def __init__(
        self, lane: _Lane, rows: FleetState, batch: StepBatch, objective: Objective | None, method_state: StackedState
    ) -> None:
        if not has_plain_attributes(objective):
            raise UnsupportedError("the method keeps objects in its attributes, whose changes a graph would miss")
        self._attributes = get_attributes(objective)  # The graph reads their memory, and its key has their ids.
        self._batch, self._method_state = map_tensors(Tensor.clone, batch), method_state
        self._rate, self._graph = rows.weights.new_zeros(()), torch.cuda.CUDAGraph()
        backup, generator_state = rows.map_tensors(Tensor.clone), torch.cuda.get_rng_state()

        def reset_inputs() -> None:
            torch._foreach_copy_(rows.list_tensors(), backup.list_tensors())
            torch.cuda.set_rng_state(generator_state)
            self._load_batch(batch)

        try:
            with lane.backend.bind_block(rows, 0) as model:
                step = TrainingStep(lane.backend.context, model, rows, objective, method_state)
                step.update_weights(self._batch, self._rate)  # Libraries and `method_state` load what they need.
                reset_inputs()
                with _forbid_synchronisation(), _forbid_host_draws():
                    expected = step.update_weights(self._batch, self._rate)
                lane.uses_generator |= not torch.equal(generator_state, torch.cuda.get_rng_state())
                reset_inputs()
                with _capture_graph(self._graph):
                    self._result = step.update_weights(self._batch, self._rate)
            self._graph.replay()
            _check_replay(self._result, expected)
        finally:
            reset_inputs()

    def load_method_state(self, method_state: Mapping[str, Tensor]) -> None:
        for name, tensor in self._method_state.stacked.items():
            tensor.copy_(method_state[name])

    def replay_step(self, batch: StepBatch, rate: float) -> Tensor:
        self._load_batch(batch)
        self._rate.fill_(rate)
        self._graph.replay()
        return self._result.losses

    def _load_batch(self, batch: StepBatch) -> None:
        for target, source in zip(list_tensors(self._batch[:2]), list_tensors(batch[:2]), strict=True):
            target.copy_(source)


def _pad_job(job: TrainingJob, size: int) -> TrainingJob:
    """Repeat the last node until the job has `size` nodes."""
    offsets = [min(offset, len(job.method_states) - 1) for offset in range(size)]
    states = [job.method_states[offset] for offset in offsets]
    return TrainingJob(job.nodes, job.sample_indices[:, offsets], job.seeds[:, offsets], job.rates, job.times_s, states)


def _get_objective_key(objective: Objective | None, job: TrainingJob) -> Hashable:
    """Return a key that changes with whatever a graph of the objective would fix at capture."""
    if not list_overrides(objective):
        return None
    attributes = [_get_value_key(leaf) for leaf in iterate_leaves(get_attributes(objective))]
    forms = [
        (name, type(value), getattr(value, "shape", None), getattr(value, "dtype", None))
        for state in job.method_states
        for name, value in state.items()
    ]
    return id(objective), has_plain_attributes(objective), tuple(attributes), frozenset(forms)


def _get_value_key(value: Any) -> Hashable:
    if isinstance(value, Tensor):
        return id(value), value._version
    return value.tobytes() if isinstance(value, np.ndarray) else repr(value)


def _is_memory_scarce() -> bool:
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    return free_bytes < _MIN_FREE_MEMORY_FRACTION * total_bytes


def _check_replay(actual: StepResult, expected: StepResult) -> None:
    pairs = list(zip(list_tensors(actual), list_tensors(expected), strict=True))
    errors = torch.stack([(left - right).norm() for left, right in pairs])
    norms = torch.stack([right.norm() for _, right in pairs])
    if (errors > _TOLERANCE * norms + _TOLERANCE**2 * norms.max()).any():
        raise UnsupportedError("a replay of the graph gave other gradients than the same step in eager mode")


@contextmanager
def _capture_graph(graph: torch.cuda.CUDAGraph) -> Iterator[None]:
    """`torch.cuda.graph` would also wait for the other lanes, and empty the allocator's cache."""
    with ExitStack() as cleanup:
        if gc.isenabled():  # Collecting an earlier graph would invalidate the capture.
            gc.disable()
            cleanup.callback(gc.enable)
        graph.capture_begin()
        cleanup.callback(graph.capture_end)
        yield


@contextmanager
def _forbid_host_draws() -> Iterator[None]:
    """Raise if the step draws from a generator on the host. A graph would repeat the first draw."""
    states = get_torch_state("cpu"), get_python_state()
    yield
    if states != (get_torch_state("cpu"), get_python_state()):
        raise UnsupportedError("the step draws random numbers on the CPU")


@contextmanager
def _forbid_synchronisation() -> Iterator[Any]:
    """Raise where a step reads a tensor's value on the host. A capture that fails on that cannot be undone."""
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    except RuntimeError as error:
        if "synchronizing" not in str(error):
            raise
        raise UnsupportedError("the step reads a tensor's value in Python, or copies one from the host") from error
    finally:
        torch.cuda.set_sync_debug_mode("default")

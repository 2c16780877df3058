"""Choosing the fastest backend that agrees with the reference.

The choice follows from the model, the batch size and the fleet's size, and never from timings or the number of cores.
"""

import math
import warnings
from dataclasses import dataclass, field
from functools import partial

import torch

from fleetlearn.errors import InputError
from fleetlearn.learning.backends.base import Backend, BackendContext, UnsupportedError
from fleetlearn.learning.backends.cuda_graphs import CudaGraphBackend
from fleetlearn.learning.backends.per_node import PerNodeBackend
from fleetlearn.learning.backends.stacked import StackedBackend
from fleetlearn.learning.backends.verification import Verifier
from fleetlearn.learning.global_generators import preserve_generators

REFERENCE, PER_NODE, CHANNELS_LAST, STACKED = "reference", "per-node", "channels-last", "stacked"
GRAPH_SUFFIX = "-graph"

# On a CPU, a block's activations and weights should stay in cache, and a fleet should have blocks for several cores.
_CPU_BLOCK_BYTES, _MAX_CPU_BLOCK_SIZE, _MIN_CPU_BLOCK_COUNT = 32_000_000, 32, 4
_GPU_BLOCK_BYTES, _MAX_LANE_COUNT = 4_000_000_000, 8
# A node whose step is larger than this fills a GPU well enough with its own kernels.
_MAX_GPU_STACKED_NODE_BYTES = 64_000_000
# With this much of the activations in dropout, the stacked backend's masks pay even for blocks of one node.
_MIN_DROPOUT_FRACTION = 0.05
_MAX_REASON_LENGTH = 200


@dataclass(frozen=True)
class BackendPlan:
    name: str
    block_size: int = 1
    lane_count: int = 1
    rejected: dict[str, str] = field(default_factory=dict)
    """The reason for each faster backend."""

    def create_backend(self, context: BackendContext) -> Backend:
        create = partial(_create_eager_backend, self.name.removesuffix(GRAPH_SUFFIX), context, self.block_size)
        return CudaGraphBackend(create, self.lane_count) if self.name.endswith(GRAPH_SUFFIX) else create()


def estimate_step_bytes(context: BackendContext) -> int:
    """Return the size of one node's activations, weights and gradients."""
    return context.traits.activation_bytes * context.settings.batch_size + 8 * context.schema.size


def select_backend(context: BackendContext, node_count: int, uses_graphs: bool) -> BackendPlan:
    if context.settings.backend == REFERENCE:
        return BackendPlan(REFERENCE)
    node_bytes = estimate_step_bytes(context)
    block_size = _get_block_size(context.device, node_bytes, node_count)
    lane_count = max(1, min(_MAX_LANE_COUNT, node_count, 4 * _GPU_BLOCK_BYTES // node_bytes))
    verifier, rejected = Verifier(context), dict[str, str]()
    for name in (STACKED, CHANNELS_LAST, PER_NODE):
        plan = BackendPlan(name, block_size if name == STACKED else 1, 1 if name == STACKED else lane_count, rejected)
        reason = _find_slowness(context, node_bytes, block_size) if name == STACKED else None
        if name == PER_NODE or not (reason := reason or _find_failure(partial(_check_plan, plan, verifier, context))):
            break
        rejected[name] = reason
    if context.device != "cuda" or not uses_graphs:
        return plan
    graph_plan = BackendPlan(plan.name + GRAPH_SUFFIX, plan.block_size, plan.lane_count, rejected)
    if reason := _find_failure(partial(_check_graph, graph_plan, verifier, context)):
        rejected[graph_plan.name] = reason
        return plan
    return graph_plan


def _create_eager_backend(name: str, context: BackendContext, block_size: int) -> PerNodeBackend | StackedBackend:
    return StackedBackend(context, block_size) if name == STACKED else PerNodeBackend(context, name == CHANNELS_LAST)


def _find_slowness(context: BackendContext, node_bytes: int, block_size: int) -> str | None:
    """Return why stacking would be slower than each node's own kernels, if it would."""
    traits = context.traits
    if context.device == "cpu":
        is_slower = block_size == 1 and traits.dropout_bytes < _MIN_DROPOUT_FRACTION * traits.activation_bytes
    else:
        is_slower = node_bytes > _MAX_GPU_STACKED_NODE_BYTES
    return (
        f"it is slower for blocks of {block_size} with {node_bytes / 1e6:,.1f} MB in a node's step"
        if is_slower
        else None
    )


def _get_block_size(device: str, node_bytes: int, node_count: int) -> int:
    if device != "cpu":
        return math.ceil(node_count / math.ceil(node_count / max(1, _GPU_BLOCK_BYTES // node_bytes)))
    max_size = max(1, min(_MAX_CPU_BLOCK_SIZE, _CPU_BLOCK_BYTES // node_bytes))
    block_count = math.ceil(node_count / max_size / _MIN_CPU_BLOCK_COUNT)
    return max(math.ceil(node_count / (block_count * _MIN_CPU_BLOCK_COUNT)), min(2, max_size, node_count))


def _check_plan(plan: BackendPlan, verifier: Verifier, context: BackendContext) -> None:
    verifier.check_backend(plan.create_backend(verifier.context))
    if context.settings.precision != "float32":  # Some operators reject the mixed types that autocast gives them.
        plan.create_backend(context).compute_gradients(
            verifier.create_rows(0, 1), verifier.create_job(slice(0, 1)), None
        )


def _check_graph(plan: BackendPlan, verifier: Verifier, context: BackendContext) -> None:
    backend = BackendPlan(plan.name).create_backend(context)
    assert isinstance(backend, CudaGraphBackend)
    backend.train_block(verifier.create_rows(0, 1), verifier.create_job(slice(0, 1)), None)
    torch.cuda.synchronize()
    if backend.failure:
        raise UnsupportedError(backend.failure)


def _find_failure(check: partial[None]) -> str | None:
    """Return why `check` raised. Any exception counts, since the module was not written for the backend."""
    try:
        with warnings.catch_warnings(), preserve_generators():
            warnings.simplefilter("ignore")
            check()
    except InputError:
        raise
    except Exception as error:
        message = " ".join(str(error).split()).partition(". ")[0]
        reason = message if isinstance(error, UnsupportedError) else f"{type(error).__name__}: {message}"
        return reason if len(reason) <= _MAX_REASON_LENGTH else reason[: _MAX_REASON_LENGTH - 3] + "..."
    return None

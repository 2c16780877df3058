"""A model's losses, scores and features. These are worker tasks, and change nothing in the node."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from fleetlearn.arrays import Array
from fleetlearn.learning import fdbd
from fleetlearn.learning.backends.job import DeviceStore
from fleetlearn.learning.concatenation import concatenate_batches
from fleetlearn.learning.fleet_models import FleetModels
from fleetlearn.learning.global_generators import preserve_generators, seed_generators
from fleetlearn.learning.loss import LossTerms, normalise_weights, use_loss_mode
from fleetlearn.learning.memory_order import make_contiguous
from fleetlearn.learning.metrics import DatasetMetric, as_metric, sum_terms
from fleetlearn.learning.problem import ModelBatch
from fleetlearn.learning.pytree import call_model, move_tensors

_CPU_CHUNK_BYTES, _GPU_CHUNK_BYTES = 8_000_000, 2_000_000_000
# A loss that returns one number may depend on the batch's size, so the curve and the final score use the same.
_MAX_REDUCED_CHUNK_SIZE = 256


def count_scores(models: FleetModels, node: int, indices: Array) -> list[Tensor]:
    """Return the counts on these test samples of the loss and of each metric, or the value of a `DatasetMetric`."""
    metrics = [each if isinstance(each, DatasetMetric) else as_metric(each) for each in models.problem.metrics.values()]
    needs_outputs, chunks, predictions = any(isinstance(each, DatasetMetric) for each in metrics), [], []
    with _open_model(models, node, models.weights[node]) as module:
        for chunk in _split_indices(models, indices):
            inputs, targets = _fetch_batch(models, models.test_store, chunk)
            outputs = _predict(models, module, inputs)
            counts = [sum_terms(_compute_terms(models, module, models.test_store, chunk, (outputs, targets)))]
            counts += [each.count(outputs, targets) for each in metrics if not isinstance(each, DatasetMetric)]
            chunks.append([count.double() for count in counts])
            predictions += [move_tensors((outputs, targets), "cpu")] if needs_outputs else []
        totals = [torch.stack(counts).sum(0).cpu() for counts in zip(*chunks, strict=True)]
        for index, metric in enumerate(metrics, 1):
            if isinstance(metric, DatasetMetric):
                joined = concatenate_batches(predictions, metric.sample_axes)
                totals.insert(index, torch.tensor(float(metric.compute(*joined)), dtype=torch.float64))
    return totals


def compute_losses(models: FleetModels, node: int, vector: Tensor, indices: Array) -> Tensor:
    """Return `2 x samples`: the loss of the model `vector` on each of these training samples, and its weight."""
    results = [vector.new_empty(2, 0)]
    with _open_model(models, node, vector) as module:
        for chunk in _split_indices(models, indices):
            terms = _compute_terms(models, module, models.train_store, chunk)
            if not terms.is_per_sample:
                # Each sample alone gives the differences between them, and the batch gives their mean.
                alone = [_compute_terms(models, module, models.train_store, sample) for sample in chunk[:, None]]
                values = torch.cat([each.values for each in alone])
                mean = (values.nan_to_num(0) * normalise_weights(terms.weights * values.isfinite())).sum()
                terms = terms._replace(values=terms.values + (values - mean).nan_to_num(0))
            results.append(torch.stack(terms[:2]))
    return torch.cat(results, 1).cpu()


def compute_features(models: FleetModels, node: int, vector: Tensor, indices: Array) -> fdbd.Features:
    with _open_model(models, node, vector) as module:
        batches = (_fetch_batch(models, models.train_store, chunk)[0] for chunk in _split_indices(models, indices))
        return fdbd.Features(*(tensor.cpu() for tensor in fdbd.features(module, batches)))


@contextmanager
def _open_model(models: FleetModels, node: int, vector: Tensor) -> Iterator[nn.Module]:
    is_random = models.context.traits.is_random_in_evaluation or models.backend.has_node_modules
    with (
        torch.no_grad(),
        preserve_generators() if is_random else nullcontext(),
        models.backend.open_model(node, vector, models.state.get_counters(node)) as module,
    ):
        if is_random:
            seed_generators(0, models.device)
        yield module


def _fetch_batch(models: FleetModels, store: DeviceStore, indices: Array) -> ModelBatch:
    inputs, targets = store.fetch_batch(indices)
    return inputs if models.backend.takes_channels_last else make_contiguous(inputs), targets


def _predict(models: FleetModels, module: nn.Module, inputs: tuple[Any, ...]) -> Any:
    remove_targets = models.context.loss.remove_targets
    return call_model(module, remove_targets(inputs) if remove_targets else inputs)


def _compute_terms(
    models: FleetModels,
    module: nn.Module,
    store: DeviceStore,
    indices: Array,
    prediction: tuple[Any, Any] | None = None,
) -> LossTerms:
    """`prediction` holds the outputs in evaluation mode and the targets, if they are known."""
    loss = models.context.loss
    if prediction is None or loss.needs_training_mode or loss.remove_targets:
        inputs, targets = _fetch_batch(models, store, indices)
        with use_loss_mode(module) if loss.needs_training_mode else nullcontext():
            prediction = call_model(module, inputs), targets
    return loss.compute_terms(*prediction, len(indices))


def _split_indices(models: FleetModels, indices: Array) -> list[Array]:
    """Split into even chunks whose activations stay in cache."""
    chunk_bytes = _CPU_CHUNK_BYTES if models.device == "cpu" else _GPU_CHUNK_BYTES
    count = max(1, math.ceil(len(indices) * models.context.traits.activation_bytes / chunk_bytes))
    size = max(1, math.ceil(len(indices) / count))
    size = size if models.context.loss.is_per_sample else min(size, _MAX_REDUCED_CHUNK_SIZE)
    return [indices[start : start + size] for start in range(0, len(indices), size)]

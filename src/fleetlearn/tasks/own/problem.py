"""A user's `Task` as a `Problem`. It is tried on training samples, with a disposable copy of the model."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import nn

from fleetlearn.errors import InputError
from fleetlearn.learning.loss import Loss, use_loss_mode
from fleetlearn.learning.problem import ModelBatch, Problem
from fleetlearn.learning.pytree import call_model, iterate_leaves, list_tensors
from fleetlearn.tasks.own import losses, scores
from fleetlearn.tasks.own.batch_format import BatchFormat
from fleetlearn.tasks.own.bound_functions import LOSS_NAME, bind_functions, is_stateful
from fleetlearn.tasks.own.description import Task
from fleetlearn.tasks.own.store import DatasetStore
from fleetlearn.tasks.user_models import copy_for_evaluation, copy_user_model, initialise_lazy_layers

MODEL_LOSS = "model"
# A prime, so that no other dimension of a loss's values is likely to be taken for the samples.
_SAMPLE_COUNT = 13
_RESERVED_NAMES = {
    *("loss", "time_s", "bytes_sent", "models_received", "energy_j", "training_loss", "disagreement", "wall_s"),
    *("node", "nodes", "name", "group", "steps", "own_samples", "final_samples", "models_sent", "samples_shared"),
    *("method", "seed", "seeds", "ideal", "best", "target", "difference", "worst_tenth", "out", "chats", "resumed"),
}


def create_problem(task: Task, private: Sequence[str] = ()) -> Problem:
    """The model and the data are converted to float32, unless the model works only in its own types."""
    for name in task.metrics:
        if not isinstance(name, str) or name in _RESERVED_NAMES:
            raise InputError(f"task.name: a metric cannot be called {name}. Rename it.")
    if isinstance(task.loss, str) and task.loss != MODEL_LOSS:
        raise InputError(f'task.name: loss is "{task.loss}". Give a function, or "{MODEL_LOSS}" for the model\'s own.')
    batch_format = BatchFormat.from_model(task.model, passes_targets=task.loss == MODEL_LOSS)
    train = DatasetStore(task.train, task.collate, task.augment, batch_format)
    test = DatasetStore(task.test, task.collate, None, batch_format)
    formats = [batch_format, *filter(None, [batch_format.get_fallback(train.collate_first_sample())])]
    if any(tensor.dtype not in (torch.float32, torch.int64) for tensor in task.model.parameters()):
        formats += [replace(candidate, is_float32=False) for candidate in formats]
    errors = []
    for candidate in formats:
        try:
            return _create_problem(task, private, candidate, train.with_format(candidate), test.with_format(candidate))
        except Exception as error:
            errors.append(error)
    # A tensor's layer rejects a dict with a TypeError, which says less than the error on the dict's entry.
    is_dict_rejected = isinstance(errors[0], TypeError | AttributeError) and formats[-1].unpacks_dict
    raise errors[1 if is_dict_rejected else 0]


def _create_problem(
    user_task: Task,
    private: Sequence[str],
    batch_format: BatchFormat,
    train: DatasetStore,
    test: DatasetStore,
    is_loss_stateful: bool = False,
) -> Problem:
    indices = np.linspace(0, len(train) - 1, _SAMPLE_COUNT).astype(int)
    task, bound_functions = bind_functions(user_task, is_loss_stateful)
    model = copy_user_model(task.model, batch_format.is_float32, bound_functions)
    initialise_lazy_layers(model, train.batch(indices)[0])
    with torch.no_grad():
        probe, (inputs, targets) = copy_for_evaluation(model), train.batch(indices)
        outputs, is_dict = call_model(probe, inputs), isinstance(train.collate_first_sample(), Mapping)
        if LOSS_NAME not in bound_functions and callable(task.loss) and is_stateful(task.loss, outputs, targets):
            return _create_problem(user_task, private, batch_format, train, test, is_loss_stateful=True)
        function = _choose_loss_function(task, probe, (inputs, targets), outputs, is_dict)
        loss = _create_loss(function, probe, (inputs, targets), outputs)
        if function is losses.get_model_loss and not loss.needs_training_mode and _is_only_loss(outputs):
            with suppress(Exception):  # The model may require the targets.
                outputs = call_model(probe, batch_format.remove_targets(inputs))
                loss = replace(loss, remove_targets=batch_format.remove_targets)
        _check_test_targets(targets, test.batch(np.zeros(1, int))[1])
        metrics = {
            name: scores.create_metric(metric, outputs, targets, _SAMPLE_COUNT, loss.ignore_index)
            for name, metric in {**scores.get_defaults(function, outputs, targets, loss), **task.metrics}.items()
        }
    _ = train.groups, train.sample_bytes, test.groups  # The user's code runs here, where its errors are explained.
    return Problem(model, train, test, loss, dict(metrics), tuple(private), train.is_plain)


def _choose_loss_function(task: Task, probe: nn.Module, batch: ModelBatch, outputs: Any, is_dict: bool) -> Any:
    """Without a loss, a model that is given a dict with its targets may return its own."""
    if task.loss is not None:
        return losses.get_model_loss if task.loss == MODEL_LOSS else task.loss
    if is_dict and not isinstance(batch[1], torch.Tensor):
        return losses.get_model_loss
    if is_dict and (not isinstance(outputs, torch.Tensor) or not outputs.ndim):
        with suppress(InputError), use_loss_mode(probe):
            losses.get_model_loss(call_model(probe, batch[0]))
            return losses.get_model_loss
    return losses.get_default_loss(batch[1])


def _create_loss(function: Any, probe: nn.Module, batch: ModelBatch, outputs: Any) -> Loss:
    """A detector, for one, returns its losses only in training mode."""
    inputs, targets = batch

    def create_training_mode_loss() -> Loss:
        with use_loss_mode(probe):
            loss = losses.create_loss(function, call_model(probe, inputs), targets, _SAMPLE_COUNT)
        return replace(loss, needs_training_mode=True)

    try:
        loss = losses.create_loss(function, outputs, targets, _SAMPLE_COUNT)
    except Exception as error:
        with suppress(Exception):
            return create_training_mode_loss()
        raise error
    # One prediction for each sample has the shape of one loss for each, but training mode then returns a scalar.
    if function is losses.get_model_loss and loss.is_per_sample:
        return loss if (training_loss := create_training_mode_loss()).is_per_sample else training_loss
    return loss


def _is_only_loss(outputs: Any) -> bool:
    return isinstance(outputs, torch.Tensor) or not any(tensor.ndim for tensor in list_tensors(outputs))


def _check_test_targets(train_targets: Any, test_targets: Any) -> None:
    train, test = (next(iterate_leaves(targets)) for targets in (train_targets, test_targets))
    if torch.is_tensor(train) and torch.is_tensor(test) and train.is_floating_point() != test.is_floating_point():
        raise InputError(
            f"task.name: the training targets are {train.dtype} and the test targets {test.dtype}. Make them alike."
        )

"""A classifier for a data set, with the reading of that data set which the classifier fits."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

import numpy as np
from torch import nn

from fleetlearn.errors import InputError
from fleetlearn.learning.metrics import Metric
from fleetlearn.learning.problem import LegacyProblem, Problem
from fleetlearn.tasks.classify import models
from fleetlearn.tasks.classify.dataset import Dataset, LabelledStore
from fleetlearn.tasks.classify.precision import check_float32_resolution, find_offset
from fleetlearn.tasks.classify.readings import are_integers, list_input_readings, use_labels_as_indices
from fleetlearn.tasks.classify.scores import accuracy, cross_entropy
from fleetlearn.tasks.classify.standardisation import RunningStandardise
from fleetlearn.tasks.settings import TaskSettings
from fleetlearn.tasks.task import initial_model, load_weights, users_model

_BUILT_IN_MODELS = (None, "mlp", "cnn")


def create_problem(
    settings: TaskSettings, data: Dataset, seed: int, metrics: dict[str, Metric], is_enrolment: bool = False
) -> tuple[Problem, Dataset]:
    """Return the problem for the first reading of `data` that the model and `task.weights` fit, and that reading.

    With `is_enrolment`, `data` is an example whose statistics every node is given, and samples are float32 or pixels.
    """
    problem, reading = _fit_reading(settings, data, seed, metrics, is_enrolment)
    if data.stored_x is not None and reading.x.dtype == np.float32 and reading.x.ndim < 4:
        hint = "" if is_enrolment else ", or use a model that takes float64 inputs, as the built-in mlp does"
        check_float32_resolution(data.stored_x, settings.data, hint)
    legacy_data = use_labels_as_indices(data) or data
    if isinstance(next(problem.model.children(), None), RunningStandardise) or legacy_data.classes != reading.classes:
        with suppress(InputError):  # Then release 0.1.0 wrote no checkpoint for this task.
            legacy = labelled_problem(settings, legacy_data, seed, metrics)
            if settings.weights:
                load_weights(legacy.model, settings.weights)
            problem = replace(problem, legacy=LegacyProblem(legacy, legacy_data.class_names))
    return problem, replace(reading, stored_x=None)


def labelled_problem(
    settings: TaskSettings, data: Dataset, seed: int, metrics: dict[str, Metric], has_fixed_statistics: bool = True
) -> Problem:
    """Return the problem for `data.x` as it is. `has_fixed_statistics` standardises by all its training samples."""
    train, test = LabelledStore.of(data, ~data.is_test), LabelledStore.of(data, data.is_test)
    model = initial_model(lambda: _build_model(settings, data, train, has_fixed_statistics), seed)
    return Problem(model, train, test, cross_entropy, {"accuracy": accuracy, **metrics}, tuple(settings.private))


def _fit_reading(
    settings: TaskSettings, data: Dataset, seed: int, metrics: dict[str, Metric], is_enrolment: bool
) -> tuple[Problem, Dataset]:
    errors: dict[tuple[int, ...], InputError] = {}
    fallback = None
    for reading in _list_readings(settings, data, is_enrolment):
        if fallback and reading.x.dtype != np.int64:
            continue
        try:
            problem = labelled_problem(settings, reading, seed, metrics, is_enrolment or bool(settings.weights))
            if settings.weights:
                load_weights(problem.model, settings.weights)
        except InputError as error:
            if reading.x.dtype in (np.uint8, np.float32) or settings.model in _BUILT_IN_MODELS:
                errors.setdefault(reading.input_shape, error)
            continue
        if not _may_embed_pixels(problem.model, reading):
            return problem, reading
        fallback = problem, reading
    if fallback:
        return fallback
    first, *others = errors.values()
    if others and str(others[0]) != str(first):
        raise InputError(f"{first} With the samples as series instead of images: {others[0]}") from first
    raise first


def _may_embed_pixels(model: nn.Module, reading: Dataset) -> bool:
    """Return True if the model may cast its inputs to indices, which scaling them to [0, 1] would make all 0."""
    has_embedding = any(isinstance(layer, nn.Embedding | nn.EmbeddingBag) for layer in model.modules())
    return has_embedding and reading.x.ndim == 4 and reading.stored_x is not None and are_integers(reading.stored_x)


def _list_readings(settings: TaskSettings, data: Dataset, is_float32_only: bool) -> Iterator[Dataset]:
    for labelled in filter(None, (data, use_labels_as_indices(data))):
        values = labelled.stored_x
        if settings.model not in _BUILT_IN_MODELS:
            yield from list_input_readings(labelled, is_float32_only)
        elif values is None or settings.model == "cnn":
            yield labelled
        elif labelled.x.ndim == 4:
            yield labelled
            yield replace(labelled, x=values.astype(np.float32))  # for series that are too narrow for the cnn
        elif not is_float32_only and find_offset(values) is not None:
            yield replace(labelled, x=values.astype(np.float64))
            yield labelled
        else:
            yield labelled


def _build_model(settings: TaskSettings, data: Dataset, train: LabelledStore, has_fixed_statistics: bool) -> nn.Module:
    arguments = data.input_shape, data.classes
    match settings.model or ("cnn" if data.x.ndim == 4 else "mlp"):
        case "cnn":
            return models.cnn(*arguments)
        case "mlp" if data.x.ndim > 2 and data.x.dtype != np.float64:
            return models.mlp(*arguments)
        case "mlp" if has_fixed_statistics:
            return nn.Sequential(models.Standardise(data.x[train.rows]), *models.mlp(*arguments))
        case "mlp":
            offset = find_offset(data.x) if data.x.dtype == np.float64 else None
            return nn.Sequential(RunningStandardise(data.input_shape, offset), *models.mlp(*arguments))
        case reference:
            return users_model(reference, arguments, train, (data.classes,))

"""A device's learning problem, which must be the same on every node without any of them seeing another's data."""

import ast
import hashlib
import math
from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from torch import nn

from fleetlearn import plugins
from fleetlearn.files import digest, fingerprint
from fleetlearn.learning.problem import Problem
from fleetlearn.learning.schema import Schema
from fleetlearn.live.settings import DeviceTaskSettings
from fleetlearn.neighbour_modules import code_files
from fleetlearn.tasks.classify.dataset import Dataset, LabelledStore
from fleetlearn.tasks.classify.problem import labelled_problem
from fleetlearn.tasks.settings import TaskSettings
from fleetlearn.tasks.task import load_weights

_MOST_SAMPLES, _MOST_BYTES, _PROBED = 100_000, 250_000_000, 16


def blank_problem(settings: DeviceTaskSettings, seed: int) -> Problem:
    """The model with its starting weights, and noise in place of data on which to try it."""
    shape, dtype = (_PROBED, *settings.shape), np.uint8 if settings.pixels else np.float32
    rows = np.arange(_PROBED)
    blank = Dataset(np.zeros(shape, dtype), rows % len(settings.classes), settings.classes, rows < 0, rows)
    problem = labelled_problem(TaskSettings(model=settings.model, private=settings.private), blank, seed, {})
    if settings.weights:
        load_weights(problem.model, settings.weights)
    noise = np.random.default_rng(0).uniform(0, 255 if settings.pixels else 1, shape).astype(dtype)
    return replace(problem, train=LabelledStore(noise, rows, blank.y))


def storage(settings: DeviceTaskSettings) -> int:
    sample_bytes = math.prod(settings.shape) * (1 if settings.pixels else 4)
    return settings.storage or max(16, min(_MOST_SAMPLES, _MOST_BYTES // sample_bytes))


def model_digest(problem: Problem, schema: Schema, samples: tuple[object, ...]) -> str:
    """Of the vector's layout, the frozen weights and constant buffers, and whatever describes the samples."""
    frozen, constants = hashlib.sha256(), schema.get_constants()
    buffers = [
        value for value in constants.values() if not isinstance(value, nn.Parameter) and value.is_floating_point()
    ]
    for tensor in (*(weight for weight in problem.model.parameters() if not weight.requires_grad), *buffers):
        frozen.update(tensor.detach().to_dense().reshape(-1).view(torch.uint8).numpy().data)
    slots = [(slot.names, slot.start, slot.shape, slot.order) for slot in schema.slots]
    return fingerprint([slots, schema.shared.start, schema.shared.stop, frozen.hexdigest(), samples])


def compute_handshake_digest(layout_digest: str, model: nn.Module, reference: str | None) -> str:
    """Extend `model_digest` with a custom model's layer types and code, ignoring comments and formatting.

    `reference` is `task.model`. An installed model is identified by its entry point and its layer types.
    """
    if not reference or reference in ("mlp", "cnn"):
        return layout_digest
    path = plugins.source_file(reference)
    sources = [_normalise_source(file) for file in (code_files(path) if path else ())]
    layer_types = [(name, type(layer).__name__) for name, layer in model.named_modules()]
    return fingerprint([layout_digest, reference.rpartition(":")[2], sources, layer_types])


def _normalise_source(path: Path) -> str:
    try:
        return ast.unparse(ast.parse(path.read_bytes()))
    except SyntaxError:  # `code_files` also lists files that are never imported
        return digest(path)
